//! The probe packet. A probe is an ICMP echo request, so it needs no port, and every kernel answers it. A running
//! agent sends a second, marked reply. One probe therefore tells a broken path from a dead agent.

use crate::agent::family::Family;

/// The last character is the format's version.
const MAGIC: &[u8; 7] = b"moorln1";
const HEADER_BYTES: usize = 8;
const LENGTH: usize = HEADER_BYTES + MAGIC.len() + 1 + 8;
const FROM_PROBER: u8 = 0;
const FROM_AGENT: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Request,
    KernelReply,
    AgentReply,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packet {
    pub kind: Kind,
    /// The echo's identifier and sequence number, by which a stateful firewall recognises a reply.
    pub echo: [u8; 4],
    /// Chosen by the prober for one peer, and copied into the replies.
    pub token: u64,
}

impl Kind {
    fn type_and_mark(self, family: Family) -> (u8, u8) {
        match self {
            Self::Request => (family.pick(8, 128), FROM_PROBER),
            Self::KernelReply => (family.pick(0, 129), FROM_PROBER),
            Self::AgentReply => (family.pick(0, 129), FROM_AGENT),
        }
    }
}

impl Packet {
    pub fn encode(self, family: Family) -> Vec<u8> {
        let (type_, mark) = self.kind.type_and_mark(family);
        let mut bytes = [&[type_, 0, 0, 0][..], &self.echo, MAGIC, &[mark], &self.token.to_be_bytes()].concat();
        // The kernel fills in the checksum of ICMPv6.
        if family == Family::V4 {
            let checksum = checksum(&bytes);
            bytes[2..4].copy_from_slice(&checksum.to_be_bytes());
        }
        bytes
    }

    /// `received` comes from a raw socket, which includes the IP header for IPv4 but not for IPv6.
    pub fn decode(family: Family, received: &[u8]) -> Option<Self> {
        let start = family.pick(usize::from(received.first()? & 0x0f) * 4, 0);
        let bytes: &[u8; LENGTH] = received.get(start..)?.try_into().ok()?;
        let (mark, token) = bytes[HEADER_BYTES..].strip_prefix(MAGIC)?.split_first()?;
        let mut kinds = [Kind::Request, Kind::KernelReply, Kind::AgentReply].into_iter();
        Some(Self {
            kind: kinds.find(|kind| kind.type_and_mark(family) == (bytes[0], *mark))?,
            echo: bytes[4..HEADER_BYTES].try_into().ok()?,
            token: u64::from_be_bytes(token.try_into().ok()?),
        })
    }
}

/// The Internet checksum of RFC 1071, for an even number of bytes.
fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks().0.iter().map(|word| u16::from_be_bytes(*word));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_probe_is_read() {
        for (family, ip_header) in [(Family::V4, &[0x45; 20][..]), (Family::V6, &[])] {
            for kind in [Kind::Request, Kind::KernelReply, Kind::AgentReply] {
                let packet = Packet { kind, echo: [1, 2, 3, 4], token: u64::MAX - 7 };
                let bytes = [ip_header, &packet.encode(family)].concat();
                assert_eq!(Packet::decode(family, &bytes), Some(packet));
                assert!((0..bytes.len()).all(|length| Packet::decode(family, &bytes[..length]).is_none()));
            }
        }
        assert_eq!(Packet::decode(Family::V6, &[128; LENGTH]), None);
    }
}
