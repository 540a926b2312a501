//! What an agent reports about its node, as JSON in an annotation of its own Node. It is a stored format.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

pub const ANNOTATION: &str = "moorline.dev/agent-report";
pub const MAX_INTERFACES: usize = 16;
pub const MAX_ADDRESSES: usize = 8;
/// The limit for each list in [`PeerReport`].
pub const MAX_PEERS: usize = 8;
pub const MAX_MESSAGE_BYTES: usize = 400;
/// A longer annotation is ignored, so one node cannot fill the operator's memory.
const MAX_BYTES: usize = 24 * 1024;
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentReport {
    /// The interfaces that could be the uplink, which leaves out those of pods and tunnels. Uplinks come first.
    pub interfaces: Vec<Interface>,
    /// The machine has more interfaces or addresses than are listed.
    #[serde(skip_serializing_if = "is_false")]
    pub truncated: bool,
    /// The agent runs with `--iface`, so the cluster's `agent.iface` and `agent.ifaces` do not apply to it.
    #[serde(skip_serializing_if = "is_false")]
    pub has_iface_flag: bool,
    /// An error in spite of which new pods can start. Other errors go into the Node's `NetworkUnavailable` condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<ReportedFault>,
    /// `None` until the agent's first probes have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<PeerReport>,
    /// `None` if the agent does not know the backend wireguard.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wireguard: Option<WireguardSupport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WireguardSupport {
    Available,
    /// The agent cannot open `/dev/net/tun`.
    NoTunDevice,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Interface {
    pub name: String,
    /// The addresses of global scope, without temporary ones.
    pub addresses: Vec<IpAddr>,
    /// The link's own MTU, whatever the MoorlineConfig says.
    pub mtu: u32,
    /// Pod traffic of at least one family leaves by this interface.
    #[serde(skip_serializing_if = "is_false")]
    pub uplink: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportedFault {
    /// The text of an `AgentReason`. A newer agent may send one that this release does not know.
    pub reason: String,
    pub message: String,
}

/// How the agent reaches other nodes. Healthy peers are not named, so a peer that joins or leaves causes no write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerReport {
    /// At least one peer answers probes.
    #[serde(skip_serializing_if = "is_false")]
    pub reaches_any: bool,
    /// At least one peer's agent answers. That agent probes this node in turn, and would notice if its agent died.
    #[serde(skip_serializing_if = "is_false")]
    pub watched: bool,
    /// Probed peers that give no answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unreachable: Vec<PeerProblem>,
    /// Probed peers on which only the kernel answers. They run flannel, an agent of release 0.1, or no agent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernel_only: Vec<Arc<str>>,
    /// Peers whose SubnetLease is in order, but to which this node cannot route.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<PeerProblem>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerProblem {
    pub name: Arc<str>,
    /// The IP family that fails, or why the peer is skipped.
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    report: T,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl AgentReport {
    /// `None` if the text is malformed, too long or of a later version.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > MAX_BYTES {
            return None;
        }
        let Versioned::<Self> { version, mut report } = serde_json::from_str(text).ok()?;
        report.interfaces.truncate(MAX_INTERFACES);
        for interface in &mut report.interfaces {
            interface.addresses.truncate(MAX_ADDRESSES);
        }
        if let Some(peers) = &mut report.peers {
            peers.unreachable.truncate(MAX_PEERS);
            peers.kernel_only.truncate(MAX_PEERS);
            peers.skipped.truncate(MAX_PEERS);
        }
        // The operator caches a report for each node. Cloning drops the spare capacity that parsing left in the lists.
        (version == VERSION).then(|| report.clone())
    }

    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Versioned { version: VERSION, report: self })
    }
}

impl PeerReport {
    /// Every peer that the report names.
    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.unreachable.iter().chain(&self.skipped).map(|peer| &peer.name).chain(&self.kernel_only)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"interfaces":[{"name":"eth0","addresses":["192.0.2.11"],"mtu":1500,"uplink":true}],"fault":{"reason":"RulesError","message":"m"},"peers":{"reachesAny":true,"watched":true,"unreachable":[{"name":"b","detail":"IPv4"}],"kernelOnly":["c"],"skipped":[{"name":"d","detail":"why"}]}}"#;

    #[test]
    fn version_1_is_read_and_written() {
        assert_eq!(AgentReport::parse(VERSION_1).unwrap().to_json().unwrap(), VERSION_1);
    }

    #[test]
    fn what_is_not_a_version_1_report_is_ignored() {
        let too_long = VERSION_1.replace("why", &"x".repeat(MAX_BYTES));
        for text in ["", "{}", "[1]", &VERSION_1.replace(r#""version":1"#, r#""version":2"#), &too_long] {
            assert_eq!(AgentReport::parse(text), None);
        }
    }

    #[test]
    fn the_largest_report_that_an_agent_writes_is_read() {
        let name: Arc<str> = "n".repeat(253).into();
        let problems = vec![PeerProblem { name: name.clone(), detail: "d".repeat(MAX_MESSAGE_BYTES) }; MAX_PEERS];
        let addresses = vec![[0xffff_u16; 8].into(); MAX_ADDRESSES];
        let report = AgentReport {
            interfaces: vec![Interface { name: "i".repeat(15), addresses, mtu: 65536, uplink: true }; MAX_INTERFACES],
            fault: Some(ReportedFault { reason: "RulesError".into(), message: "m".repeat(MAX_MESSAGE_BYTES) }),
            peers: Some(PeerReport {
                unreachable: problems.clone(),
                skipped: problems,
                kernel_only: vec![name; MAX_PEERS],
                ..PeerReport::default()
            }),
            ..AgentReport::default()
        };
        assert_eq!(AgentReport::parse(&report.to_json().unwrap()), Some(report));
    }
}
