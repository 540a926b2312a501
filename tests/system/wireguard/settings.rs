//! Moving between backends, as docs/guides/wireguard.md describes it, and the settings of this one.

use std::net::UdpSocket;

use serde_json::json;
use support::{
    cluster::{API, condition, text},
    programs, wait,
};

use super::{DEVICE, Node, use_hub};
use crate::{
    lab::{Capture, Nat, Router, UPLINK, output_of},
    network::{
        agent::{self, CAPABILITIES},
        pod::Connection,
        site::{self, device, dual_stack, ipv4, route_device},
    },
};

#[test]
fn a_cluster_moves_from_vxlan_to_wireguard_and_back() {
    site::run(&["--agent-enabled", "--agent-image=example.com/moorline:1"], |site| {
        if !programs::needs(&["tcpdump"]) {
            return;
        }
        let config = format!("{API}/moorlineconfigs/default");
        let set_backend =
            |backend: &str| site.cluster.patch(&config, &json!({"spec": {"network": {"backend": backend}}}));
        let has_tun = || site.cluster.kubectl("get daemonset -n moorline-system -o json").contains("/dev/net/tun");
        // The admission policy wants a token that is bound to a node.
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, number)| {
            let machine = site.machine(name, &dual_stack(number));
            let token = site.cluster.kubectl(&format!(
                "create token -n moorline-system moorline-agent --bound-object-kind=Node --bound-object-name={name}"
            ));
            let kubeconfig = site
                .cluster
                .plane
                .kubeconfig(&site.cluster.plane.url(), support::control_plane::Login::Token(token.trim()));
            let agent = agent::Agent::launch(&machine, agent::Disk::of(&site.cluster, &machine), &kubeconfig, &[]);
            agent.wait_until_ready();
            Node { pod: site.pod(&agent), agent }
        });
        a.assert_talks_with(&b);
        let mut connection = Connection::open(&a.pod, &b.pod, b.pod.addresses[0]);
        let capture = Capture::start(site.cluster.plane.folder());
        connection.assert_carries_bulk();
        assert_eq!(capture.clear_text(), ["a pod's data"], "the capture must see what VXLAN carries");

        // An agent of release 0.1 sets this condition, and writes no report.
        site.fake_peer("old", &ipv4(3)[0], 99);
        let conditions = json!([{"type": "NetworkUnavailable", "status": "False", "reason": "MoorlineIsUp"}]);
        site.cluster.patch("/api/v1/nodes/old/status", &json!({"status": {"conditions": conditions}}));
        set_backend("wireguard");
        site.cluster.wait_for_condition(&config, "Ready", "False/DisruptionNotAllowed");
        assert!(!has_tun());
        site.cluster.kubectl("annotate moorlineconfig default moorline.dev/allow-disruption=true");
        let waiting = site.cluster.wait_for_condition(&config, "Ready", "False/WaitingForAgents");
        assert!(text(&condition(&waiting, "Ready")["message"]).contains("on old are too old"));
        assert_eq!(waiting["status"]["effective"]["network"]["backend"], "vxlan");
        wait::until("the DaemonSet to get the device", has_tun);
        // The change has been allowed, and stays so while it waits.
        site.cluster.kubectl("annotate moorlineconfig default moorline.dev/allow-disruption-");

        site.cluster.delete("/api/v1/nodes/old");
        for node in [&a, &b] {
            wait::until_eq("the backend", || site.annotation(node.name(), "backend-type"), "wireguard");
            assert!(device(&node.agent.machine, "flannel.1").is_null());
        }
        let capture = Capture::start(site.cluster.plane.folder());
        connection.assert_carries_bulk();
        a.wait_for_path(&site, &b, "lan");

        site.cluster.delete(&config);
        wait::until_ok("the new config", || site.cluster.request("GET", &config, &serde_json::Value::Null));
        let kept = site.cluster.wait_for_condition(&config, "Ready", "False/DisruptionNotAllowed");
        assert_eq!(kept["status"]["effective"]["network"]["backend"], "wireguard");
        connection.assert_carries_bulk();
        assert_eq!(capture.clear_text(), Vec::<String>::new());

        site.configure(&json!({"backend": "vxlan"}));
        for node in [&a, &b] {
            wait::until("the device to go", || device(&node.agent.machine, DEVICE).is_null());
            wait::until("a CNI list that outlasts a reboot", || !node.agent.disk.cni_list().is_symlink());
        }
        connection.assert_carries_bulk();
        wait::until("the DaemonSet to lose the device", || !has_tun());
    });
}

#[test]
fn direct_routing_needs_a_shared_link_and_not_only_equal_ranges() {
    site::run(&["--backend=wireguard", "--wireguard-direct-routing"], |site| {
        if !programs::needs(&["tcpdump"]) {
            return;
        }
        let capture = Capture::start(site.cluster.plane.folder());
        use_hub(&site);
        let routers = ["r1", "r2"].map(|name| Router::new(site.lab, name, Nat::Cone));
        let mut a = Node::behind(&site, &routers[0], "a", &ipv4(1));
        let b = Node::behind(&site, &routers[0], "b", &ipv4(2));
        routers[1].host("printer");
        let far = Node::behind(&site, &routers[1], "far", &ipv4(3));
        let routes =
            |node: &Node, numbers: [u8; 2]| numbers.map(|number| route_device(&node.agent.machine, &ipv4(number)[0]));
        wait::until_eq("the routes", || [routes(&a, [2, 3]), routes(&b, [1, 3])], [[UPLINK, DEVICE]; 2]);
        a.assert_talks_with(&b);
        a.assert_talks_with(&far);

        let stream = a.pod.stream_to(&b.pod);
        a.agent.relaunch();
        a.agent.wait_until_ready();
        a.assert_talks_with(&far);
        stream.assert_nothing_was_lost();

        site.configure(&json!({"wireguard": {"directRouting": false}}));
        wait::until_eq("the routes", || routes(&a, [2, 3]), [DEVICE; 2]);
        a.assert_talks_with(&b);
        assert_eq!(capture.clear_text(), Vec::<String>::new());
    });
}

#[test]
fn a_port_in_use_is_reported_and_cleanup_leaves_nothing() {
    super::run(|site| {
        let machine = site.machine("a", &ipv4(1));
        let _squatter = machine.enter(|| UdpSocket::bind("0.0.0.0:51820")).unwrap();
        let mut agent = site.launch_agent(&machine);
        site.wait_for_connected_message("a", "False/KernelError", "spec.network.wireguard.port");
        site.configure(&json!({"wireguard": {"port": 7777}}));
        site.wait_for_connected("a", "True/Connected");
        assert!(site.annotation("a", "backend-data").contains(r#""Port":7777"#));

        agent.process.stop();
        assert!(site.status(&["a"]).1.contains("The agent did not answer"));
        output_of(agent::command(&machine, &agent.disk, &agent.kubeconfig, CAPABILITIES).arg("--cleanup")).unwrap();
        assert!(device(&machine, DEVICE).is_null() && !agent.disk.cni_list().is_symlink());
        assert_eq!(std::fs::read_dir(&agent.disk.state_dir).unwrap().count(), 0);
    });
}
