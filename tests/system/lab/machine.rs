//! A machine: a network namespace with one link to the lab's bridge.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use support::wait;

use super::{
    BRIDGE, IPV4, IPV6, Namespace,
    router::{LAN, LAN_GATEWAY},
    run_line,
};

/// The machine's end of its link.
pub const UPLINK: &str = "eth0";

/// Clones are the same machine.
#[derive(Clone)]
pub struct Machine {
    namespace: Namespace,
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    /// The bridge's end of its link.
    pub port: String,
    number: u8,
    connected: Arc<AtomicBool>,
    /// The router into whose LAN it is plugged, in place of the lab's bridge.
    router: Option<Namespace>,
}

impl Deref for Machine {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Machine {
    pub(super) fn new(name: &str, number: u8) -> Self {
        let machine = Self {
            namespace: Namespace::new(name),
            ipv4: Ipv4Addr::new(192, 0, 2, number),
            ipv6: format!("2001:db8::{number}").parse().unwrap(),
            port: format!("port{number}"),
            number,
            connected: Arc::new(true.into()),
            router: None,
        };
        machine.plug_in();
        machine
    }

    /// It has only IPv4, and an address that machines behind other routers may have too.
    pub(super) fn behind(router: &Namespace, name: &str, number: u8) -> Self {
        let machine = Self {
            namespace: Namespace::new(name),
            ipv4: Ipv4Addr::new(192, 168, 1, number),
            ipv6: Ipv6Addr::UNSPECIFIED,
            port: format!("port{number}"),
            number,
            connected: Arc::new(true.into()),
            router: Some(router.clone()),
        };
        machine.plug_in();
        machine
    }

    fn plug_in_behind(&self, router: &Namespace) {
        let Self { ipv4, port, number, namespace: Namespace { name }, .. } = self;
        let peer = format!("name {UPLINK} address 02:00:00:00:01:{number:02x} netns {name}");
        router.run(&format!("ip link add {port} up master {LAN} type veth peer {peer}"));
        self.run(&format!("ip link set {UPLINK} up"));
        self.run(&format!("ip address add {ipv4}/24 dev {UPLINK}"));
        self.run(&format!("ip route add default via {LAN_GATEWAY}"));
    }

    fn unplug(&self) {
        let line = format!("ip link delete {}", self.port);
        self.router.as_ref().map_or_else(|| run_line(&line), |router| router.run(&line));
    }

    fn plug_in(&self) {
        if let Some(router) = &self.router {
            return self.plug_in_behind(router);
        }
        let Self { ipv4, ipv6, port, number, namespace: Namespace { name }, .. } = self;
        let mac = format!("02:00:00:00:00:{number:02x}");
        run_line(&format!("ip link add {port} up type veth peer name {UPLINK} address {mac} netns {name}"));
        if self.connected.load(Ordering::Relaxed) {
            self.restore_uplink();
        }
        self.set_sysctl(&format!("ipv6/conf/{UPLINK}/accept_dad"), "0");
        self.set_sysctl(&format!("ipv6/conf/{UPLINK}/keep_addr_on_down"), "1");
        self.run(&format!("ip link set {UPLINK} up"));
        self.run(&format!("ip address add {ipv4}/24 dev {UPLINK}"));
        self.run(&format!("ip address add {ipv6}/64 dev {UPLINK} nodad"));
        self.run(&format!("ip route add default via {IPV4}"));
        self.run(&format!("ip -6 route add default via {IPV6}"));
    }

    /// Adds an interface named `link`. All machines' interfaces of that name share one network.
    pub fn add_link(&self, link: &str, address: &str) {
        let (bridge, port, name) = (format!("net-{link}"), format!("{link}-{}", self.number), &self.namespace.name);
        if run_line("ip -brief link").lines().all(|line| !line.starts_with(&bridge)) {
            run_line(&format!("ip link add {bridge} up type bridge"));
        }
        // The kernel removes the devices of a rebooted machine only after a while.
        wait::until("the old port to go", || !run_line("ip -brief link").contains(&port));
        run_line(&format!("ip link add {port} up master {bridge} type veth peer name {link} netns {name}"));
        self.run(&format!("ip link set {link} up"));
        self.run(&format!("ip address add {address} dev {link}"));
    }

    /// Drops all of the machine's packets, while its link stays up.
    pub fn drop_uplink(&self) {
        self.connected.store(false, Ordering::Relaxed);
        run_line(&format!("ip link set {} nomaster", self.port));
    }

    pub fn restore_uplink(&self) {
        self.connected.store(true, Ordering::Relaxed);
        run_line(&format!("ip link set {} master {BRIDGE}", self.port));
    }

    /// Deletes its link and makes a new one with the same name and addresses.
    pub fn replace_uplink(&self) {
        self.unplug();
        self.plug_in();
    }

    /// Kills the processes in its namespace (not those in its pods' own) and forgets all kernel state but
    /// its addresses. A dropped uplink stays dropped.
    pub fn reboot(&self) {
        self.unplug();
        self.namespace.remake();
        self.plug_in();
    }
}
