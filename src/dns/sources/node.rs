//! Nodes as a source. Only kops' annotations apply, and they need nothing but the node's name.

use super::annotations::Side;
use crate::api::DnsSource;

/// A kops alias for the addresses of `nodes`, which is a node's name or `role=<role>`.
pub fn alias(nodes: &str, side: Side) -> DnsSource {
    DnsSource { alias: Some(format!("node/{nodes}/{}", side.as_str())), ..DnsSource::default() }
}
