//! Pod traffic on each backend and IP family.

use serde_json::json;
use support::{cluster::NAMESPACE, wait};

use super::{
    agent::Agent,
    pod::Connection,
    site::{self, device, dual_stack, ipv4, ipv6, route_device},
};
use crate::lab::{BRIDGE, UPLINK};

#[test]
fn pods_reach_each_other_on_every_backend() {
    site::run(&[], |site| {
        let subnets = [("a", dual_stack(1)), ("b", dual_stack(2)), ("v4", ipv4(3)), ("v6", ipv6(4))];
        let agents = subnets.each_ref().map(|(name, subnets)| site.node(name, subnets));
        let [a, _, v4, _] = &agents;
        let assert_traffic = |link_v4: &str, link_v6: &str, mtus: [u64; 4]| {
            for (subnet, link) in [(&ipv4(2)[0], link_v4), (&ipv6(2)[0], link_v6)] {
                wait::until_eq(subnet, || route_device(&a.machine, subnet), link);
            }
            for (agent, mtu) in agents.iter().zip(mtus) {
                let list = || std::fs::read_to_string(agent.disk.cni_list()).unwrap();
                wait::until("the MTU in the CNI list", || list().contains(&format!("\"mtu\": {mtu}")));
            }
            for (agent, (routed, skipped)) in agents.iter().zip([(3, 0), (3, 0), (2, 1), (2, 1)]) {
                agent.wait_for_peers(routed, skipped);
            }
            let pods = agents.each_ref().map(|agent| site.pod(agent));
            assert_eq!(pods.each_ref().map(|pod| pod.mtu()), mtus);
            for other in &pods[1..] {
                pods[0].assert_reaches(other);
                other.assert_reaches(&pods[0]);
            }
            for address in &pods[1].addresses {
                Connection::open(&a.machine, &pods[1], *address).assert_carries_bulk();
            }
            // A pod that stayed would hold its bridge to the old MTU.
            for pod in pods {
                pod.run("ip link delete eth0");
            }
        };
        assert_traffic("flannel.1", "flannel-v6.1", [1430, 1430, 1450, 1430]);
        assert!(device(&v4.machine, "flannel-v6.1").is_null());
        assert_eq!(site.annotation("v4", "public-ipv6") + &site.annotation("v6", "public-ip"), "");

        site.configure(&json!({"directRouting": true}));
        assert_traffic(UPLINK, UPLINK, [1430, 1430, 1450, 1430]);

        site.configure(&json!({"backend": "host-gw", "directRouting": false}));
        assert_traffic(UPLINK, UPLINK, [1500; 4]);
        assert!(device(&a.machine, "flannel.1").is_null());

        site.configure(&json!({"backend": "vxlan", "vni": 7, "port": 4789, "mtu": 1400}));
        assert_traffic("flannel.7", "flannel-v6.7", [1330, 1330, 1350, 1330]);
        assert_eq!(device(&a.machine, "flannel.7")["linkinfo"]["info_data"]["port"], 4789);
    });
}

#[test]
fn dual_stack_works_over_an_mtu_of_1414() {
    site::run(&[], |site| {
        let agents = [("a", 1), ("b", 2)].map(|(name, number)| {
            let machine = site.machine(name, &dual_stack(number));
            machine.run(&format!("ip link set {UPLINK} mtu 1414"));
            site.lab.run(&format!("ip link set {} mtu 1414", machine.port));
            Agent::start(&site.cluster, &machine, &[])
        });
        let [a, b] = &agents;
        let (here, there) = (site.pod(a), site.pod(b));
        assert_eq!(here.mtu(), 1344);
        assert_eq!(["flannel.1", "flannel-v6.1"].map(|name| device(&a.machine, name)["mtu"].take()), [1364, 1344]);
        here.assert_reaches(&there);
        there.assert_reaches(&here);
        let expected = "FLANNEL_NETWORK=10.244.1.0/24\nFLANNEL_SUBNET=10.244.1.1/24\n\
            FLANNEL_IPV6_NETWORK=fd00:244:0:1::/64\nFLANNEL_IPV6_SUBNET=fd00:244:0:1::1/64\n\
            FLANNEL_MTU=1344\nFLANNEL_IPMASQ=true\n";
        assert_eq!(std::fs::read_to_string(&a.disk.subnet_file).unwrap(), expected);
    });
}

#[test]
fn the_agent_renews_each_claim() {
    site::run(&["--lease-duration=4s"], |site| {
        let _agent = site.node("a", &dual_stack(1));
        for claim in ["subnet-10-244-1-0-24", "subnet-fd00-244-0-1---64"] {
            let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/{claim}");
            let renewed = || site.cluster.get(&path)["spec"]["renewTime"].take();
            let first = wait::until_ok("a renewal", || Some(renewed()).filter(|time| !time.is_null()).ok_or(claim));
            wait::until("another renewal", || renewed() != first);
        }
    });
}

#[test]
fn direct_routing_tunnels_to_a_node_behind_a_router() {
    site::run(&["--direct-routing"], |site| {
        site.lab.run(&format!("ip address add 198.51.100.1/24 dev {BRIDGE}"));
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        // Its Node lists an address that it does not have, which leaves the default route to go by.
        let far = site.machine("far", &ipv4(3));
        far.run(&format!("ip -4 address flush dev {UPLINK}"));
        far.run(&format!("ip address add 198.51.100.2/24 dev {UPLINK}"));
        far.run("ip route add default via 198.51.100.1");
        let [a, near, far] =
            [site.node("a", &ipv4(1)), site.node("near", &ipv4(2)), Agent::start(&site.cluster, &far, &[])];
        let pod = site.pod(&a);
        a.wait_for_peers(2, 0);
        for other in [&near, &far] {
            other.wait_for_peers(2, 0);
            pod.assert_reaches(&site.pod(other));
        }
        assert_eq!([2, 3].map(|number| route_device(&a.machine, &ipv4(number)[0])), [UPLINK, "flannel.1"]);

        site.configure(&json!({"backend": "host-gw"}));
        a.process.wait_for_log("198.51.100.2, which is not on eth0's link");
        a.wait_for_peers(1, 1);
    });
}
