//! Frames: a 32-bit length, one byte that names the compression, and a protobuf message.
//!
//! Each frame is compressed on its own, so an idle session holds no compressor.

use std::{io, time::Duration};

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The limit on a message, both before and after decompression.
pub const MAX_BYTES: usize = 8 << 20;
pub const MAX_HELLO_BYTES: usize = 16 << 10;
/// The read timeout. A link that carries nothing for this long, not even a heartbeat, is dead.
pub const SILENCE: Duration = Duration::from_secs(25);
pub const ZSTD_LEVEL: i32 = 3;
const MIN_COMPRESSED_BYTES: usize = 256;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the other side sent {what}"))
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let plain = message.encode_to_vec();
    let compressed =
        if plain.len() >= MIN_COMPRESSED_BYTES { zstd::bulk::compress(&plain, ZSTD_LEVEL).ok() } else { None };
    let (compression, body) = compressed.as_ref().map_or((PLAIN, &plain), |compressed| (ZSTD, compressed));
    [&u32::try_from(body.len()).unwrap_or(u32::MAX).to_be_bytes()[..], &[compression], body].concat()
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    stream.write_all(frame).await?;
    stream.flush().await
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    write(stream, &encode(message)).await
}

/// The buffer grows as bytes arrive, so a false length cannot make the receiver allocate.
pub async fn receive<M: Message + Default>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<M> {
    let mut header = [0; 5];
    with_read_timeout(stream.read_exact(&mut header)).await?;
    let [length @ .., compression] = header;
    let length = u32::from_be_bytes(length) as usize;
    if length > limit {
        return Err(malformed("a frame that is too large"));
    }
    let mut body = Vec::new();
    let mut rest = stream.take(length as u64);
    while body.len() < length {
        if with_read_timeout(rest.read_buf(&mut body)).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let plain = match compression {
        PLAIN => body,
        ZSTD => {
            decompress(&body, limit).ok_or_else(|| malformed("a frame that does not decompress within the limit"))?
        }
        _ => return Err(malformed("a frame in an unknown compression")),
    };
    M::decode(&*plain).map_err(|_| malformed("a frame that holds no message"))
}

fn decompress(body: &[u8], limit: usize) -> Option<Vec<u8>> {
    let size = usize::try_from(zstd::zstd_safe::get_frame_content_size(body).ok()??).ok()?;
    if size <= limit { zstd::bulk::decompress(body, size).ok() } else { None }
}

async fn with_read_timeout<T>(read: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    match tokio::time::timeout(SILENCE, read).await {
        Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, "the link has gone silent")),
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(io::Error::new(error.kind(), "the connection was closed"))
        }
        Ok(outcome) => outcome,
    }
}
