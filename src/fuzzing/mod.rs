//! The bodies of the fuzz targets in `.fuzz/`. Each passes arbitrary bytes to a parser, and asserts a property of the
//! result.
#![allow(clippy::unwrap_used, reason = "a panic is how a target fails")]

mod annotations;
mod dns;
mod edge;
mod sites;
mod wireguard;

use std::sync::Arc;

pub use annotations::annotations;
pub use dns::{dns_packets, markers, names};
pub use edge::{bodies, frames, selectors};
use serde_json::Value;
pub use sites::{log_lines, site_messages, tunnel_requests};
pub use wireguard::{probes, relay_frames};

/// The input's first lines, and empty ones if it has too few.
fn lines<const N: usize>(input: &[u8]) -> [String; N] {
    let mut lines = input.splitn(N, |byte| *byte == b'\n');
    [(); N].map(|()| String::from_utf8_lossy(lines.next().unwrap_or_default()).into())
}

fn decoded<T: serde::de::DeserializeOwned>(object: &Value) -> Option<Arc<T>> {
    serde_json::from_str(&object.to_string()).ok()
}
