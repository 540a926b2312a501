//! What the agent reports when it cannot set up the machine.

use std::{
    fs::{self, Permissions},
    net::{Ipv4Addr, UdpSocket},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use serde_json::json;

use super::{
    agent::{self, Agent, CAPABILITIES, Disk},
    site::{self, device, ipv4},
};
use crate::lab::{self, output_of};

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn the_network_is_unavailable_until_pods_can_start() {
    site::run(&[], |site| {
        let machine = site.machine("a", &[]);
        let disk = Disk::of(&site.cluster, &machine);
        for folder in [&disk.cni_conf_dir, &disk.cni_bin_dir] {
            fs::create_dir(folder).unwrap();
        }
        fs::write(disk.cni_bin_dir.join("loopback"), "the machine's own").unwrap();
        let own_plugin = disk.cni_bin_dir.join("loopback");
        for path in [&own_plugin, &disk.cni_conf_dir, &disk.cni_bin_dir] {
            set_mode(path, 0o555);
        }
        let agent = site.launch_agent(&machine);
        site.wait_for_unavailable("a", "True/MoorlineNoSubnet");

        site.cluster.patch("/api/v1/nodes/a", &json!({"spec": {"podCIDR": ipv4(1)[0], "podCIDRs": ipv4(1)}}));
        for (folder, file) in [(&disk.cni_bin_dir, "bridge"), (&disk.cni_conf_dir, "05-moorline.conflist")] {
            site.wait_for_unavailable_message("a", "True/MoorlineFileError", file);
            assert!(agent.readiness().is_some_and(|(status, why)| status == 503 && why.contains(file)));
            set_mode(folder, 0o755);
        }
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
        site.pod(&agent).assert_reaches(&site.pod(&agent));
        assert_eq!(fs::read_to_string(&own_plugin).unwrap(), "the machine's own");
    });
}

#[test]
fn a_port_in_use_is_reported() {
    site::run(&[], |site| {
        let machine = site.machine("c", &ipv4(3));
        let other_socket = machine.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 8472))).unwrap();
        let _agent = site.launch_agent(&machine);
        site.wait_for_unavailable_message("c", "True/MoorlineKernelError", "uses this VNI and port");
        drop(other_socket);
        site.wait_for_unavailable("c", "False/MoorlineIsUp");
    });
}

/// As in a container, whose /proc/sys is read-only.
#[test]
fn a_read_only_sysctl_is_reported() {
    site::run(&[], |site| {
        let machine = site.machine("b", &ipv4(2));
        let disk = Disk::of(&site.cluster, &machine);
        let sysctls = disk.root.join("sysctls");
        let forwarding = sysctls.join("ipv4/ip_forward");
        fs::create_dir_all(sysctls.join("ipv4")).unwrap();
        fs::write(&forwarding, "0\n").unwrap();
        set_mode(&forwarding, 0o444);
        let flag = format!("--sysctl-dir={}", sysctls.display());
        let _agent = Agent::launch(&machine, disk, &site.cluster.account_kubeconfig("moorline-agent"), &[&flag]);
        site.wait_for_unavailable_message("b", "True/MoorlineSysctlError", "--sysctl-dir");
        fs::write(&forwarding, "1\n").unwrap();
        site.wait_for_unavailable("b", "False/MoorlineIsUp");
    });
}

#[test]
fn a_mistyped_interface_leaves_the_tunnel_in_use() {
    mistype_the_interface("--backend=vxlan", 3, 0);
}

#[test]
fn a_mistyped_interface_leaves_plain_routes_in_use() {
    // The fake peers announce VXLAN, so they are skipped.
    mistype_the_interface("--backend=host-gw", 1, 2);
}

fn mistype_the_interface(backend: &str, routed: u32, skipped: u32) {
    site::run(&[backend], |site| {
        let (mut a, b) = (site.node("a", &ipv4(1)), site.node("b", &ipv4(2)));
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let stream = here.stream_to(&there);

        // The operator would refuse an interface that no node has.
        site.fake_peer("other", &ipv4(4)[0], 104);
        let report = r#"{"version":1,"interfaces":[{"name":"eth9","addresses":["192.0.2.4"],"mtu":1500}]}"#;
        site.cluster
            .patch("/api/v1/nodes/other", &json!({"metadata": {"annotations": {"moorline.dev/agent-report": report}}}));
        site.configure(&json!({"agent": {"iface": "eth9"}}));
        site.wait_for_unavailable_message("a", "True/MoorlineNoUplink", "no interface \"eth9\"");
        site.fake_peer("joining", &ipv4(3)[0], 103);
        a.wait_for_peers(routed, skipped);
        a.relaunch();
        a.process.wait_for_log("no interface \"eth9\"");
        here.assert_reaches(&there);

        site.configure(&json!({"agent": {"iface": null}}));
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
        stream.assert_nothing_was_lost();
    });
}

#[test]
fn an_agent_that_cannot_work_changes_nothing() {
    lab::run(|lab| {
        if !agent::can_run() {
            return;
        }
        let (machine, folder) = (lab.machine("a"), tempfile::tempdir().unwrap());
        let (disk, kubeconfig) = (Disk::at(folder.path()), site::kubeconfig_of_no_cluster(folder.path()));
        let assert_refuses = |capabilities, flag, expected: &str| {
            let output = output_of(agent::command(&machine, &disk, &kubeconfig, capabilities).arg(flag)).unwrap_err();
            let lines: Vec<_> = output.lines().filter(|line| !line.contains("starting")).collect();
            assert!(matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(expected)), "{output}");
        };
        assert_refuses(CAPABILITIES, "--iface=eth9", "there is no interface \"eth9\"; name one of this machine's");
        assert_refuses("--bounding-set=-all", "--iface=eth0", "lacks the capability NET_ADMIN");
        assert_refuses(CAPABILITIES, "--node-name= ", "the node's name is empty");
        assert!(!disk.state_dir.exists());

        let running = Agent::launch(&machine, disk.clone(), &kubeconfig, &[]);
        running.process.wait_for_log("cannot reach the cluster");
        assert_refuses(CAPABILITIES, "--cleanup", "another agent is running");
        assert!(device(&machine, "flannel.1").is_null() && machine.run("nft list ruleset").is_empty());
    });
}
