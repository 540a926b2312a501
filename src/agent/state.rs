//! What the agent last knew, for a start with no API server.
//!
//! `state.jsonl` is a header line and then a line for each peer. A change of one peer is appended, and a later line
//! overrides an earlier one; the file is written afresh when most of it is history.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    fault::Fault,
    host::atomic,
    plan::selection::LastUplink,
    wanted::{Family, Local, Macs, Peer, PeerChanges, Peers},
};

const VERSION: u32 = 1;
const FILE: &str = "state.jsonl";
const SPARE_LINES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    version: u32,
    pub node: Arc<str>,
    pub local: Option<Local>,
    pub macs: Macs,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub uplinks: BTreeMap<Family, LastUplink>,
    /// For the CNI list, while the uplink cannot be found.
    pub pod_mtu: Option<u32>,
    /// The CNI plugins that the agent has put on this machine.
    pub installed_plugins: Vec<String>,
}

impl Header {
    pub fn new(node: Arc<str>) -> Self {
        Self { version: VERSION, node, ..Self::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct Line {
    name: Arc<str>,
    peer: Option<Arc<Peer>>,
}

pub struct Store {
    path: PathBuf,
    /// The header and the number of peer lines in the file, if that is known to be whole.
    written: Option<(Header, usize)>,
    _lock: File,
}

impl Store {
    /// Fails while another agent uses the folder.
    pub fn open(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        let lock = lock.map_err(|error| Fault::unwritable(&path, &error))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let message = format!("another agent is running with the state in {}; stop it first", folder.display());
            return Err(Fault::new("FileError", message));
        }
        Ok(Self { path, written: None, _lock: lock })
    }

    /// `None` if there is no usable state, which costs only the start with no API server.
    pub fn load(&self) -> Option<(Header, Peers)> {
        match File::open(&self.path).and_then(|file| read(BufReader::new(file))) {
            Ok(state) => return Some(state),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("ignoring {} ({error}); it will be written afresh", self.path.display()),
        }
        None
    }

    /// `changes` are those that `peers` has seen since the last call, or `None` if they are not known.
    pub fn save(&mut self, header: &Header, peers: &Peers, changes: Option<&PeerChanges>) -> Result<(), Fault> {
        if let (Some((saved, lines)), Some(changes)) = (self.written.take(), changes)
            && saved == *header
            && lines + changes.len() <= 2 * peers.len() + SPARE_LINES
            && self.append(changes).is_ok()
        {
            self.written = Some((saved, lines + changes.len()));
            return Ok(());
        }
        let written = atomic::replace(&self.path, 0o600, |file| {
            let mut file = BufWriter::new(file);
            write_line(&mut file, header)?;
            for (name, peer) in peers {
                write_line(&mut file, &Line { name: name.clone(), peer: Some(peer.clone()) })?;
            }
            file.flush()
        });
        written.map(|()| self.written = Some((header.clone(), peers.len())))
    }

    fn append(&self, changes: &PeerChanges) -> io::Result<()> {
        if changes.is_empty() {
            return fs::metadata(&self.path).map(drop);
        }
        let mut lines = Vec::new();
        for (name, peer) in changes {
            write_line(&mut lines, &Line { name: name.clone(), peer: peer.clone() })?;
        }
        let mut file = File::options().append(true).open(&self.path)?;
        file.write_all(&lines)?;
        file.sync_data()
    }

    pub fn remove(self) -> Result<(), Fault> {
        atomic::remove(&self.path)
    }
}

fn write_line(mut file: impl Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut file, line)?;
    file.write_all(b"\n")
}

fn read(file: impl BufRead) -> io::Result<(Header, Peers)> {
    let mut lines = file.lines();
    let header: Header = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    if header.version != VERSION {
        return Err(io::Error::other(format!("its version is {}, and this release reads {VERSION}", header.version)));
    }
    let mut peers = Peers::new();
    // A power cut can tear the last line.
    for Line { name, peer } in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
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
    use crate::agent::wanted::End;

    const VERSION_1: &str = r#"{"version":1,"node":"a","local":{"subnets":["10.244.1.0/24","fd00:244:0:1::/64"],"grant":"granted","nodeAddresses":["192.0.2.11"],"iface":null,"backend":"vxlan","vni":1,"port":8472,"directRouting":false,"mtu":null,"masquerade":true,"podRanges":["10.244.0.0/16"],"nonMasquerade":[]},"macs":{"ipv4":[2,0,0,0,0,1]},"podMtu":1430,"installedPlugins":["bridge"]}
{"name":"b","peer":{"announced":{"backend":"vxlan","ends":[{"subnet":"10.244.2.0/24","address":"192.0.2.12","mac":[2,0,0,0,0,2]}]}}}
{"name":"c","peer":"silent"}
{"name":"d","peer":{"refused":"Conflict"}}
{"name":"c","peer":null}
"#;

    #[test]
    fn version_1_is_read() {
        let (header, peers) = read(VERSION_1.as_bytes()).unwrap();
        let expected = Header {
            local: Some(Local::sample()),
            macs: [(Family::V4, [2, 0, 0, 0, 0, 1])].into(),
            pod_mtu: Some(1430),
            installed_plugins: vec!["bridge".into()],
            ..Header::new("a".into())
        };
        assert_eq!(header, expected);
        let (subnet, address) = ("10.244.2.0/24".parse().unwrap(), "192.0.2.12".parse().ok());
        let ends = [End { subnet, address, mac: Some([2, 0, 0, 0, 0, 2]) }].into();
        let expected =
            [("b", Peer::Announced { backend: "vxlan".into(), ends }), ("d", Peer::Refused("Conflict".into()))];
        assert_eq!(peers, expected.map(|(name, peer)| (name.into(), peer.into())).into());
    }

    #[test]
    fn a_file_cut_anywhere_gives_its_whole_lines_and_a_later_version_nothing() {
        for length in 0..VERSION_1.len() {
            let whole = &VERSION_1[..VERSION_1[..=length].rfind('\n').unwrap_or(0)];
            assert_eq!(read(&VERSION_1.as_bytes()[..length]).ok(), read(whole.as_bytes()).ok());
        }
        assert!(read(VERSION_1.replace(r#""version":1"#, r#""version":2"#).as_bytes()).is_err());
    }

    #[test]
    fn every_change_is_kept_and_the_file_stays_short() {
        let folder = tempfile::tempdir().unwrap();
        let (mut store, header, mut peers) =
            (Store::open(folder.path()).unwrap(), Header::new("a".into()), Peers::new());
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let name: Arc<str> = random.u8(..5).to_string().into();
            let peer = random.bool().then(|| Arc::new(Peer::Refused(round.to_string().into())));
            peers.remove(&name);
            peers.extend(peer.clone().map(|peer| (name.clone(), peer)));
            store.save(&header, &peers, Some(&[(name, peer)].into())).unwrap();
            assert_eq!(store.load(), Some((header.clone(), peers.clone())));
        }
        assert!(fs::read_to_string(&store.path).unwrap().lines().count() <= 11 + SPARE_LINES);
        assert!(Store::open(folder.path()).is_err_and(|fault| fault.message.contains("another agent")));
    }
}
