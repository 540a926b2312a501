//! The part of the demo that sends real packets, between network namespaces that it makes.

use serde_json::json;
use support::{cluster::API, programs, wait};

use crate::{
    chapter, prompt,
    system::{
        lab::{Capture, Nat, Router},
        network::{
            agent::Agent,
            pod::Pod,
            site::{self, Site},
        },
    },
};

pub fn run() {
    if !rustix::process::geteuid().is_root() {
        return println!("\nAs root, `make demo` goes on to real packets: two sites behind NAT, and a cut uplink.");
    }
    site::run(&["--backend=wireguard"], |site| {
        if programs::needs(&["tcpdump"]) {
            show(&site);
        }
    });
}

fn show(site: &Site) {
    chapter("Two shops, each behind its own NAT router, join a new cluster whose pod network is WireGuard");
    let hub = json!({"spec": {"edge": {"hubURLs": [site.operator.hub]}}});
    wait::until_ok("the config", || site.cluster.request("PATCH", &format!("{API}/moorlineconfigs/default"), &hub));
    let [north, south] = ["north", "south"].map(|name| Router::new(site.lab, name, Nat::Cone));
    let [(mut till_node, till), (_stock_node, stock), (_kiosk_node, kiosk)] =
        [(&north, "north-1", 1), (&north, "north-2", 2), (&south, "south-1", 3)].map(|(router, name, subnet)| {
            let agent = Agent::start(&site.cluster, &site.register(router.host(name), &site::ipv4(subnet)), &[]);
            let pod = site.pod(&agent);
            let (lan, public) = (agent.machine.ipv4, router.machine.ipv4);
            println!("{name} has the address {lan}, behind {public}. Its pod has {}.", pod.addresses[0]);
            (agent, pod)
        });

    chapter("A pod in the north pings a pod in the south. No port is forwarded");
    let capture = Capture::start(site.cluster.plane.folder());
    ping(&till, &kiosk);
    wait::until("a card number to cross", || till.gets_through_to(&kiosk));
    println!(
        "\nIt also sent a card number. Packets between the routers that show it, or a pod's address: {}",
        capture.clear_text().len()
    );
    prompt("moorline status north-1");
    print!("{}", site.status(&["north-1"]).1);

    chapter("The north's uplink is cut, and one of its agents restarts. Its pods still reach each other");
    north.machine.drop_uplink();
    till_node.relaunch();
    ping(&till, &stock);
    let line = format!("ping -n -q -c 1 -W 1 {}", kiosk.addresses[0]);
    prompt(&line);
    println!("{}", till.try_run(&line).unwrap_err().trim_end());

    chapter("The uplink returns, and so does the south");
    north.machine.restore_uplink();
    ping(&till, &kiosk);
}

fn ping(from: &Pod, to: &Pod) {
    from.assert_reaches(to);
    let line = format!("ping -n -c 3 -i 0.2 {}", to.addresses[0]);
    prompt(&line);
    print!("{}", from.run(&line));
}
