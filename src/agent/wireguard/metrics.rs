//! The metrics of the backend `wireguard`, and the values of their labels, which are released.

use std::collections::BTreeMap;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use strum::{IntoStaticStr, VariantArray};

use crate::daemon::metrics::{Labels, Metrics};

/// Why a peer is reached as it is. The best paths come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
pub enum PathReason {
    SameLink,
    AnnouncedAddress,
    PlainWireGuard,
    ThroughNAT,
    NoDirectAnswer,
    SymmetricNAT,
    UDPBlocked,
    Searching,
    NoHandshake,
    NoAnswer,
    RelayDisabled,
    NoRelay,
}

impl PathReason {
    pub fn path(self) -> &'static str {
        match self {
            Self::SameLink => "lan",
            Self::AnnouncedAddress | Self::PlainWireGuard | Self::ThroughNAT => "direct",
            Self::NoDirectAnswer | Self::SymmetricNAT | Self::UDPBlocked => "relayed",
            Self::Searching | Self::NoHandshake | Self::NoAnswer | Self::RelayDisabled | Self::NoRelay => "none",
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::SameLink => "The nodes are on one link.",
            Self::AnnouncedAddress => "The peer answers at an address in its SubnetLease.",
            Self::PlainWireGuard => "The peer speaks only WireGuard, as flannel does.",
            Self::ThroughNAT => "The peer answers at an address that its router has opened.",
            Self::NoDirectAnswer => "No direct probe gets through, as with a symmetric NAT or a strict firewall.",
            Self::SymmetricNAT => {
                "One node's router picks a new port for each peer. A port forward would avoid the relay."
            }
            Self::UDPBlocked => "One node reaches no public node over UDP. Allow it to, for a faster path.",
            Self::Searching => "The search for a path has just begun.",
            Self::NoHandshake => {
                "The peer answers no handshake. Check that it runs, its port is open, and it has this node's key."
            }
            Self::NoAnswer => "The peer answers neither directly nor through a relay. Check its agent and its uplink.",
            Self::RelayDisabled => "No direct probe gets through, and spec.network.wireguard.relay is false.",
            Self::NoRelay => {
                "No direct probe gets through, and there is no relay. Open the UDP port of one node, or let all reach the hub."
            }
        }
    }
}

#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum DropReason {
    /// The destination's node has announced no key.
    NoKey,
    /// No path or session came up in time.
    NoPath,
    NotAuthenticated,
    /// A peer has sent from a subnet that is not its own, or to one that is not this node's.
    ForeignAddress,
}

#[derive(Clone)]
pub struct WireguardMetrics {
    paths: Family<Labels<2>, Gauge>,
    dropped: Family<Labels<1>, Counter>,
    pub relayed_bytes: Counter,
    pub hub_connected: Gauge,
}

impl WireguardMetrics {
    pub fn new(registry: &Metrics) -> Self {
        let paths_help = "Peers with recent traffic, by how they are reached and why";
        let metrics = Self {
            paths: registry.register("agent_paths", paths_help, Family::default()),
            dropped: registry.register(
                "agent_dropped_packets",
                "Packets that WireGuard did not carry",
                Family::default(),
            ),
            relayed_bytes: registry.register(
                "agent_relayed_bytes",
                "Bytes relayed for other nodes",
                Counter::default(),
            ),
            hub_connected: registry.register(
                "agent_hub_connected",
                "1 while the hub's relay is reached",
                Gauge::default(),
            ),
        };
        for reason in DropReason::VARIANTS {
            metrics.dropped.get_or_create(&[("reason", reason.into())]).inc_by(0);
        }
        metrics.set_paths(&BTreeMap::new());
        metrics
    }

    pub fn count_drops(&self, reason: DropReason, count: usize) {
        if count > 0 {
            self.dropped.get_or_create(&[("reason", reason.into())]).inc_by(count as u64);
        }
    }

    pub fn set_paths(&self, counts: &BTreeMap<PathReason, i64>) {
        for reason in PathReason::VARIANTS {
            let labels = [("path", reason.path()), ("reason", reason.into())];
            self.paths.get_or_create(&labels).set(counts.get(reason).copied().unwrap_or(0));
        }
    }

    /// For an engine that has stopped.
    pub fn clear(&self) {
        self.set_paths(&BTreeMap::new());
        self.hub_connected.set(0);
    }
}
