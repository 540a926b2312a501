//! One entry of the kernel's neighbour table, forwarding database (FDB) or routing table.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;

use crate::wellknown::flannel::Mac;

/// Marks the agent's routes: `ip route show proto 77`. It is a stored format.
pub const PROTOCOL: u8 = 77;

const LOWEST_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// The order of variants and fields matters. Entries sort in the order in which they must be created, and entries with
/// the same [`Entry::key`] sort next to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Neighbour { link: u32, address: IpAddr, mac: Mac },
    Fdb { link: u32, mac: Mac, remote: IpAddr },
    Route { subnet: IpNet, link: u32, gateway: Option<IpAddr>, onlink: bool, protocol: u8 },
}

impl Entry {
    /// A route that is marked as the agent's.
    pub fn own_route(subnet: IpNet, link: u32, gateway: IpAddr, onlink: bool) -> Self {
        Self::Route { subnet, link, gateway: Some(gateway), onlink, protocol: PROTOCOL }
    }

    /// The kernel holds one entry for each key. The key is the entry with all other fields at their lowest values.
    pub fn key(self) -> Self {
        match self {
            Self::Neighbour { link, address, .. } => Self::Neighbour { link, address, mac: [0; 6] },
            Self::Fdb { link, mac, .. } => Self::Fdb { link, mac, remote: LOWEST_ADDRESS },
            Self::Route { subnet, .. } => Self::Route { subnet, link: 0, gateway: None, onlink: false, protocol: 0 },
        }
    }

    /// Whether the agent created the entry, or flannel did on one of the `tunnels` that the agent has taken over.
    pub fn is_ours(self, tunnels: &[u32]) -> bool {
        match self {
            Self::Neighbour { link, .. } | Self::Fdb { link, .. } => tunnels.contains(&link),
            Self::Route { subnet, link, gateway, onlink, protocol } => {
                protocol == PROTOCOL || (tunnels.contains(&link) && onlink && gateway == Some(subnet.network()))
            }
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
    /// Creates the entry, or atomically replaces the entry with the same key.
    Put(Entry),
    Remove(Entry),
}

impl Step {
    pub fn entry(self) -> Entry {
        let (Self::Put(entry) | Self::Remove(entry)) = self;
        entry
    }
}
