//! Deleted leases and CRDs, and restores.

use serde_json::json;
use support::{cluster::API, wait};

use super::{
    agent::Agent,
    site::{self, Site, device, ipv4, route_device},
};

fn requests_about_other_nodes(site: &Site) -> Vec<String> {
    let mut requests = site.cluster.requests_by(":moorline-agent");
    let is_own = |request: &str| ["a", "b"].iter().any(|name| request.contains(&format!("metadata.name%3D{name}")));
    requests.retain(|request| request.contains("/api/v1/nodes?") && !is_own(request));
    requests
}

#[track_caller]
fn wait_for_route(agent: &Agent, number: u8, device: &str) {
    wait::until_eq(
        &format!("the route to {:?}", ipv4(number)),
        || route_device(&agent.machine, &ipv4(number)[0]),
        device,
    );
}

#[test]
fn routes_outlive_their_leases() {
    site::run(&[], |mut site| {
        let (mut a, b) = (site.node("a", &ipv4(1)), site.node("b", &ipv4(2)));
        for number in 3..43 {
            site.fake_peer(&format!("fake-{number}"), &ipv4(number)[0], 100 + number);
        }
        a.wait_for_peers(41, 0);
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let stream = here.stream_to(&there);
        assert_eq!(requests_about_other_nodes(&site), [""; 0]);
        // The route of a deleted Node goes, which also shows that the agent has seen all that came before.
        let delete_node = |site: &Site, a: &Agent, number: u8| {
            site.cluster.delete(&format!("/api/v1/nodes/fake-{number}"));
            wait_for_route(a, number, "");
            a.wait_for_peers(43 - u32::from(number), 0);
        };

        site.operator.process.stop();
        site.cluster.delete(&format!("{API}/subnetleases"));
        delete_node(&site, &a, 3);
        let requests = requests_about_other_nodes(&site);
        assert!(requests.len() <= 12, "{requests:#?}");

        site.cluster.apply("{apiVersion: moorline.dev/v1alpha1, kind: SubnetLease, metadata: {name: b}}");
        a.relaunch();
        delete_node(&site, &a, 4);

        site.cluster.kubectl("delete crd subnetleases.moorline.dev");
        a.relaunch();
        delete_node(&site, &a, 5);

        site.cluster.install();
        site.operator.relaunch();
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/b"), "Ready", "True");
        delete_node(&site, &a, 6);
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
        assert!(!a.process.log().contains("not Ready") && !b.process.log().contains("not Ready:"));
        stream.assert_nothing_was_lost();
    });
}

#[test]
fn a_retained_route_yields_to_a_new_holder() {
    site::run(&[], |mut site| {
        let a = site.node("a", &ipv4(1));
        site.fake_peer("old", &ipv4(2)[0], 102);
        site.fake_peer("new", &ipv4(2)[0], 103);
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/new"), "Ready", "False/Conflict");
        // The operator is about to stop, and the conflict can show before the Node's annotations do.
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/new"), "Announced", "True");
        a.wait_for_peers(1, 1);
        site.operator.process.stop();
        let status = site.cluster.get(&format!("{API}/subnetleases/old"))["status"].take();
        site.cluster.delete(&format!("{API}/subnetleases/old"));
        a.process.wait_for_log("some peers have no SubnetLease");
        assert!(a.machine.run("bridge fdb show dev flannel.1").contains("192.0.2.102"));

        let granted = json!({"status": {"conditions": status["conditions"]}});
        site.cluster.patch(&format!("{API}/subnetleases/new/status"), &granted);
        wait::until_eq("the FDB", || a.machine.run("bridge fdb show dev flannel.1").contains("192.0.2.102"), false);
        wait::until("the new holder", || {
            a.machine.run("ip neighbour show dev flannel.1").contains("02:aa:00:00:00:67")
        });
    });
}

#[test]
fn the_config_outlives_its_crds() {
    site::run(&[], |mut site| {
        site.configure(&json!({"vni": 7, "nonMasqueradeCIDRs": ["198.51.100.0/24"]}));
        site.cluster.apply(
            "{apiVersion: moorline.dev/v1alpha1, kind: SubnetPool, metadata: {name: all}, spec: {cidrs: [10.244.0.0/16]}}",
        );
        let mut a = site.node("a", &[]);
        site.fake_peer("first", &ipv4(2)[0], 102);
        site.fake_peer("second", &ipv4(3)[0], 103);
        let rules_and_files = |a: &Agent| {
            let subnet_file = std::fs::read_to_string(&a.disk.subnet_file).unwrap();
            [site::nft_table(&a.machine), a.machine.run("iptables -S"), subnet_file]
        };
        wait::until("the pool's range", || rules_and_files(&a).iter().all(|text| text.contains("10.244.0.0/16")));
        wait_for_route(&a, 2, "flannel.7");
        wait_for_route(&a, 3, "flannel.7");
        // The rules follow a new VNI a moment after the routes.
        wait::until("the rules for the new VNI", || site::nft_table(&a.machine).contains("flannel.7"));
        let before = rules_and_files(&a);

        site.operator.process.stop();
        site.cluster.patch(&format!("{API}/subnetpools/all"), &json!({"metadata": {"finalizers": null}}));
        site.cluster.kubectl("delete crd subnetpools.moorline.dev");
        a.process.wait_for_log("CRDs are not installed");
        site.cluster.kubectl("delete crd moorlineconfigs.moorline.dev");
        for (name, number) in [("first", 2), ("second", 3)] {
            site.cluster.delete(&format!("/api/v1/nodes/{name}"));
            site.cluster.delete(&format!("{API}/subnetleases/{name}"));
            wait_for_route(&a, number, "");
            assert_eq!(rules_and_files(&a), before);
            assert!(!device(&a.machine, "flannel.7").is_null());
            a.relaunch();
        }
    });
}

#[test]
fn agents_follow_an_etcd_restore() {
    site::run(&[], |mut site| {
        let (online, offline) = (site.node("a", &ipv4(1)), site.node("b", &ipv4(2)));
        online.wait_for_peers(1, 0);
        let snapshot = site.cluster.snapshot_etcd();
        let write = |site: &Site| -> u64 {
            site.cluster.report_node("a", "True");
            site.cluster.get("/api/v1/nodes/a")["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
        };
        for _ in 0..100 {
            write(&site);
        }
        site.fake_peer("lost", &ipv4(3)[0], 103);
        site.fake_peer("also-lost", &ipv4(4)[0], 104);
        online.wait_for_peers(3, 0);
        offline.wait_for_peers(3, 0);
        let old_version = write(&site);

        let port = site.cluster.plane.address.port();
        offline.machine.run(&format!("iptables -A OUTPUT -p tcp --dport {port} -j REJECT --reject-with tcp-reset"));
        site.cluster.restore_etcd(&snapshot);
        site.fake_peer("new", &ipv4(3)[0], 105);
        let follows = |agent: &Agent| {
            wait_for_route(agent, 4, "");
            wait::until("the new holder alone", || {
                let entries = agent.machine.run("bridge fdb show dev flannel.1");
                entries.contains("192.0.2.105") && !entries.contains("192.0.2.103")
            });
        };
        follows(&online);

        while write(&site) < old_version + 50 {}
        assert_eq!(route_device(&offline.machine, &ipv4(4)[0]), "flannel.1");
        offline.machine.run("iptables -F OUTPUT");
        follows(&offline);
    });
}
