//! A site's router: the kernel's own NAT, with a firewall, between a LAN and the lab's bridge. It does not hairpin.

use std::{cell::Cell, net::Ipv4Addr};

use super::{IPV4, Lab, Machine, UPLINK, output_of};

pub(super) const LAN: &str = "lan";
pub(super) const LAN_GATEWAY: &str = "192.168.1.1";

#[derive(Clone, Copy, PartialEq)]
pub enum Nat {
    /// Keeps a host's source port where it can.
    Cone,
    /// Picks a random port for each destination.
    Symmetric,
    /// Lets no UDP out.
    NoUdp,
}

pub struct Router {
    pub machine: Machine,
    hosts: Cell<u8>,
}

impl Router {
    pub fn new(lab: &Lab, name: &str, nat: Nat) -> Self {
        let machine = lab.machine(name);
        machine.run(&format!("ip link add {LAN} address 02:00:00:00:01:01 up type bridge"));
        machine.run(&format!("ip address add {LAN_GATEWAY}/24 dev {LAN}"));
        machine.set_sysctl("ipv4/ip_forward", "1");
        let router = Self { machine, hosts: Cell::new(0) };
        let flags = if nat == Nat::Symmetric { "fully-random" } else { "" };
        router.nft(&format!(
            "table ip router {{
                chain nat {{ type nat hook postrouting priority srcnat; oifname {UPLINK} masquerade {flags}; }}
                chain ports {{ type nat hook prerouting priority dstnat; }}
                chain input {{ type filter hook input priority filter; iifname {UPLINK} ct state new drop; }}
                chain forward {{ type filter hook forward priority filter; }}
            }}"
        ));
        if nat == Nat::NoUdp {
            router.block(&format!("oifname {UPLINK} ip protocol udp"));
        }
        router
    }

    pub fn nft(&self, commands: &str) {
        output_of(self.machine.command("nft").arg(commands)).unwrap();
    }

    /// Drops the forwarded packets that an nftables expression matches.
    pub fn block(&self, packets: &str) {
        self.nft(&format!("add rule ip router forward {packets} drop"));
    }

    pub fn unblock_all(&self) {
        self.nft("flush chain ip router forward");
    }

    /// The first has the address 192.168.1.10 at every site.
    pub fn host(&self, name: &str) -> Machine {
        Machine::behind(&self.machine, name, 10 + self.hosts.replace(self.hosts.get() + 1))
    }

    /// Takes another public address. The kernel forgets the flows of the old one.
    pub fn move_to(&self, address: Ipv4Addr) {
        self.machine.run(&format!("ip -4 address flush dev {UPLINK}"));
        self.machine.run(&format!("ip address add {address}/24 dev {UPLINK}"));
        self.machine.run(&format!("ip route add default via {IPV4}"));
    }
}
