use super::{
    pod::Connection,
    site::{self, device, dual_stack, ipv4, route_device},
};
use crate::support::wait;

#[test]
fn after_a_reboot_with_no_api_server_the_network_is_rebuilt_from_saved_state() {
    site::run(&["--vni=9"], |mut site| {
        let (mut a, b) = (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)));
        site.phantom("leaving", &ipv4(3)[0], 103);
        let state = a.disk.state_dir.join("state.jsonl");
        wait::until("the peers to be saved", || {
            let saved = std::fs::read_to_string(&state).unwrap();
            saved.contains("192.0.2.103") && saved.contains("2001:db8::12")
        });
        b.wait_for_peers(2, 0);
        let there = site.pod(&b);
        let mac = device(&a.machine, "flannel.9")["address"].take();

        site.operator.process.kill();
        site.cluster.plane.kill_api_server();
        a.machine.reboot();
        std::fs::remove_file(&a.disk.subnet_file).unwrap();
        a.relaunch();
        a.wait_until_ready();
        assert_eq!(device(&a.machine, "flannel.9")["address"], mac);
        assert_eq!(route_device(&a.machine, "10.244.3.0/24"), "flannel.9");
        assert!(a.disk.subnet_file.exists());
        let here = site.pod(&a);
        here.assert_reaches(&there);
        let outside = site.lab.machine("outside");
        assert_eq!(Connection::open(&here, &outside, outside.ipv4.into()).source(), a.machine.ipv4);

        a.machine.run("ip link delete flannel.9");
        there.assert_reaches(&here);

        let stream = here.stream_to(&there);
        site.cluster.restart_api_server();
        site.cluster.delete("/api/v1/nodes/leaving");
        site.operator.relaunch();
        wait::until_eq("the route to a node that has left", || route_device(&a.machine, "10.244.3.0/24"), "");
        stream.assert_nothing_was_lost();
    });
}
