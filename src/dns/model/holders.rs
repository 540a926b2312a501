//! The annotation that says who holds the names that several bindings want. A backup loses every status but keeps
//! annotations, so after a restore this stops the loser of a conflict from taking the name before the holder is back.
//!
//! The annotation is written on the binding that lost a name, and on the name's DnsProvider. It only ever makes a
//! binding wait, so a tenant who forges it gains nothing.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::k8s::{cache::end_of_restore_grace, key::ObjectKey, view::Meta};

pub const HELD_BY: &str = "moorline.dev/held-by";
const VERSION: u32 = 1;
// The largest annotation on a binding, and on a provider.
pub const BINDING_BYTES: usize = 4096;
pub const PROVIDER_BYTES: usize = 128 << 10;

/// Maps a name or template of a loser's spec to the holding binding, as `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holders(BTreeMap<String, String>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The UID of the object that the annotation was written on. An object with another UID has been restored.
    uid: String,
    names: Holders,
}

impl Holders {
    /// The holders in an object's annotation, if the object was restored and is in its grace period.
    pub fn restored(meta: &Meta, now: Timestamp) -> Option<Self> {
        let stored: Stored = serde_json::from_str(meta.annotations.get(HELD_BY)?).ok()?;
        let is_restored = stored.version == VERSION && stored.uid != meta.uid;
        (is_restored && now < end_of_restore_grace(meta.created)).then_some(stored.names)
    }

    pub fn get(&self, spec_name: &str) -> Option<&str> {
        self.0.get(spec_name).map(String::as_str)
    }

    pub fn insert(&mut self, spec_name: &str, holder: &ObjectKey) {
        self.0.insert(spec_name.into(), holder.to_string());
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether each name of `earlier` has a holder again.
    pub fn covers(&self, earlier: &Self) -> bool {
        earlier.0.keys().all(|spec_name| self.0.contains_key(spec_name))
    }

    /// The annotation's value, with as many names as fit. `None` if there are no holders.
    pub fn annotation(mut self, uid: &str, max_bytes: usize) -> Option<String> {
        // 64 bytes cover the JSON around the names.
        let mut bytes = 64 + uid.len();
        self.0.retain(|spec_name, holder| {
            bytes += spec_name.len() + holder.len() + r#""":"","#.len();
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
    fn version_1_applies_for_ten_minutes_after_a_restore() {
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
