//! The protocol between a node and the hub. docs/reference/formats.md specifies it.
//!
//! ```text
//! node                                hub
//!  Hello ────────────────────────────▶
//!        ◀──────────────────────────── welcome, or a refusal at any time
//!  digest ───────────────────────────▶
//!        ◀──────────────────────────── the buckets that differ
//!  inventory of those buckets ───────▶
//!        ◀──────────────────────────── changes … commit   ┐ one transaction
//!  stored ───────────────────────────▶                    ┘ at a time
//! ```
//!
//! An empty message is a heartbeat. Unknown fields are skipped, so fields may be added within a version.

mod delta;
mod dial;
pub mod digest;
pub mod frame;
pub mod stream;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

pub use delta::Delta;
pub use dial::{dial, hub_urls};
use prost::{Enumeration, Message};

pub use crate::{
    hub::{AcceptedStream, dial::HubStream},
    wellknown::hub::Trust,
};

pub const VERSION: u32 = 1;
/// Counts the compatible additions to [`VERSION`]. Each side uses one only if its peer's revision has it too. The first
/// release sends 0.
pub const REVISION: u32 = 3;
/// From this revision on, a node reads `calls` and `incomplete`.
pub const CALLS_REVISION: u32 = 2;
/// From this revision on, the hub takes a [`Renewal`].
pub const RENEWAL_REVISION: u32 = 3;
/// How long the hub has for a [`Renewal`]. With the node's own attempt that may follow, this stays under the kubelet's
/// timeout of 10 s.
pub const RENEWAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the 10 s between a kubelet's renewals, so that those serve as heartbeats. Two fit into [`frame::SILENCE`].
pub const HEARTBEAT: Duration = Duration::from_secs(12);

#[derive(Clone, PartialEq, Message)]
pub struct Hello {
    /// Every version that the client speaks.
    #[prost(uint32, repeated, tag = "1")]
    pub versions: Vec<u32>,
    /// This only catches a misconfiguration. The credential decides which node the client is.
    #[prost(string, tag = "2")]
    pub node: String,
    /// The bearer token of a node that has no client certificate.
    #[prost(string, tag = "3")]
    pub token: String,
    /// Set by another replica that connects to report its sessions.
    #[prost(bytes = "vec", tag = "4")]
    pub replica_key: Vec<u8>,
    #[prost(uint32, tag = "5")]
    pub revision: u32,
    /// The copy's origins and its kube-system. The hub decides from them whether an unselected node erases its copy.
    #[prost(message, optional, tag = "6")]
    pub provenance: Option<Inventory>,
    /// Only on a connection for a [`stream`].
    #[prost(oneof = "stream::Request", tags = "7, 8, 9")]
    pub request: Option<stream::Request>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToHub {
    /// The node's first message after the Welcome. See [`digest`].
    #[prost(fixed64, repeated, tag = "1")]
    pub digest: Vec<u64>,
    #[prost(message, optional, tag = "2")]
    pub inventory: Option<Inventory>,
    /// The last transaction is on disk.
    #[prost(bool, tag = "3")]
    pub stored: bool,
    /// The last transaction could not be stored. The node keeps trying, unless `discarded` is set too.
    #[prost(bool, tag = "4")]
    pub store_failed: bool,
    #[prost(message, optional, tag = "5")]
    pub report: Option<Report>,
    /// The daemon was told to stop.
    #[prost(bool, tag = "6")]
    pub goodbye: bool,
    /// The last transaction could not be stored, and the node has dropped it.
    #[prost(bool, tag = "7")]
    pub discarded: bool,
    /// Asks the hub to renew the node's Lease. The message counts as a heartbeat, and has no other field.
    #[prost(message, optional, tag = "8")]
    pub renewal: Option<Renewal>,
}

/// One renewal of a node's Lease, in either direction.
#[derive(Clone, PartialEq, Message)]
pub struct Renewal {
    /// The kubelet's `renewTime`, in microseconds since 1970. The hub's reply repeats it.
    #[prost(int64, tag = "1")]
    pub time: i64,
    /// The version that the kubelet expects. In the reply it is the new version, or empty if the hub did not renew.
    #[prost(string, tag = "2")]
    pub resource_version: String,
}

/// The objects that a node holds, as hashes by id.
#[derive(Clone, PartialEq, Message)]
pub struct Inventory {
    #[prost(btree_map = "string, fixed64", tag = "1")]
    pub held: BTreeMap<String, u64>,
}

/// All sessions of one replica, by node.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(btree_map = "string, enumeration(SyncState)", tag = "1")]
    pub sessions: BTreeMap<String, i32>,
    /// The nodes that the replica has recently lost or refused.
    #[prost(btree_map = "string, message", tag = "2")]
    pub absences: BTreeMap<String, Absence>,
    /// Where the leader reaches the replica.
    #[prost(string, tag = "3")]
    pub address: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Absence {
    #[prost(enumeration = "Cause", tag = "1")]
    pub cause: i32,
    /// An age rather than a time, since the replicas' clocks need not agree.
    #[prost(uint32, tag = "2")]
    pub milliseconds_ago: u32,
}

/// Why a node has no session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Cause {
    Unknown = 0,
    /// The daemon shut down cleanly.
    Stopped = 1,
    /// The connection was closed without the goodbye that a clean shutdown sends.
    Closed = 2,
    /// Nothing arrived for [`frame::SILENCE`].
    Silent = 3,
    Credential = 4,
    NotSelected = 5,
    /// No EdgeSync selects the node, but a restore may be under way.
    AwaitingRestore = 6,
    HubNotReady = 7,
    /// Only in an [`Absence`]. The node itself is told `Credential`.
    CertificateExpired = 8,
}

/// How current a connected node is, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
pub enum SyncState {
    Syncing = 0,
    StoreFailed = 1,
    Behind = 2,
    InSync = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToNode {
    #[prost(message, optional, tag = "1")]
    pub welcome: Option<Welcome>,
    #[prost(message, optional, tag = "2")]
    pub refusal: Option<Refusal>,
    #[prost(message, optional, tag = "3")]
    pub trust: Option<Trust>,
    /// Asks for the node's inventory of these buckets of the digest.
    #[prost(uint32, repeated, tag = "4")]
    pub differing: Vec<u32>,
    #[prost(message, repeated, tag = "5")]
    pub changes: Vec<Change>,
    /// The changes since the last commit are to be stored atomically.
    #[prost(bool, tag = "6")]
    pub commit: bool,
    /// Only with `commit`. The node is still not in sync after this transaction.
    #[prost(bool, tag = "7")]
    pub more: bool,
    /// Only with `commit`. Each `<apiVersion>/<plural>/<namespace>` of which the node still lacks an object.
    #[prost(string, repeated, tag = "8")]
    pub incomplete: Vec<String>,
    /// Asks the node to open a [`stream`] to its kubelet for each of these.
    #[prost(message, repeated, tag = "9")]
    pub calls: Vec<stream::Ticket>,
    #[prost(message, optional, tag = "10")]
    pub renewed: Option<Renewal>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Welcome {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The hub's clock, in microseconds since 1970.
    #[prost(uint64, tag = "2")]
    pub time: u64,
    #[prost(uint32, tag = "3")]
    pub revision: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Refusal {
    #[prost(string, tag = "1")]
    pub message: String,
    /// The hub is sure that no EdgeSync selects the node, so the node must erase its copy.
    #[prost(bool, tag = "2")]
    pub not_selected: bool,
    #[prost(enumeration = "Cause", tag = "3")]
    pub cause: i32,
    /// A restore may not have brought back all of the node's pods yet, so the node keeps those that the cluster lacks.
    #[prost(bool, tag = "4")]
    pub is_restoring: bool,
}

impl Refusal {
    pub fn new(message: impl Into<String>) -> Self {
        Self::because(Cause::Unknown, message)
    }

    pub fn because(cause: Cause, message: impl Into<String>) -> Self {
        Self { message: message.into(), not_selected: false, cause: cause.into(), is_restoring: false }
    }
}

/// A new version of one object. With neither `json` nor `delta`, it deletes the object.
#[derive(Clone, PartialEq, Message)]
pub struct Change {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "vec", tag = "2")]
    pub json: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    pub delta: Option<Delta>,
}
