//! The annotation that says when a DnsProvider was first created.
//!
//! Of two providers with the same zone, the older gets the names of bindings that set no `spec.provider`. A restore
//! recreates both in any order, and without this annotation it could move those names.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::{Deserialize, Serialize};

use crate::k8s::view::Meta;

pub const FIRST_CREATED: &str = "moorline.dev/first-created";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// The provider that the annotation was written on, so that a copy under another name does not count as old.
    name: String,
    time: Time,
}

pub fn first_created(meta: &Meta) -> Timestamp {
    let stored = meta.annotations.get(FIRST_CREATED).and_then(|text| serde_json::from_str::<Stored>(text).ok());
    let own = stored.filter(|stored| stored.version == VERSION && *stored.name == *meta.key.name);
    own.map_or(meta.created, |stored| stored.time.0.min(meta.created))
}

pub fn annotation(meta: &Meta) -> Option<String> {
    let stored = Stored { version: VERSION, name: meta.key.name.to_string(), time: Time(first_created(meta)) };
    serde_json::to_string(&stored).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::key::ObjectKey;

    #[test]
    fn version_1_applies_only_to_the_provider_that_it_names() {
        let text = r#"{"version":1,"name":"public","time":"1970-01-01T00:00:05Z"}"#;
        let restored = |name: &str| Meta {
            key: ObjectKey::global(name),
            created: Timestamp::from_second(100).unwrap(),
            annotations: [(FIRST_CREATED.into(), text.into())].into_iter().collect(),
            ..Meta::default()
        };
        assert_eq!(["public", "copy"].map(|name| first_created(&restored(name)).as_second()), [5, 100]);
        assert_eq!(annotation(&restored("public")).as_deref(), Some(text));
    }
}
