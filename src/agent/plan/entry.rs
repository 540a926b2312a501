//! One line of the kernel's neighbour, forwarding or routing table.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;

use crate::wellknown::flannel::Mac;

/// Marks the agent's routes: `ip route show proto 77`. A stored format.
pub const PROTOCOL: u8 = 77;

const LOWEST: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// Entries sort in the order in which they must be made, and by their slot first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Neighbour { link: u32, address: IpAddr, mac: Mac },
    Fdb { link: u32, mac: Mac, remote: IpAddr },
    Route { subnet: IpNet, link: u32, gateway: Option<IpAddr>, onlink: bool, protocol: u8 },
}

impl Entry {
    /// The lowest of the entries that would replace this one in the kernel.
    pub fn slot(self) -> Self {
        match self {
            Self::Neighbour { link, address, .. } => Self::Neighbour { link, address, mac: [0; 6] },
            Self::Fdb { link, mac, .. } => Self::Fdb { link, mac, remote: LOWEST },
            Self::Route { subnet, .. } => Self::Route { subnet, link: 0, gateway: None, onlink: false, protocol: 0 },
        }
    }

    /// Whether the agent made it, or the flannel whose `tunnels` it took over.
    pub fn is_ours(self, tunnels: &[u32]) -> bool {
        match self {
            Self::Neighbour { link, .. } | Self::Fdb { link, .. } => tunnels.contains(&link),
            Self::Route { subnet, link, gateway, onlink, protocol } => {
                protocol == PROTOCOL || (tunnels.contains(&link) && onlink && gateway == Some(subnet.network()))
            }
        }
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Neighbour { .. } => "neighbour",
            Self::Fdb { .. } => "fdb",
            Self::Route { .. } => "route",
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Neighbour { address, .. } => write!(f, "the neighbour entry for {address}"),
            Self::Fdb { remote, .. } => write!(f, "the FDB entry for {remote}"),
            Self::Route { subnet, .. } => write!(f, "the route to {subnet}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Makes the entry, or atomically replaces the one in its slot.
    Put(Entry),
    Remove(Entry),
}

impl Step {
    pub fn entry(self) -> Entry {
        let (Self::Put(entry) | Self::Remove(entry)) = self;
        entry
    }
}
