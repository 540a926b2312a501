//! How a node announces itself under the backend `wireguard`. It is a stored format, and extends flannel's.

use std::{fmt, net::IpAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use gotatun::x25519;
use ring::{digest, hkdf};
use serde::{Deserialize, Serialize};

use super::flannel;
use crate::k8s::selector::Annotations;

pub const BACKEND_TYPE: &str = "wireguard";
pub const TUN_DEVICE: &str = "/dev/net/tun";
/// A new value of this annotation on a Node makes its agent replace its key.
pub const ROTATE_KEY_ANNOTATION: &str = "moorline.dev/rotate-wireguard-key";
pub const MAX_ADDRESSES: usize = 8;
/// flannel's ports for IPv4 and IPv6, which apply when the data names none.
pub const DEFAULT_PORTS: [u16; 2] = [51820, 51821];

pub fn is_announced_in(annotations: &Annotations) -> bool {
    annotations.get(flannel::BACKEND_TYPE).is_some_and(|backend| backend.trim() == BACKEND_TYPE)
}

/// The JSON in the annotations `backend-data` and `backend-v6-data`. flannel reads and writes the first two fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BackendData {
    pub public_key: PublicKey,
    /// 0 stands for the default.
    #[serde(default)]
    pub port: u16,
    /// The version of Moorline's probes that the node speaks. 0 for a node that speaks only WireGuard.
    #[serde(default)]
    pub version: u8,
    /// The addresses of the node's own uplinks.
    #[serde(default)]
    pub addresses: Box<[IpAddr]>,
    /// The Node's ExternalIPs, which a cloud provider translates to one of `addresses`.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub external_addresses: Box<[IpAddr]>,
    /// A node behind NAT has reached this one unasked, so it makes a good relay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reachable: bool,
}

impl BackendData {
    /// `None` if the text is malformed, or lists too many addresses.
    pub fn parse(text: &str) -> Option<Self> {
        let data: Self = serde_json::from_str(text).ok()?;
        (data.addresses.len() + data.external_addresses.len() <= MAX_ADDRESSES).then_some(data)
    }
}

/// In text it is base64, as `wg` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub [u8; 32]);

/// Names a node in probes and to relays. It is a hash of the key, so that no node can announce another's ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub [u8; NodeId::BYTES]);

impl NodeId {
    pub const BYTES: usize = 12;

    pub fn of(bytes: &[u8]) -> Self {
        Self(digest::digest(&digest::SHA256, bytes).as_ref().first_chunk().copied().unwrap_or_default())
    }

    /// Splits an ID off the front of `bytes`.
    pub fn split_from(bytes: &[u8]) -> Option<(Self, &[u8])> {
        bytes.split_first_chunk().map(|(id, rest)| (Self(*id), rest))
    }
}

impl PublicKey {
    pub fn id(&self) -> NodeId {
        NodeId::of(&self.0)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for PublicKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        decode_key(&text).map(Self).ok_or("a key is 32 bytes in base64")
    }
}

fn decode_key(text: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text.trim()).ok()?.try_into().ok().filter(|key| *key != [0; 32])
}

/// It has neither `Debug` nor `Display`, so that it cannot end up in a log.
#[derive(Clone)]
pub struct PrivateKey {
    pub secret: x25519::StaticSecret,
    pub public: PublicKey,
}

impl PrivateKey {
    /// `None` if the system has no random numbers.
    pub fn generate() -> Option<Self> {
        Some(Self::from(ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new()).ok()?.expose()))
    }

    pub fn from_base64(text: &str) -> Option<Self> {
        decode_key(text).map(Self::from)
    }

    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(self.secret.as_bytes())
    }

    /// X25519 and then HKDF-SHA256, with `purpose` as the salt. Only the holders of the two private keys can derive
    /// keys from the result. `None` if `other` is one of the weak points for which anyone could.
    pub fn agree(&self, other: &PublicKey, purpose: &str) -> Option<hkdf::Prk> {
        let shared = self.secret.diffie_hellman(&other.0.into());
        let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, purpose.as_bytes());
        shared.was_contributory().then(|| salt.extract(shared.as_bytes()))
    }
}

impl From<[u8; 32]> for PrivateKey {
    fn from(bytes: [u8; 32]) -> Self {
        let secret = x25519::StaticSecret::from(bytes);
        Self { public: PublicKey(x25519::PublicKey::from(&secret).to_bytes()), secret }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";

    #[test]
    fn version_1_is_read_and_written() {
        let text = format!(
            r#"{{"PublicKey":"{KEY}","Port":51820,"Version":1,"Addresses":["10.0.0.5"],"ExternalAddresses":["192.0.2.5"],"Reachable":true}}"#
        );
        let data = BackendData::parse(&text).unwrap();
        assert_eq!(serde_json::to_string(&data).unwrap(), text);
        assert_eq!(data.public_key.id().0[..4], [0x72, 0xcd, 0x6e, 0x84]);
    }

    #[test]
    fn flannels_data_is_read_with_or_without_a_port() {
        for (port, expected) in [(r#","Port":7"#, 7), ("", 0)] {
            let data = BackendData::parse(&format!(r#"{{"PublicKey":"{KEY}"{port}}}"#)).unwrap();
            assert_eq!((data.public_key, data.port, data.version), (PublicKey([1; 32]), expected, 0));
        }
    }

    #[test]
    fn data_without_a_usable_key_is_refused() {
        for key in ["", "AQE=", "not base64", &BASE64_STANDARD.encode([0; 32])] {
            assert_eq!(BackendData::parse(&format!(r#"{{"PublicKey":"{key}"}}"#)), None, "{key}");
        }
    }

    #[test]
    fn a_weak_key_agrees_on_nothing() {
        let mut one = [0; 32];
        one[0] = 1;
        assert!(PrivateKey::from([7; 32]).agree(&PublicKey(one), "test").is_none());
    }
}
