//! The UDP datagrams on the WireGuard port.
//!
//! WireGuard's own messages start with a byte from 1 to 4. Moorline's start with `M`, a version and a kind, and go only
//! to nodes that announce that version.

use crate::wellknown::wireguard::NodeId;

pub const VERSION: u8 = 1;
const MARK: u8 = b'M';
const PROBE: u8 = 1;
const FORWARD: u8 = 2;
const FORWARDED: u8 = 3;
const PART: u8 = 4;
const SESSION_LOST: u8 = 5;

/// WireGuard's header and authentication tag.
pub const WIREGUARD_OVERHEAD: usize = 32;
pub const RELAY_HEADER_BYTES: usize = 4 + NodeId::BYTES;
pub const PROBE_HEADER: [u8; 4] = [MARK, VERSION, PROBE, 0];
pub const SESSION_LOST_DATAGRAM: [u8; 4] = [MARK, VERSION, SESSION_LOST, 0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Datagram<'a> {
    Wireguard(&'a [u8]),
    /// A ping or a pong, still encrypted.
    Probe {
        from: NodeId,
        sealed: &'a [u8],
    },
    /// Asks a relay to pass `inner` on.
    Forward {
        to: NodeId,
        inner: &'a [u8],
    },
    /// What a relay passes on.
    Forwarded {
        from: NodeId,
        inner: &'a [u8],
    },
    Part(Part<'a>),
    /// The sender has just started, and knows nothing of the receiver's session or path. It is not authenticated.
    SessionLost,
}

/// A piece of a WireGuard message that is too large for its path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part<'a> {
    /// The same for all pieces of one message.
    pub serial: u32,
    pub index: u8,
    pub count: u8,
    pub bytes: &'a [u8],
}

impl<'a> Datagram<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk()?;
        Some(match *header {
            [1..=4, 0, 0, 0] if bytes.len() >= WIREGUARD_OVERHEAD => Self::Wireguard(bytes),
            [MARK, VERSION, PROBE, _] => NodeId::split_from(body).map(|(from, sealed)| Self::Probe { from, sealed })?,
            [MARK, VERSION, FORWARD, _] => NodeId::split_from(body).map(|(to, inner)| Self::Forward { to, inner })?,
            [MARK, VERSION, FORWARDED, _] => {
                NodeId::split_from(body).map(|(from, inner)| Self::Forwarded { from, inner })?
            }
            [MARK, VERSION, PART, position] if position >> 4 < position & 0xf => {
                let (serial, bytes) = body.split_first_chunk()?;
                Self::Part(Part {
                    serial: u32::from_be_bytes(*serial),
                    index: position >> 4,
                    count: position & 0xf,
                    bytes,
                })
            }
            [MARK, VERSION, SESSION_LOST, _] => Self::SessionLost,
            _ => return None,
        })
    }
}

impl Part<'_> {
    pub fn header(&self) -> [u8; 8] {
        let [a, b, c, d] = self.serial.to_be_bytes();
        [MARK, VERSION, PART, self.index << 4 | self.count, a, b, c, d]
    }
}

pub fn forward_header(to: NodeId) -> [u8; RELAY_HEADER_BYTES] {
    relay_header(FORWARD, to)
}

pub fn forwarded_header(from: NodeId) -> [u8; RELAY_HEADER_BYTES] {
    relay_header(FORWARDED, from)
}

fn relay_header(kind: u8, node: NodeId) -> [u8; RELAY_HEADER_BYTES] {
    let mut header = [0; RELAY_HEADER_BYTES];
    header[..3].copy_from_slice(&[MARK, VERSION, kind]);
    header[4..].copy_from_slice(&node.0);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let (node, part) = (NodeId(*b"twelve bytes"), Part { serial: 7, index: 1, count: 2, bytes: b"x" });
        for (header, bytes, parsed) in [
            (&PROBE_HEADER[..], &b"M\x01\x01\0twelve bytesx"[..], Datagram::Probe { from: node, sealed: b"x" }),
            (&forward_header(node), b"M\x01\x02\0twelve bytesx", Datagram::Forward { to: node, inner: b"x" }),
            (&forwarded_header(node), b"M\x01\x03\0twelve bytesx", Datagram::Forwarded { from: node, inner: b"x" }),
            (&part.header(), b"M\x01\x04\x12\0\0\0\x07x", Datagram::Part(part)),
            (&SESSION_LOST_DATAGRAM, b"M\x01\x05\0", Datagram::SessionLost),
        ] {
            assert!(bytes.starts_with(header), "{parsed:?}");
            assert_eq!(Datagram::parse(bytes), Some(parsed));
        }
    }

    #[test]
    fn what_is_cut_short_or_of_another_version_is_ignored() {
        for bytes in [&b""[..], b"\x04\0\0\0", b"M\x02\x05\0", b"M\x01\x02\0short", b"M\x01\x04\x22\0\0\0\0x"] {
            assert_eq!(Datagram::parse(bytes), None, "{bytes:?}");
        }
    }
}
