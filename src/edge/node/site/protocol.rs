//! What two nodes of a site tell each other. Both send the same messages, in the frames of the edge stream.

use std::{collections::BTreeMap, net::IpAddr};

use prost::Message;

use crate::edge::node::overrides::{PodState, PodStates};

pub const VERSION: u32 = 1;
/// Enough for 2,000 pods.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;

/// The first message of each side.
#[derive(Clone, PartialEq, Message)]
pub struct Greeting {
    #[prost(uint32, repeated, tag = "1")]
    pub versions: Vec<u32>,
    /// The fingerprint of the sender's certificate proves it.
    #[prost(string, tag = "2")]
    pub node: String,
}

/// Without a report, it is a heartbeat.
#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(message, optional, tag = "1")]
    pub report: Option<Report>,
}

/// Every pod of the sender that has an address.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    /// Random for each start of the sender.
    #[prost(fixed64, tag = "1")]
    pub run: u64,
    /// Rises within a run. Two nodes that dial each other at once have two links, over which reports can overtake.
    #[prost(uint64, tag = "2")]
    pub serial: u64,
    /// By UID.
    #[prost(btree_map = "string, message", tag = "3")]
    pods: BTreeMap<String, Pod>,
}

#[derive(Clone, PartialEq, Message)]
struct Pod {
    #[prost(string, repeated, tag = "1")]
    addresses: Vec<String>,
    #[prost(bool, tag = "2")]
    ready: bool,
}

impl Report {
    pub fn new(run: u64, serial: u64, pods: &PodStates) -> Self {
        let encode = |state: &PodState| Pod {
            addresses: state.addresses.iter().map(IpAddr::to_string).collect(),
            ready: state.ready,
        };
        Self { run, serial, pods: pods.iter().map(|(uid, state)| (uid.clone(), encode(state))).collect() }
    }

    /// A pod has at most one address of each family, and is not ready without one.
    pub fn pod_states(&self) -> PodStates {
        let decode = |pod: &Pod| {
            let mut addresses: Vec<IpAddr> =
                pod.addresses.iter().take(2).filter_map(|text| text.parse().ok()).collect();
            addresses.dedup_by_key(|address| address.is_ipv4());
            PodState { ready: pod.ready && !addresses.is_empty(), addresses }
        };
        self.pods.iter().map(|(uid, pod)| (uid.clone(), decode(pod))).collect()
    }
}
