//! The node's private key, in a file of the state folder that only root can read.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    agent::{error::HostError, host::files},
    api::reasons::agent::AgentReason,
    util::files::PRIVATE,
    wellknown::wireguard::PrivateKey,
};

const VERSION: u32 = 1;

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("wireguard-key.json")
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeyFile {
    version: u32,
    /// A key that came with a cloned disk belongs to another node.
    node: Arc<str>,
    private_key: String,
    /// The Node's request for a rotation that this key has answered.
    rotation: Option<String>,
}

/// Reads the key, or makes one if there is none that may be used. `rotation` is the Node's present request.
pub fn ensure(path: &Path, node: &Arc<str>, rotation: Option<&str>) -> Result<PrivateKey, HostError> {
    let saved = match fs::read(path) {
        Ok(bytes) => serde_json::from_slice::<KeyFile>(&bytes).ok(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        // A new key would cut the node off from peers that cannot learn of it, as at a site that is offline.
        Err(error) => {
            let message = format!("cannot read {} ({error}); make it readable for the agent", path.display());
            return Err(HostError::new(AgentReason::FileError, message));
        }
    };
    // Removing the annotation asks for nothing.
    let is_current =
        |file: &KeyFile| file.node == *node && rotation.is_none_or(|_| rotation == file.rotation.as_deref());
    if let Some(key) = saved.filter(is_current).and_then(|file| PrivateKey::from_base64(&file.private_key)) {
        return Ok(key);
    }
    let no_randomness = || HostError::new(AgentReason::KernelError, "the kernel gives no random numbers for a key");
    let key = PrivateKey::generate().ok_or_else(no_randomness)?;
    let file = KeyFile {
        version: VERSION,
        node: node.clone(),
        private_key: key.to_base64(),
        rotation: rotation.map(String::from),
    };
    files::replace(path, PRIVATE, |output| output.write_all(&serde_json::to_vec(&file)?))?;
    tracing::info!(public_key = %key.public, "made a new WireGuard key");
    Ok(key)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn version_1_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let text =
            r#"{"version":1,"node":"a","privateKey":"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=","rotation":"1"}"#;
        fs::write(path(folder.path()), text).unwrap();
        let key = ensure(&path(folder.path()), &"a".into(), Some("1")).unwrap();
        assert_eq!(key.public, PrivateKey::from([1; 32]).public);
    }

    #[test]
    fn the_key_changes_only_on_request_or_for_another_node() {
        let folder = tempfile::tempdir().unwrap();
        let path = path(folder.path());
        let mut last = ensure(&path, &"a".into(), None).unwrap().public;
        let changes =
            [("a", None), ("a", Some("1")), ("a", Some("1")), ("a", None), ("a", Some("2")), ("clone", Some("2"))].map(
                |(node, rotation)| {
                    let key = ensure(&path, &node.into(), rotation).unwrap().public;
                    std::mem::replace(&mut last, key) != key
                },
            );
        assert_eq!(changes, [false, true, false, false, true, true]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}
