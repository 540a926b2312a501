//! The addresses at which peers were last reached, where their leases do not say so.
//!
//! After a restart nothing else would lead to a silent peer behind NAT. They have a file of their own, since they
//! change more often than the agent's state, and losing them costs only some seconds.

use std::{
    collections::BTreeMap,
    io::Write,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    util::files::{self, PRIVATE},
    wellknown::wireguard::PublicKey,
};

const VERSION: u32 = 1;

pub type PeerAddresses = BTreeMap<PublicKey, SocketAddr>;

#[derive(Serialize, Deserialize)]
struct File<Addresses> {
    version: u32,
    addresses: Addresses,
}

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("wireguard-peers.json")
}

pub fn load(state_dir: &Path) -> PeerAddresses {
    let file = std::fs::read(path(state_dir)).ok().and_then(|bytes| serde_json::from_slice::<File<_>>(&bytes).ok());
    file.filter(|file| file.version == VERSION).map(|file| file.addresses).unwrap_or_default()
}

pub fn save(state_dir: &Path, addresses: &PeerAddresses) -> std::io::Result<()> {
    let json = serde_json::to_vec(&File { version: VERSION, addresses })?;
    files::replace(&path(state_dir), PRIVATE, |file| file.write_all(&json))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"addresses":{"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=":"192.0.2.1:7"}}"#;
        std::fs::write(path(folder.path()), text).unwrap();
        save(folder.path(), &load(folder.path())).unwrap();
        assert_eq!(std::fs::read_to_string(path(folder.path())).unwrap(), text);
    }
}
