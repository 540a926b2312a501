//! The pings and pongs by which two nodes find and test paths.
//!
//! A probe needs no WireGuard session, so a relay can keep thousands of clients cheaply. It is encrypted with
//! XChaCha20-Poly1305, under a key that only the two nodes can derive. A replayed ping proves nothing: a path counts
//! only when a pong brings back the random number of a ping that was sent on it.

use std::net::{IpAddr, SocketAddr};

use chacha20poly1305::{KeyInit, XChaCha20Poly1305, aead::Aead};
use prost::Message;
use ring::{
    hkdf::HKDF_SHA256,
    rand::{SystemRandom, generate},
};

use super::{datagram::PROBE_HEADER, nat::NatKind};
use crate::wellknown::wireguard::{NodeId, PrivateKey, PublicKey};

pub const MAX_CANDIDATES: usize = 8;
const NONCE_BYTES: usize = 24;
const OVERHEAD: usize = PROBE_HEADER.len() + NodeId::BYTES + NONCE_BYTES + 16;
/// The tag and the two-byte length of the field `padding`.
const PADDING_HEADER_BYTES: usize = 3;

#[derive(Clone, PartialEq, Message)]
pub struct Probe {
    #[prost(bool, tag = "1")]
    pub is_pong: bool,
    /// A pong repeats that of its ping.
    #[prost(fixed64, tag = "2")]
    pub token: u64,
    /// In a pong, the address from which the ping came.
    #[prost(bytes = "vec", tag = "3")]
    pub observed: Vec<u8>,
    /// Where the sender may be reached directly. The receiver pings these at once, which opens its NAT for the sender.
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub candidates: Vec<Vec<u8>>,
    /// The receiver's address is on the sender's link.
    #[prost(bool, tag = "5")]
    pub is_on_link: bool,
    /// The ping was sent to an address that the receiver announces.
    #[prost(bool, tag = "6")]
    pub is_to_announced: bool,
    /// The sender's handshakes get no answer, as happens after its clock went back. The receiver should start one.
    #[prost(bool, tag = "7")]
    pub needs_handshake: bool,
    #[prost(enumeration = "NatKind", tag = "8")]
    pub nat: i32,
    #[prost(bytes = "vec", tag = "15")]
    pub padding: Vec<u8>,
}

impl Probe {
    /// Pads the probe so that its datagram has `size` bytes.
    pub fn padded(mut self, size: usize) -> Self {
        self.padding = vec![0; size.saturating_sub(OVERHEAD + self.encoded_len() + PADDING_HEADER_BYTES)];
        self
    }

    pub fn candidate_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.candidates.iter().take(MAX_CANDIDATES).filter_map(|bytes| decode_address(bytes))
    }
}

pub fn encode_address(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &port].concat(),
        IpAddr::V6(ip) => [&ip.octets()[..], &port].concat(),
    }
}

pub fn decode_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (ip, port) = bytes.split_last_chunk()?;
    let ip = <[u8; 4]>::try_from(ip).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

/// Each direction has its own key, so that a probe cannot be reflected to its sender.
pub struct ProbeKeys {
    sending: XChaCha20Poly1305,
    receiving: XChaCha20Poly1305,
}

impl ProbeKeys {
    pub fn new(own: &PrivateKey, peer: &PublicKey) -> Option<Self> {
        let shared = own.agree(peer, "moorline probe 1")?;
        let cipher = |from: &PublicKey, to: &PublicKey| {
            let mut key = [0; 32];
            shared.expand(&[&from.0, &to.0], HKDF_SHA256).ok()?.fill(&mut key).ok()?;
            Some(XChaCha20Poly1305::new(&key.into()))
        };
        Some(Self { sending: cipher(&own.public, peer)?, receiving: cipher(peer, &own.public)? })
    }

    /// The whole datagram.
    pub fn seal(&self, own: NodeId, probe: &Probe) -> Option<Vec<u8>> {
        let nonce: [u8; NONCE_BYTES] = generate(&SystemRandom::new()).ok()?.expose();
        let encrypted = self.sending.encrypt(&nonce.into(), &probe.encode_to_vec()[..]).ok()?;
        Some([&PROBE_HEADER[..], &own.0, &nonce, &encrypted].concat())
    }

    pub fn open(&self, sealed: &[u8]) -> Option<Probe> {
        let (nonce, encrypted) = sealed.split_first_chunk::<NONCE_BYTES>()?;
        Probe::decode(&self.receiving.decrypt(nonce.into(), encrypted).ok()?[..]).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(own: u8, peer: u8) -> ProbeKeys {
        ProbeKeys::new(&[own; 32].into(), &PrivateKey::from([peer; 32]).public).unwrap()
    }

    #[test]
    fn only_the_receiver_opens_a_probe() {
        let probe = Probe { token: 7, ..Probe::default() };
        let datagram = keys(10, 20).seal(NodeId([0; 12]), &probe).unwrap();
        let opened = [(20, 10), (10, 20), (30, 10)].map(|(own, peer)| keys(own, peer).open(&datagram[16..]));
        assert_eq!(opened, [Some(probe), None, None]);
    }

    #[test]
    fn a_padded_probe_has_exactly_the_size() {
        for size in [901, 1436, 9032] {
            let probe = Probe { token: 7, ..Probe::default() }.padded(size);
            assert_eq!(keys(10, 20).seal(NodeId([0; 12]), &probe).unwrap().len(), size);
        }
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let address = encode_address("192.0.2.1:258".parse().unwrap());
        let probe = Probe {
            is_pong: true,
            token: 9,
            observed: address.clone(),
            candidates: vec![address],
            is_on_link: true,
            is_to_announced: true,
            needs_handshake: true,
            nat: NatKind::Symmetric.into(),
            padding: vec![0],
        };
        let expected = b"\x08\x01\x11\x09\0\0\0\0\0\0\0\x1a\x06\xc0\0\x02\x01\x01\x02\x22\x06\xc0\0\x02\x01\x01\x02\
                         \x28\x01\x30\x01\x38\x01\x40\x03\x7a\x01\0";
        assert_eq!(probe.encode_to_vec(), expected);
    }
}
