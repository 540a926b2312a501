//! Connections to the hub that carry one stream of bytes each, apart from any session. A busy stream therefore cannot
//! delay a session, and an idle node pays nothing for them.
//!
//! ```text
//! moorline tunnel ──Call──▶ hub ──ticket, in the session──▶ node
//!                           hub ◀─────────Answer─────────── node ──▶ kubelet
//!        ◀══════════════ the node's Reply, and then bytes ══════════════▶
//! ```

use prost::{Message, Oneof};

use super::{HubStream, frame};
use crate::util::error::Error;

pub const DEFAULT_KUBELET_PORT: u16 = 10250;
pub const MAX_STREAMS_PER_NODE: usize = 64;

#[derive(Clone, PartialEq, Oneof)]
pub enum Request {
    #[prost(message, tag = "7")]
    Call(Call),
    /// From the node that was called, or from a replica that passes its connection on.
    #[prost(message, tag = "8")]
    Answer(Ticket),
    #[prost(message, tag = "9")]
    Read(Read),
}

/// Asks for a stream to a node's kubelet.
#[derive(Clone, PartialEq, Message)]
pub struct Call {
    #[prost(string, tag = "1")]
    pub node: String,
    /// Set by a replica, which asks only that the ticket be passed to the node.
    #[prost(message, optional, tag = "2")]
    pub ticket: Option<Ticket>,
    /// The leader has passed the call on, so it goes no further.
    #[prost(bool, tag = "3")]
    pub is_from_leader: bool,
}

/// Leads a node's answer to the caller, whichever replica the answer arrives at.
#[derive(Clone, PartialEq, Message)]
pub struct Ticket {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    /// The replica at which the caller waits.
    #[prost(string, tag = "2")]
    pub replica: String,
    /// Covers the other fields and the node's name, so that a node cannot make the hub dial another address.
    #[prost(bytes = "vec", tag = "3")]
    pub signature: Vec<u8>,
}

/// A list or a watch for the kube-proxy or CoreDNS of a node that no EdgeSync selects.
#[derive(Clone, PartialEq, Message)]
pub struct Read {
    /// `<apiVersion>/<plural>`.
    #[prost(string, tag = "1")]
    pub resource: String,
    /// Empty for all namespaces.
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(string, tag = "3")]
    pub query: String,
}

/// The one frame that precedes a stream's bytes.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    /// Why there is no stream. Empty if there is one.
    #[prost(string, tag = "1")]
    pub error: String,
    /// The node's daemon is of a release without the tunnel.
    #[prost(bool, tag = "2")]
    pub is_node_too_old: bool,
    /// For a [`Read`], the API server's status code.
    #[prost(uint32, tag = "3")]
    pub status: u32,
}

impl Reply {
    pub fn error(error: impl ToString) -> Self {
        Self { error: error.to_string(), ..Self::default() }
    }

    pub async fn receive(stream: &mut HubStream) -> Result<Self, Error> {
        Ok(frame::receive(stream, frame::MAX_HELLO_BYTES).await?)
    }
}
