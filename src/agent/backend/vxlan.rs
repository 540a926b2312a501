//! The backend `vxlan`. Its devices and entries are the same as flannel's, so that each can take over from the other.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::{
    LinkVxlan,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::RouteNetlinkMessage as Message,
};

use super::{Backend, Datapath, Tunnel};
use crate::{
    agent::{
        desired::{Endpoint, NodeConfig, Peer, TunnelMacs},
        error::HostError,
        family::Family,
        netlink::{
            Netlink,
            entry::Entry,
            link::{self, ALIAS},
            snapshot::{self, Link, Snapshot, VxlanAttributes},
        },
    },
    api::reasons::agent::AgentReason,
    wellknown::flannel::Mac,
};

const MAX_NAME_BYTES: usize = 15;

pub struct Vxlan {
    vni: u32,
    port: u16,
    direct_routing: bool,
}

impl Vxlan {
    pub fn new(config: &NodeConfig) -> Self {
        Self { vni: config.vni, port: config.port, direct_routing: config.direct_routing }
    }

    fn device_name(&self, family: Family) -> String {
        format!("{}.{}", family.pick("flannel", "flannel-v6"), self.vni)
    }
}

impl Backend for Vxlan {
    fn name(&self) -> &'static str {
        "vxlan"
    }

    /// When flannel restarts, it finds its MAC address only in exactly this form.
    fn annotation_data(&self, datapath: &Datapath) -> String {
        let Some(Tunnel { mac: Some(mac), .. }) = datapath.tunnel else { return "null".into() };
        format!(r#"{{"VNI":{},"VtepMAC":"{}"}}"#, self.vni, mac.map(|octet| format!("{octet:02x}")).join(":"))
    }

    fn overhead(&self, family: Family) -> u32 {
        family.pick(50, 70)
    }

    fn tunnel_name(&self, family: Family) -> Option<String> {
        Some(self.device_name(family))
    }

    fn ensure_tunnel(
        &self,
        netlink: &mut Netlink,
        snapshot: &Snapshot,
        datapath: &mut Datapath,
        saved_macs: &mut TunnelMacs,
    ) -> Result<bool, HostError> {
        let (name, uplink) = (self.device_name(datapath.family()), &datapath.uplink);
        // Peers already send to the saved MAC address, or else to that of the existing device.
        let existing_mac = snapshot.link_named(&name).and_then(|link| link.mac);
        let mac = *saved_macs.entry(datapath.family()).or_insert_with(|| existing_mac.unwrap_or_else(random_mac));
        let (vni, port, local) = (self.vni, self.port, Some(uplink.address));
        let attributes = VxlanAttributes { vni, port, uplink: uplink.index, local, has_extensions: false };
        let device = Device { name, attributes, mac, mtu: uplink.pod_mtu, address: datapath.subnet.network() };
        let (index, changed) = device.ensure(netlink, snapshot)?;
        datapath.tunnel = Some(Tunnel { index, mac: Some(mac) });
        Ok(changed)
    }

    fn has_direct_routes(&self) -> bool {
        self.direct_routing
    }

    fn peer_entries(&self, datapath: &Datapath, _: &Peer, peer: &Endpoint) -> Result<Vec<Entry>, String> {
        let remote = datapath.remote_of(peer)?;
        if self.direct_routing
            && let Some(route) = datapath.direct_route(peer.subnet, remote)
        {
            return Ok(vec![route]);
        }
        let tunnel = datapath.tunnel.ok_or("cannot be reached while this node has no tunnel")?;
        let mac = peer.mac.ok_or("is announced with backend data that holds no usable VtepMAC")?;
        if Some(mac) == tunnel.mac {
            return Err("is announced with this node's tunnel MAC".into());
        }
        // The route leads to the peer's tunnel address, the neighbour entry gives that address's MAC, and the FDB entry
        // says which machine has the MAC.
        let (link, address) = (tunnel.index, peer.subnet.network());
        let route = Entry::own_route(peer.subnet, link, address, true);
        Ok(vec![Entry::Neighbour { link, address, mac }, Entry::Fdb { link, mac, remote }, route])
    }

    /// Every node's tunnel device has the first address of its subnet.
    fn probe_address(&self, subnet: IpNet, _node_address: IpAddr) -> IpAddr {
        subnet.network()
    }
}

pub fn is_own_device(link: &Link) -> bool {
    link.vxlan.is_some() && link.alias == ALIAS
}

fn random_mac() -> Mac {
    let mut mac: Mac = std::array::from_fn(|_| fastrand::u8(..));
    // Locally administered, and unicast.
    mac[0] = mac[0] & 0xfc | 0x02;
    mac
}

/// The desired state of one VXLAN device.
struct Device {
    name: String,
    attributes: VxlanAttributes,
    mac: Mac,
    mtu: u32,
    address: IpAddr,
}

impl Device {
    /// Returns the device's index, and whether anything had to change.
    fn ensure(&self, netlink: &mut Netlink, snapshot: &Snapshot) -> Result<(u32, bool), HostError> {
        let name = &self.name;
        if name.len() > MAX_NAME_BYTES {
            let message = format!("the name {name} is too long for an interface; with IPv6, choose a VNI up to 9999");
            return Err(HostError::new(AgentReason::KernelError, message));
        }
        let failed = |error| setup_error(name, &error);
        let link = match snapshot.link_named(name) {
            Some(link) if link.vxlan.as_ref() == Some(&self.attributes) => link.clone(),
            Some(link) if link.vxlan.is_none() => {
                let message = format!("{name} is not a VXLAN device; remove or rename it");
                return Err(HostError::new(AgentReason::KernelError, message));
            }
            Some(outdated) => {
                link::remove(netlink, outdated)?;
                self.create(netlink).map_err(failed)?
            }
            None => self.create(netlink).map_err(failed)?,
        };
        let link_changed = link::repair(netlink, &link, self.mtu, Some(self.mac)).map_err(failed)?;
        let address_changed = link::ensure_addresses(netlink, snapshot, link.index, &[self.address]).map_err(failed)?;
        Ok((link.index, link_changed || address_changed))
    }

    fn create(&self, netlink: &mut Netlink) -> io::Result<Link> {
        let VxlanAttributes { vni, port, uplink, local, .. } = self.attributes;
        let device = LinkVxlan::new(&self.name, vni).port(port).dev(uplink).learning(false);
        let device = match local {
            Some(IpAddr::V4(local)) => device.local(local),
            Some(IpAddr::V6(local)) => device.local6(local),
            None => device,
        };
        // udev assigns its own MAC address to a device that is created without one.
        let device = device.address(self.mac.into()).mtu(self.mtu).build();
        netlink.request(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL)?;
        let created = snapshot::read_links(netlink)?.into_iter().find(|link| link.name == self.name);
        created.ok_or_else(|| io::Error::other("another program removed it at once"))
    }
}

fn setup_error(device: &str, error: &io::Error) -> HostError {
    let action = format!("set up the VXLAN device {device}");
    let remedy = match error.kind() {
        io::ErrorKind::Unsupported => "load the kernel module vxlan, or choose the backend host-gw",
        io::ErrorKind::AlreadyExists | io::ErrorKind::AddrInUse => {
            "remove whatever else uses this VNI and port, or choose others"
        }
        _ => return HostError::kernel(&action, error),
    };
    HostError::kernel_with_remedy(&action, error, remedy)
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::agent::uplink::Uplink;

    #[test]
    fn a_missing_module_is_told_from_missing_privileges() {
        for (errno, remedy) in [(Errno::OPNOTSUPP, "load the kernel module vxlan"), (Errno::PERM, "NET_ADMIN")] {
            assert!(setup_error("flannel.1", &errno.into()).message.contains(remedy));
        }
    }

    #[test]
    fn backend_data_has_flannel_s_exact_form() {
        let datapath = Datapath {
            subnet: "10.244.1.0/24".parse().unwrap(),
            uplink: Uplink { index: 2, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 },
            other_uplink: None,
            public_address: None,
            on_link: Vec::new(),
            tunnel: Some(Tunnel { index: 5, mac: Some([2, 0xaa, 0, 0, 0, 4]) }),
        };
        let data = Vxlan::new(&NodeConfig::sample()).annotation_data(&datapath);
        assert_eq!(data, r#"{"VNI":1,"VtepMAC":"02:aa:00:00:00:04"}"#);
    }
}
