//! The agent undoes outside changes to the machine, and nothing else.

use std::{fs, time::Instant};

use serde_json::json;
use support::{cluster::API, wait};

use super::{
    agent::Agent,
    site::{self, Site, backend_data, device, dual_stack, ipv4, route_device},
};
use crate::lab::UPLINK;

/// Everything that the agent manages, in a form that is the same after a repair.
fn managed_state(site: &Site, agent: &Agent) -> Vec<String> {
    let commands = [
        "ip -4 route show proto 77",
        "ip -6 route show proto 77",
        "ip neighbour show nud permanent",
        "bridge fdb show dev flannel.1",
        "bridge fdb show dev flannel-v6.1",
        "ip -brief link show up type vxlan",
        "ip -brief address show type vxlan scope global",
        "nft list table inet moorline",
        "iptables -S",
    ];
    let mut texts: Vec<_> = commands.map(|line| agent.machine.try_run(line).unwrap_or_default()).into();
    texts.extend(
        [&agent.disk.cni_list(), &agent.disk.subnet_file].map(|path| fs::read_to_string(path).unwrap_or_default()),
    );
    texts.push(format!("portmap {}", agent.disk.cni_bin_dir.join("portmap").exists()));
    texts.push(format!("mtu {}", device(&agent.machine, "flannel.1")["mtu"]));
    texts.push(format!("forwarding {}", agent.machine.sysctl("ipv4/ip_forward")));
    texts.extend(["public-ip", "backend-data"].map(|key| site.annotation(&agent.machine.name, key)));
    let mut lines: Vec<_> = texts.iter().flat_map(|text| text.lines()).map(|line| line.trim().to_owned()).collect();
    lines.sort();
    lines
}

#[test]
fn every_kind_of_damage_is_repaired() {
    site::run(&[], |site| {
        let (a, b) = (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)));
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let intact = managed_state(&site, &a);
        let assert_repaired = |kind: &str, name: &str, damage: &dyn Fn()| {
            let repairs = || a.metric(&format!("agent_repairs_total{{what=\"{kind}\"}}"));
            let before = repairs();
            damage();
            let damaged = Instant::now();
            wait::until(&format!("a repair after {name}"), || repairs() > before);
            println!("{:>5} ms to repair {name}", damaged.elapsed().as_millis());
            wait::until_eq(&format!("the node after {name}"), || managed_state(&site, &a), &intact[..]);
        };

        let peer_mac = device(&b.machine, "flannel.1")["address"].as_str().unwrap().to_owned();
        for (kind, line) in [
            ("device", "ip link delete flannel.1"),
            ("device", "ip link delete flannel-v6.1"),
            ("device", "ip link set flannel.1 address 02:00:00:00:0b:ad"),
            ("device", "ip link set flannel-v6.1 down"),
            ("device", "ip link set flannel.1 mtu 1000"),
            ("device", "ip link set flannel.1 down name stolen"),
            ("device", "ip address flush dev flannel.1"),
            ("route", "ip route flush dev flannel.1"),
            ("route", "ip -6 route flush proto 77"),
            ("route", "ip route replace 10.244.2.0/24 via 192.0.2.1"),
            ("route", "ip route replace blackhole 10.244.2.0/24"),
            ("route", "ip -6 route replace fd00:244:0:2::/64 via 2001:db8::1"),
            ("route", "ip route add 10.244.9.0/24 via 10.244.9.0 dev flannel.1 onlink"),
            ("neighbour", "ip neighbour flush dev flannel-v6.1 nud permanent"),
            ("neighbour", "ip neighbour replace 10.244.2.0 lladdr 02:00:00:00:0b:ad dev flannel.1"),
            ("fdb", &format!("bridge fdb delete {peer_mac} dev flannel.1")),
            ("fdb", &format!("bridge fdb replace {peer_mac} dev flannel.1 dst 192.0.2.99")),
            ("fdb", &format!("bridge fdb replace {peer_mac} dev flannel.1 dst {} port 9", b.machine.ipv4)),
            ("rules", "nft flush ruleset"),
            ("rules", "nft flush chain inet moorline postrouting"),
            ("rules", "nft flush set inet moorline pods4"),
            ("rules", "nft add table inet moorline { flags dormant ; }"),
            ("rules", "iptables -F FORWARD"),
        ] {
            assert_repaired(kind, line, &|| drop(a.machine.run(line)));
        }
        assert_repaired("sysctl", "forwarding off", &|| a.machine.set_sysctl("ipv4/ip_forward", "0"));
        assert_repaired("file", "an edited CNI list", &|| fs::write(a.disk.cni_list(), "{}").unwrap());
        assert_repaired("file", "a removed subnet.env", &|| fs::remove_file(&a.disk.subnet_file).unwrap());
        assert_repaired("file", "a removed plugin", &|| fs::remove_file(a.disk.cni_bin_dir.join("portmap")).unwrap());
        let wrong = json!({"public-ip": null, "backend-data": backend_data("02:00:00:00:0b:ad")});
        assert_repaired("annotations", "wrong annotations", &|| site.annotate("a", &wrong));
        here.assert_reaches(&there);

        assert_repaired("device", "a new uplink", &|| a.machine.replace_uplink());
        here.assert_reaches(&there);

        // With no tunnel in between, the kernel drops the routes of a link that goes down, without an event.
        site.configure(&json!({"directRouting": true}));
        wait::until_eq("a direct route", || route_device(&a.machine, "10.244.2.0/24"), UPLINK);
        for state in ["down", "up"] {
            a.machine.run(&format!("ip link set {UPLINK} {state}"));
        }
        wait::until_eq("the direct route again", || route_device(&a.machine, "10.244.2.0/24"), UPLINK);
        here.assert_reaches(&there);
    });
}

#[test]
fn a_restart_changes_only_stale_entries() {
    site::run(&[], |site| {
        let (mut a, b) = (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)));
        site.fake_peer("leaving", &ipv4(3)[0], 103);
        site.fake_peer("changing", &ipv4(4)[0], 104);
        a.wait_for_peers(3, 0);
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let streams = [here.stream_to(&there), there.stream_to(&here)];

        assert!(a.process.stop().success());
        site.cluster.delete("/api/v1/nodes/leaving");
        site.annotate("changing", &json!({"backend-data": backend_data("02:bb:00:00:00:04")}));
        b.wait_for_peers(2, 0);
        wait::until("the new MAC", || {
            site.cluster.get(&format!("{API}/subnetleases/changing")).to_string().contains("02:bb")
        });
        a.machine.run("ip route add 172.30.0.0/16 via 10.244.2.0 dev flannel.1 onlink");
        a.machine.run("ip route add 10.244.200.0/24 via 192.0.2.1");
        let writes =
            || site.cluster.requests_by(":moorline-agent").iter().filter(|line| line.contains("/a/status")).count();
        let writes_before = writes();
        a.relaunch();
        a.wait_until_ready();
        a.wait_for_peers(2, 0);

        let entries =
            a.machine.run("bridge fdb show dev flannel.1") + &a.machine.run("ip neighbour show dev flannel.1");
        assert!(!entries.contains("02:aa:") && entries.matches("02:bb:00:00:00:04").count() == 2, "{entries}");
        let routes = ["10.244.3.0/24", "10.244.4.0/24", "172.30.0.0/16", "10.244.200.0/24"];
        assert_eq!(routes.map(|subnet| route_device(&a.machine, subnet)), ["", "flannel.1", "flannel.1", UPLINK]);

        // Other nodes' heartbeats do not reach the agent: its only Node events are those of its own writes.
        for _ in 0..20 {
            site.cluster.report_node("b", "True");
        }
        site.cluster.delete("/api/v1/nodes/changing");
        a.wait_for_peers(1, 0);
        // The API server may log a write after it has sent the event.
        wait::until("a write for each Node event", || {
            a.metric("watch_events_total{kind=\"Node\"}") <= (writes() - writes_before) as f64
        });
        assert_eq!(a.machine.run("bridge fdb show dev flannel.1").lines().count(), 1);
        assert_eq!(a.metric("agent_repairs_total"), 0.0);
        for stream in streams {
            stream.assert_nothing_was_lost();
        }
    });
}

#[test]
fn a_new_agent_replaces_the_plugins_that_an_agent_installed_and_no_others() {
    site::run(&[], |site| {
        let mut a = site.node("a", &site::ipv4(1));
        a.process.stop();
        let (source, plugin) = (a.disk.root.join("newer"), |name| a.disk.cni_bin_dir.join(name));
        fs::create_dir(&source).unwrap();
        ["bridge", "portmap"].iter().for_each(|name| fs::write(source.join(name), "newer").unwrap());
        fs::write(plugin("portmap"), "the administrator's").unwrap();

        let _newer = super::agent::Agent::start(
            &site.cluster,
            &a.machine,
            &[&format!("--cni-plugin-source={}", source.display())],
        );
        let contents = ["bridge", "portmap"].map(|name| fs::read_to_string(plugin(name)).unwrap());
        assert_eq!(contents, ["newer", "the administrator's"]);
    });
}
