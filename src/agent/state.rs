//! The state file, from which the agent rebuilds the network when it starts without an API server.
//!
//! `state.jsonl` has a header line, and then one line for each peer. A change to a peer is appended, and a later line
//! overrides an earlier one. The file is rewritten when more than half of its lines are outdated.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    desired::{NodeConfig, Peer, PeerChanges, Peers, TunnelMacs},
    error::HostError,
    host::files,
    uplink::LastUplinks,
    wireguard::Findings,
};
use crate::api::reasons::agent::AgentReason;

const VERSION: u32 = 1;
const FILE: &str = "state.jsonl";
/// Keeps a small cluster's file from being rewritten at almost every change.
const SPARE_LINES: usize = 64;

/// The header line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    version: u32,
    pub node: Arc<str>,
    #[serde(rename = "local")]
    pub config: Option<NodeConfig>,
    pub macs: TunnelMacs,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub uplinks: LastUplinks,
    /// Lets the agent write the CNI configuration while the uplink is missing.
    pub pod_mtu: Option<u32>,
    /// The CNI plugins that the agent has copied to this machine. Cleanup removes only these.
    pub installed_plugins: Vec<String>,
    /// The SHA-256 of each of those, in base64.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub plugin_digests: BTreeMap<String, String>,
    #[serde(default, rename = "wireguard", skip_serializing_if = "Option::is_none")]
    pub findings: Option<Findings>,
    /// With wireguard, the subnets of peers that have left, if they lie in no pod range. Their machines may still run
    /// pods, to which nothing may be sent in clear.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub departed_subnets: Vec<IpNet>,
}

impl NodeState {
    pub fn new(node: Arc<str>) -> Self {
        Self { version: VERSION, node, ..Self::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct PeerLine {
    name: Arc<str>,
    peer: Option<Arc<Peer>>,
    /// The subnets of a [`Peer::Unrouted`]. Release 0.1 ignores this field, but would stop reading at a new variant.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    unrouted: Box<[IpNet]>,
}

impl PeerLine {
    fn new(name: &Arc<str>, peer: Option<&Arc<Peer>>) -> Self {
        match peer.map(Arc::as_ref) {
            Some(Peer::Unrouted { subnets, cause }) => {
                Self { name: name.clone(), peer: Some(cause.clone()), unrouted: subnets.clone() }
            }
            _ => Self { name: name.clone(), peer: peer.cloned(), unrouted: [].into() },
        }
    }
}

pub struct StateFile {
    path: PathBuf,
    /// The header and the number of peer lines in the file, if the file is known to be intact.
    written: Option<(NodeState, usize)>,
    _lock: File,
}

impl StateFile {
    /// Fails while another agent uses the folder.
    pub fn open(folder: &Path) -> Result<Self, HostError> {
        let path = folder.join(FILE);
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        let lock = lock.map_err(|error| HostError::unwritable(&path, &error))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let message = format!("another agent is running with the state in {}; stop it first", folder.display());
            return Err(HostError::new(AgentReason::FileError, message));
        }
        Ok(Self { path, written: None, _lock: lock })
    }

    /// `None` if there is no usable state. The agent then has to wait for the API server.
    pub fn load(&self) -> Option<(NodeState, Peers)> {
        match File::open(&self.path).and_then(|file| read(BufReader::new(file))) {
            Ok(state) => return Some(state),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                tracing::warn!(path = %self.path.display(), %error, "ignoring the state file, which will be rewritten")
            }
        }
        None
    }

    /// `changes` says how `peers` has changed since the last call. `None` rewrites the whole file.
    pub fn save(&mut self, header: &NodeState, peers: &Peers, changes: Option<&PeerChanges>) -> Result<(), HostError> {
        if let (Some((saved, lines)), Some(changes)) = (self.written.take(), changes)
            && saved == *header
            && lines + changes.len() <= 2 * peers.len() + SPARE_LINES
            && self.append(changes).is_ok()
        {
            self.written = Some((saved, lines + changes.len()));
            return Ok(());
        }
        files::replace(&self.path, 0o600, |file| {
            let mut file = BufWriter::new(file);
            write_line(&mut file, header)?;
            for (name, peer) in peers {
                write_line(&mut file, &PeerLine::new(name, Some(peer)))?;
            }
            file.flush()
        })?;
        self.written = Some((header.clone(), peers.len()));
        Ok(())
    }

    fn append(&self, changes: &PeerChanges) -> io::Result<()> {
        if changes.is_empty() {
            // Fails if the file was deleted, so that the caller rewrites it.
            return fs::metadata(&self.path).map(drop);
        }
        let mut lines = Vec::new();
        for (name, peer) in changes {
            write_line(&mut lines, &PeerLine::new(name, peer.as_ref()))?;
        }
        let mut file = File::options().append(true).open(&self.path)?;
        file.write_all(&lines)?;
        file.sync_data()
    }

    pub fn remove(self) -> Result<(), HostError> {
        files::remove(&self.path)
    }
}

fn write_line(mut file: impl Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut file, line)?;
    file.write_all(b"\n")
}

fn read(file: impl BufRead) -> io::Result<(NodeState, Peers)> {
    let mut lines = file.lines();
    let header: NodeState = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    if header.version != VERSION {
        return Err(io::Error::other(format!("its version is {}, and this release reads {VERSION}", header.version)));
    }
    let mut peers = Peers::new();
    // A power cut can leave the last line incomplete.
    for PeerLine { name, peer, unrouted } in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        match peer {
            Some(peer) if unrouted.is_empty() => peers.insert(name, peer),
            Some(cause) => peers.insert(name, Peer::Unrouted { subnets: unrouted, cause }.into()),
            None => peers.remove(&name),
        };
    }
    Ok((header, peers))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{desired::Endpoint, family::Family};

    const VERSION_1: &str = r#"{"version":1,"node":"a","local":{"subnets":["10.244.1.0/24","fd00:244:0:1::/64"],"grant":"granted","nodeAddresses":["192.0.2.11"],"iface":null,"backend":"vxlan","vni":1,"port":8472,"directRouting":false,"mtu":null,"masquerade":true,"podRanges":["10.244.0.0/16"],"nonMasquerade":[]},"macs":{"ipv4":[2,0,0,0,0,1]},"podMtu":1430,"installedPlugins":["bridge"]}
{"name":"b","peer":{"announced":{"backend":"vxlan","ends":[{"subnet":"10.244.2.0/24","address":"192.0.2.12","mac":[2,0,0,0,0,2]}]}}}
{"name":"c","peer":"silent"}
{"name":"d","peer":{"refused":"Conflict"}}
{"name":"c","peer":null}
"#;

    #[test]
    fn version_1_is_read() {
        let (header, peers) = read(VERSION_1.as_bytes()).unwrap();
        let expected = NodeState {
            config: Some(NodeConfig::sample()),
            macs: [(Family::V4, [2, 0, 0, 0, 0, 1])].into(),
            pod_mtu: Some(1430),
            installed_plugins: vec!["bridge".into()],
            ..NodeState::new("a".into())
        };
        assert_eq!(header, expected);
        let (subnet, address) = ("10.244.2.0/24".parse().unwrap(), "192.0.2.12".parse().ok());
        let endpoints = [Endpoint { subnet, address, private_address: None, mac: Some([2, 0, 0, 0, 0, 2]) }].into();
        let expected = [
            ("b", Peer::Announced { backend: "vxlan".into(), endpoints, wireguard: None }),
            ("d", Peer::Refused("Conflict".into())),
        ];
        assert_eq!(peers, expected.map(|(name, peer)| (name.into(), peer.into())).into());
    }

    #[test]
    fn version_1_with_wireguard_is_read_and_written() {
        let key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";
        let text = r#"{"version":1,"node":"a","local":{"subnets":[],"grant":"granted","nodeAddresses":[],"publicAddresses":["192.0.2.1"],"iface":null,"backend":"wireguard","vni":1,"port":8472,"directRouting":false,"wireguard":{"port":51820,"relay":true,"directRouting":true,"hubUrls":["https://hub:10443"],"hubAuthorities":"PEM","rotation":"1"},"mtu":null,"masquerade":true,"podRanges":[],"nonMasquerade":[]},"macs":{},"podMtu":1404,"installedPlugins":[],"wireguard":{"addresses":["10.0.0.1"],"isReachable":true,"neighbours":["KEY"]},"departedSubnets":["10.244.9.0/24"]}
{"name":"b","peer":{"announced":{"backend":"wireguard","ends":[{"subnet":"10.244.2.0/24","address":"192.0.2.1","private":"10.0.0.2","mac":null}],"wireguard":{"data":{"PublicKey":"KEY","Port":51820,"Version":0,"Addresses":["10.0.0.2"]},"ipv6Port":51821}}}}
{"name":"c","peer":"silent","unrouted":["10.244.3.0/24"]}
"#.replace("KEY", key);
        let (header, peers) = read(text.as_bytes()).unwrap();
        assert_eq!(peers["c"].held_subnets().count(), 1);
        let folder = tempfile::tempdir().unwrap();
        StateFile::open(folder.path()).unwrap().save(&header, &peers, None).unwrap();
        assert_eq!(fs::read_to_string(folder.path().join(FILE)).unwrap(), text);
    }

    #[test]
    fn a_truncated_file_gives_its_complete_lines() {
        for length in 0..VERSION_1.len() {
            let whole = &VERSION_1[..VERSION_1[..=length].rfind('\n').unwrap_or(0)];
            assert_eq!(read(&VERSION_1.as_bytes()[..length]).ok(), read(whole.as_bytes()).ok());
        }
    }

    #[test]
    fn a_later_version_is_not_read() {
        assert!(read(VERSION_1.replace(r#""version":1"#, r#""version":2"#).as_bytes()).is_err());
    }

    #[test]
    fn compaction_loses_no_change() {
        let folder = tempfile::tempdir().unwrap();
        let (mut state_file, header, mut peers) =
            (StateFile::open(folder.path()).unwrap(), NodeState::new("a".into()), Peers::new());
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let name: Arc<str> = random.u8(..5).to_string().into();
            let peer = random.bool().then(|| Arc::new(Peer::Refused(round.to_string().into())));
            peers.remove(&name);
            peers.extend(peer.clone().map(|peer| (name.clone(), peer)));
            state_file.save(&header, &peers, Some(&[(name, peer)].into())).unwrap();
            assert_eq!(state_file.load(), Some((header.clone(), peers.clone())));
        }
        assert!(fs::read_to_string(&state_file.path).unwrap().lines().count() <= 11 + SPARE_LINES);
    }

    #[test]
    fn a_second_agent_is_locked_out() {
        let folder = tempfile::tempdir().unwrap();
        let _first = StateFile::open(folder.path()).unwrap();
        assert!(StateFile::open(folder.path()).is_err_and(|error| error.message.contains("another agent")));
    }
}
