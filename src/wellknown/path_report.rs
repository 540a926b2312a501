//! How an agent reaches its peers, as `moorline status NODE` asks for it.
//!
//! Paths change with traffic, so agents never publish them unasked. The command puts a request on the Node, the agent
//! answers in a second annotation, and the command removes both. That reaches nodes behind NAT too.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub const REQUEST_ANNOTATION: &str = "moorline.dev/paths-request";
pub const ANNOTATION: &str = "moorline.dev/paths";
pub const MAX_PEERS: usize = 64;
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PathAnswer {
    pub version: u32,
    /// The value of the request that this answers.
    pub request: String,
    pub paths: PathReport,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PathReport {
    /// What lies between this node and the Internet, as a sentence.
    pub nat: String,
    /// The nodes at which this one can be reached.
    pub relays: Vec<Arc<str>>,
    /// The state of the connection to the hub, as a sentence.
    pub hub: String,
    /// The peers with recent traffic, those on the worst paths first.
    pub peers: Vec<PeerPath>,
    /// How many more peers have recent traffic.
    pub unlisted: usize,
    /// How many peers have none, and so no path.
    pub idle: usize,
}

/// `path` and `reason` are text, since a newer agent may send values that this release does not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerPath {
    pub name: Arc<str>,
    /// `lan`, `direct`, `relayed` or `none`.
    pub path: String,
    /// The peer's address, the relaying node's name, or `hub`.
    pub via: String,
    pub reason: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_micros: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written() {
        let text = r#"{"version":1,"request":"r","paths":{"nat":"n","relays":["a"],"hub":"h","peers":[{"name":"b","path":"relayed","via":"a","reason":"SymmetricNAT","message":"m","roundTripMicros":900}],"unlisted":0,"idle":3}}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<PathAnswer>(text).unwrap()).unwrap(), text);
    }
}
