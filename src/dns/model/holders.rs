//! The annotation that says who holds disputed names. A backup keeps it, though it loses every status.
//!
//! It is written on the binding that lost a name, and on the name's DnsProvider. It only ever makes a binding
//! wait, so a tenant who forges it gains nothing.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::k8s::{cache::RESTORE_GRACE, key::ObjectKey, view::Meta};

pub const HELD_BY: &str = "moorline.dev/held-by";
const VERSION: u32 = 1;
/// The most bytes of the annotation on a binding, and on a provider.
pub const BINDING_BYTES: usize = 4096;
pub const PROVIDER_BYTES: usize = 128 << 10;

/// The holding binding as `namespace/name`, by the name or template as the loser's spec has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holders(BTreeMap<String, String>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Of the object that it was written on. An object with another UID has been restored.
    uid: String,
    names: Holders,
}

pub fn end_of_grace(start: Timestamp) -> Timestamp {
    start.checked_add(RESTORE_GRACE).unwrap_or(Timestamp::MAX)
}

impl Holders {
    /// What the backup of an object says, if the object was restored lately.
    pub fn restored(meta: &Meta, now: Timestamp) -> Option<Self> {
        let stored: Stored = serde_json::from_str(meta.annotations.get(HELD_BY)?).ok()?;
        let is_restored = stored.version == VERSION && stored.uid != meta.uid;
        (is_restored && now < end_of_grace(meta.created)).then_some(stored.names)
    }

    pub fn get(&self, written: &str) -> Option<&str> {
        self.0.get(written).map(String::as_str)
    }

    pub fn insert(&mut self, written: &str, holder: &ObjectKey) {
        self.0.insert(written.into(), holder.to_string());
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether each name of `earlier` has a holder again.
    pub fn covers(&self, earlier: &Self) -> bool {
        earlier.0.keys().all(|written| self.0.contains_key(written))
    }

    /// The annotation's value, with as many names as fit. `None` if there is no dispute.
    pub fn annotation(mut self, uid: &str, max_bytes: usize) -> Option<String> {
        let mut bytes = 64 + uid.len();
        self.0.retain(|written, holder| {
            bytes += written.len() + holder.len() + r#""":"","#.len();
            bytes <= max_bytes
        });
        if self.0.is_empty() {
            return None;
        }
        serde_json::to_string(&Stored { version: VERSION, uid: uid.into(), names: self }).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_counts_on_a_restored_object_for_ten_minutes() {
        let text = r#"{"version":1,"uid":"old","names":{"shop.test":"prod/shop"}}"#;
        let mut holders = Holders::default();
        holders.insert("shop.test", &ObjectKey::new("prod", "shop"));
        assert_eq!(holders.clone().annotation("old", BINDING_BYTES).as_deref(), Some(text));
        for (uid, second, counts) in [("new", 599, true), ("new", 600, false), ("old", 0, false)] {
            let annotations = [(HELD_BY.into(), text.into())].into_iter().collect();
            let meta = Meta { uid: uid.into(), annotations, ..Meta::default() };
            let restored = Holders::restored(&meta, Timestamp::from_second(second).unwrap());
            assert_eq!(restored.as_ref(), counts.then_some(&holders), "{uid} {second}");
        }
    }
}
