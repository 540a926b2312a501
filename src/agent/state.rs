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

use serde::{Deserialize, Serialize};

use super::{
    desired::{NodeConfig, Peer, PeerChanges, Peers, TunnelMacs},
    error::HostError,
    family::Family,
    host::files,
    uplink::LastUplink,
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
    pub uplinks: BTreeMap<Family, LastUplink>,
    /// Lets the agent write the CNI configuration while the uplink is missing.
    pub pod_mtu: Option<u32>,
    /// The CNI plugins that the agent has copied to this machine. Cleanup removes only these.
    pub installed_plugins: Vec<String>,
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
                write_line(&mut file, &PeerLine { name: name.clone(), peer: Some(peer.clone()) })?;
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
            write_line(&mut lines, &PeerLine { name: name.clone(), peer: peer.clone() })?;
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
    for PeerLine { name, peer } in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        match peer {
            Some(peer) => peers.insert(name, peer),
            None => peers.remove(&name),
        };
    }
    Ok((header, peers))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::desired::Endpoint;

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
        let endpoints = [Endpoint { subnet, address, mac: Some([2, 0, 0, 0, 0, 2]) }].into();
        let expected =
            [("b", Peer::Announced { backend: "vxlan".into(), endpoints }), ("d", Peer::Refused("Conflict".into()))];
        assert_eq!(peers, expected.map(|(name, peer)| (name.into(), peer.into())).into());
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
