//! The relay's frames: a 16-bit length, one byte for the kind, and a body. ALPN names the version.
//!
//! The hub sends a `Challenge`, the client answers with a hello, and the hub sends `Welcome` or `Refusal`. After that
//! each side may send at any time.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use ring::hmac;
use rustls::ConnectionCommon;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::wellknown::wireguard::{NodeId, PrivateKey, PublicKey};

/// Room for a jumbo frame.
pub const MAX_PACKET_BYTES: usize = 9216;
const MAX_FRAME_BYTES: usize = 1 + 2 * NodeId::BYTES + MAX_PACKET_BYTES;
/// An idle client pings this often, which keeps NAT and proxies from dropping the connection.
pub const PING_INTERVAL: Duration = Duration::from_secs(25);
/// The hub closes a connection that has been silent for this long.
pub const SILENCE: Duration = Duration::from_secs(60);
const IDLE_READ_BYTES: usize = 512;
const BUSY_READ_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frame<'a> {
    /// A key that the hub has made for this connection.
    Challenge(PublicKey),
    NodeHello {
        key: PublicKey,
        proof: &'a [u8],
    },
    /// Carries the secret that all replicas derive from the hub's CA.
    ReplicaHello(&'a [u8]),
    /// Carries the address from which the hub sees the client connect.
    Welcome(IpAddr),
    Refusal(&'a str),
    Packet {
        from: NodeId,
        to: NodeId,
        packet: &'a [u8],
    },
    Ping,
    Pong,
    /// From a replica: the node has connected to it.
    Arrived(NodeId),
    /// From a replica: the node has disconnected. From the leader: the node has connected elsewhere.
    Left(NodeId),
    /// A later release's frame, which is ignored.
    Unknown,
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other side does not speak the relay's protocol")
}

impl<'a> Frame<'a> {
    pub fn encode(&self, output: &mut Vec<u8>) {
        let mut write = |kind: u8, parts: &[&[u8]]| {
            let length = 1 + parts.iter().map(|part| part.len()).sum::<usize>();
            if length <= MAX_FRAME_BYTES {
                output.extend_from_slice(&(length as u16).to_be_bytes());
                output.push(kind);
                parts.iter().for_each(|part| output.extend_from_slice(part));
            }
        };
        match self {
            Self::Challenge(key) => write(1, &[&key.0]),
            Self::NodeHello { key, proof } => write(2, &[&key.0, proof]),
            Self::ReplicaHello(secret) => write(3, &[secret]),
            Self::Welcome(IpAddr::V4(address)) => write(4, &[&address.to_ipv6_mapped().octets()]),
            Self::Welcome(IpAddr::V6(address)) => write(4, &[&address.octets()]),
            Self::Refusal(message) => write(5, &[message.as_bytes()]),
            Self::Packet { from, to, packet } => write(6, &[&from.0, &to.0, packet]),
            Self::Ping => write(7, &[]),
            Self::Pong => write(8, &[]),
            Self::Arrived(node) => write(9, &[&node.0]),
            Self::Left(node) => write(10, &[&node.0]),
            Self::Unknown => write(0, &[]),
        }
    }

    /// The first frame in `input`, and its size. `None` while the frame is incomplete.
    pub fn parse(input: &'a [u8]) -> io::Result<Option<(Self, usize)>> {
        let Some(length) = Self::complete_length(input)? else { return Ok(None) };
        Ok(Some((Self::parse_body(&input[2..length]).ok_or_else(malformed)?, length)))
    }

    fn complete_length(input: &[u8]) -> io::Result<Option<usize>> {
        let Some((length, rest)) = input.split_first_chunk() else { return Ok(None) };
        match usize::from(u16::from_be_bytes(*length)) {
            length if length > MAX_FRAME_BYTES => Err(malformed()),
            length => Ok((rest.len() >= length).then_some(2 + length)),
        }
    }

    fn parse_body(frame: &'a [u8]) -> Option<Self> {
        let (kind, body) = frame.split_first()?;
        Some(match kind {
            1 => Self::Challenge(PublicKey(*body.first_chunk()?)),
            2 => body.split_first_chunk().map(|(key, proof)| Self::NodeHello { key: PublicKey(*key), proof })?,
            3 => Self::ReplicaHello(body),
            4 => Self::Welcome(Ipv6Addr::from(*body.first_chunk::<16>()?).to_canonical()),
            5 => Self::Refusal(str::from_utf8(body).ok()?),
            6 => {
                let (from, rest) = NodeId::split_from(body)?;
                let (to, packet) = NodeId::split_from(rest)?;
                Self::Packet { from, to, packet }
            }
            7 => Self::Ping,
            8 => Self::Pong,
            9 => Self::Arrived(NodeId::split_from(body)?.0),
            10 => Self::Left(NodeId::split_from(body)?.0),
            _ => Self::Unknown,
        })
    }

    pub async fn send(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        stream.write_all(&bytes).await?;
        stream.flush().await
    }
}

/// Cuts a stream into frames. Its buffer is large only while the stream is busy, since a hub has thousands of them.
#[derive(Default)]
pub struct Reader {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Reader {
    /// Waits until [`Self::next`] has a frame. Cancelling it loses nothing.
    pub async fn fill(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        while Frame::complete_length(&self.buffer[self.consumed..])?.is_none() {
            let was_busy = self.buffer.len() >= IDLE_READ_BYTES;
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            if was_busy {
                self.buffer.reserve_exact(BUSY_READ_BYTES.saturating_sub(self.buffer.len()));
            } else {
                self.buffer.shrink_to(IDLE_READ_BYTES);
                self.buffer.reserve_exact(IDLE_READ_BYTES - self.buffer.len());
            }
            if stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side closed the connection"));
            }
        }
        Ok(())
    }

    /// `None` when no whole frame is left in the buffer.
    pub fn next(&mut self) -> io::Result<Option<Frame<'_>>> {
        let Some((frame, length)) = Frame::parse(&self.buffer[self.consumed..])? else { return Ok(None) };
        self.consumed += length;
        Ok(Some(frame))
    }

    pub async fn receive(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame<'_>> {
        self.fill(stream).await?;
        self.next()?.ok_or_else(malformed)
    }
}

/// The key and the message of the HMAC by which a client proves that it holds its private key. The message is unique to
/// the TLS session, so a proof is of no use on another connection.
pub fn proof_inputs<Side>(
    own: &PrivateKey,
    other: &PublicKey,
    session: &ConnectionCommon<Side>,
) -> Option<(hmac::Key, [u8; 32])> {
    let key = own.agree(other, "moorline relay 1")?.expand(&[], hmac::HMAC_SHA256).ok()?.into();
    Some((key, session.export_keying_material([0; 32], b"EXPORTER-moorline-relay", None).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_frames_keep_their_bytes() {
        let (from, to) = (NodeId([1; 12]), NodeId([2; 12]));
        let mapped = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, 1];
        for (frame, expected) in [
            (Frame::Challenge(PublicKey([3; 32])), [&[0, 33, 1][..], &[3; 32]].concat()),
            (Frame::NodeHello { key: PublicKey([3; 32]), proof: b"p" }, [&[0, 34, 2][..], &[3; 32], b"p"].concat()),
            (Frame::ReplicaHello(b"s"), b"\0\x02\x03s".into()),
            (Frame::Welcome([192, 0, 2, 1].into()), [&[0, 17, 4][..], &mapped].concat()),
            (Frame::Refusal("no"), b"\0\x03\x05no".into()),
            (Frame::Packet { from, to, packet: b"x" }, [&[0, 26, 6][..], &from.0, &to.0, b"x"].concat()),
            (Frame::Ping, vec![0, 1, 7]),
            (Frame::Pong, vec![0, 1, 8]),
            (Frame::Arrived(from), [&[0, 13, 9][..], &from.0].concat()),
            (Frame::Left(to), [&[0, 13, 10][..], &to.0].concat()),
        ] {
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            assert_eq!(bytes, expected);
            assert_eq!(Frame::parse(&bytes).unwrap(), Some((frame, bytes.len())));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_length_alone() {
        assert!(Frame::parse(&[0xff, 0xff]).is_err());
    }

    #[tokio::test]
    async fn frames_of_any_size_survive_any_chunking() {
        let mut random = fastrand::Rng::with_seed(1);
        for chunk in [1, 700, 1 << 16] {
            let packets: Vec<_> =
                (0..40).map(|number| vec![number; random.usize(..=MAX_PACKET_BYTES) >> (number % 8)]).collect();
            let frame = |packet| Frame::Packet { from: NodeId([1; 12]), to: NodeId([2; 12]), packet };
            let (mut near, mut far) = tokio::io::duplex(chunk);
            let send = async {
                for packet in &packets {
                    frame(packet).send(&mut near).await.unwrap();
                }
            };
            let receive = async {
                let mut reader = Reader::default();
                for packet in &packets {
                    assert_eq!(reader.receive(&mut far).await.unwrap(), frame(packet));
                }
            };
            tokio::join!(send, receive);
        }
    }
}
