//! The HTTP CONNECT exchange with which the API server opens each connection.

use http::uri::Authority;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::util::{error::Error, text::clipped};

/// The API server fails the dial if anything follows this.
pub const ESTABLISHED: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_REASON_BYTES: usize = 512;

#[derive(Debug, PartialEq)]
pub struct Target {
    /// In lower case, and without brackets.
    pub host: String,
    pub port: u16,
}

/// The client sends nothing more until it has the answer, so this cannot read past the request.
pub async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> Result<Target, Error> {
    let mut head = Vec::with_capacity(256);
    while !head.ends_with(b"\r\n\r\n") {
        if head.len() > MAX_HEAD_BYTES || stream.read_buf(&mut head).await? == 0 {
            return Err("the request is incomplete or too long".into());
        }
        // gRPC starts with HTTP/2's preface and goes on without a pause.
        if head.starts_with(b"PRI ") {
            break;
        }
    }
    Ok(parse(&head).ok_or("this is no CONNECT request; set proxyProtocol to HTTPConnect in the egress selector")?)
}

/// Reads the request line. The API server's Host header is always 127.0.0.1.
pub fn parse(head: &[u8]) -> Option<Target> {
    let line = str::from_utf8(head).ok()?.lines().next()?;
    let authority: Authority = line.strip_prefix("CONNECT ")?.strip_suffix(" HTTP/1.1")?.parse().ok()?;
    let host = authority.host().trim_start_matches('[').trim_end_matches(']').to_lowercase();
    (!host.is_empty() && !authority.as_str().contains('@')).then_some(Target { host, port: authority.port_u16()? })
}

/// The API server passes only the status line on to kubectl, so the cause is its reason phrase. A node may have
/// written that text.
pub fn refusal(cause: &str) -> String {
    let printable: String = cause.chars().map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect();
    format!("HTTP/1.1 503 {}\r\nContent-Length: 0\r\n\r\n", clipped(&printable, MAX_REASON_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_comes_from_the_request_line() {
        for (line, expected) in [
            ("CONNECT Shop-1:10250 HTTP/1.1", Some(("shop-1", 10250))),
            ("CONNECT [fd00::1]:443 HTTP/1.1", Some(("fd00::1", 443))),
            ("CONNECT shop-1 HTTP/1.1", None),
            ("CONNECT a@shop-1:1 HTTP/1.1", None),
            ("GET / HTTP/1.1", None),
        ] {
            let target = parse(format!("{line}\r\nHost: 127.0.0.1\r\n\r\n").as_bytes());
            assert_eq!(target, expected.map(|(host, port)| Target { host: host.into(), port }), "{line}");
        }
    }

    #[test]
    fn a_cause_cannot_end_the_status_line() {
        assert_eq!(refusal("a\r\n\u{1b}b"), "HTTP/1.1 503 a   b\r\nContent-Length: 0\r\n\r\n");
    }
}
