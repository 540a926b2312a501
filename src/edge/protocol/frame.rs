//! Frames: a 32-bit length, one byte that names the compression, and a protobuf message.
//!
//! Each is compressed by itself, so an idle session holds no compressor.

use std::{io, time::Duration};

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// For a message, compressed or not.
pub const MAX_BYTES: usize = 8 << 20;
pub const MAX_HELLO_BYTES: usize = 16 << 10;
/// A link that carries nothing for this long is dead.
pub const SILENCE: Duration = Duration::from_secs(25);
pub const LEVEL: i32 = 3;
const WORTH_COMPRESSING: usize = 256;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the other side sent {what}"))
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let plain = message.encode_to_vec();
    let packed = (plain.len() >= WORTH_COMPRESSING).then(|| zstd::bulk::compress(&plain, LEVEL).ok()).flatten();
    let (compression, body) = packed.as_ref().map_or((PLAIN, &plain), |packed| (ZSTD, packed));
    [&u32::try_from(body.len()).unwrap_or(u32::MAX).to_be_bytes()[..], &[compression], body].concat()
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    stream.write_all(frame).await?;
    stream.flush().await
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    write(stream, &encode(message)).await
}

/// Memory is taken as bytes arrive, not as the length promises them.
pub async fn receive<M: Message + Default>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<M> {
    let mut head = [0; 5];
    patiently(stream.read_exact(&mut head)).await?;
    let [length @ .., compression] = head;
    let length = u32::from_be_bytes(length) as usize;
    if length > limit {
        return Err(malformed("a frame that is too large"));
    }
    let mut body = Vec::new();
    let mut rest = stream.take(length as u64);
    while body.len() < length {
        if patiently(rest.read_buf(&mut body)).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let plain = match compression {
        PLAIN => body,
        ZSTD => unpack(&body, limit).ok_or_else(|| malformed("a frame that does not unpack within the limit"))?,
        _ => return Err(malformed("a frame in an unknown compression")),
    };
    M::decode(&*plain).map_err(|_| malformed("a frame that holds no message"))
}

fn unpack(body: &[u8], limit: usize) -> Option<Vec<u8>> {
    let size = usize::try_from(zstd::zstd_safe::get_frame_content_size(body).ok()??).ok()?;
    (size <= limit).then(|| zstd::bulk::decompress(body, size).ok())?
}

async fn patiently<T>(read: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    match tokio::time::timeout(SILENCE, read).await {
        Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, "the link has gone silent")),
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(io::Error::new(error.kind(), "the connection was closed"))
        }
        Ok(outcome) => outcome,
    }
}
