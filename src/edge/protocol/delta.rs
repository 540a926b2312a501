//! One version of an object, compressed against the previous version.

use std::io::Read;

use prost::Message;

use super::frame::{MAX_BYTES, ZSTD_LEVEL};
use crate::edge::object::Object;

#[derive(Clone, PartialEq, Message)]
pub struct Delta {
    /// The hash of the version that it applies to.
    #[prost(fixed64, tag = "1")]
    pub base: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub zstd: Vec<u8>,
}

impl Delta {
    pub fn between(old: &Object, new: &Object) -> Option<Self> {
        let mut zstd =
            zstd::bulk::Compressor::new(ZSTD_LEVEL).ok()?.compress_with_prefix(new.json(), old.json()).ok()?;
        zstd.shrink_to_fit();
        Some(Self { base: old.hash, zstd })
    }

    /// `None` if `old` is not the base, or if the delta is corrupt or too large.
    pub fn apply(&self, old: &Object) -> Option<Object> {
        if old.hash != self.base {
            return None;
        }
        let mut json = Vec::new();
        let decoder = zstd::stream::read::Decoder::with_ref_prefix(&*self.zstd, old.json()).ok()?;
        decoder.take(MAX_BYTES as u64).read_to_end(&mut json).ok().filter(|length| *length < MAX_BYTES)?;
        Object::from_json(json)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::kind::ENDPOINT_SLICE;

    #[test]
    fn a_small_change_gives_a_small_delta() {
        let slice = |unready: u64| {
            let endpoint = |n| json!({"uid": fastrand::Rng::with_seed(n).u128(..).to_string(), "ready": n != unready});
            let endpoints: Vec<_> = (0..100).map(endpoint).collect();
            Object::new(&ENDPOINT_SLICE, json!({"metadata": {"name": "a"}, "endpoints": endpoints})).unwrap()
        };
        let delta = Delta::between(&slice(1), &slice(50)).unwrap();
        assert!(delta.zstd.len() < 100, "{}", delta.zstd.len());
        assert_eq!((delta.apply(&slice(1)), delta.apply(&slice(2))), (Some(slice(50)), None));
    }
}
