//! Objects as they are sent and stored: canonical JSON, so that equal objects have equal hashes.

use std::{borrow::Borrow, collections::BTreeMap, fmt, ops::Bound, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::k8s::{
    key::ObjectKey,
    kind::{self, Kind},
    selector::Labels,
};

const JSON_PREFIX: &str = r#"{"metadata":{"#;

#[cfg(test)]
thread_local! {
    /// Counts how often an object is decoded, for the tests that bound the cost of a change.
    pub static READS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Names an object of any kind: `<apiVersion>/<plural>/<namespace>/<name>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(Arc<str>);

impl Id {
    pub fn new(kind: &Kind, namespace: &str, name: &str) -> Self {
        Self(format!("{}/{}/{namespace}/{name}", kind.api_version, kind.plural).into())
    }

    pub fn of(kind: &Kind, key: &ObjectKey) -> Self {
        Self::new(kind, &key.namespace, &key.name)
    }

    fn part(&self, from_the_end: usize) -> &str {
        self.0.rsplitn(3, '/').nth(from_the_end).unwrap_or_default()
    }

    /// `<apiVersion>/<plural>`.
    pub fn resource(&self) -> &str {
        self.part(2)
    }

    pub fn namespace(&self) -> &str {
        self.part(1)
    }

    pub fn name(&self) -> &str {
        self.part(0)
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(self.namespace(), self.name())
    }

    pub fn is(&self, kind: &Kind) -> bool {
        self.resource().rsplit_once('/') == Some((&kind.api_version, &kind.plural))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Id {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Borrow<str> for Id {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The entries of one kind, in one namespace or in all.
pub fn within<'a, T>(
    map: &'a BTreeMap<Id, T>,
    kind: &Kind,
    namespace: Option<&str>,
) -> impl Iterator<Item = (&'a Id, &'a T)> + use<'a, T> {
    let namespace = namespace.map(|namespace| format!("{namespace}/")).unwrap_or_default();
    let prefix = format!("{}/{}/{namespace}", kind.api_version, kind.plural);
    map.range::<str, _>((Bound::Included(&*prefix), Bound::Unbounded))
        .take_while(move |(id, _)| id.0.starts_with(&prefix))
}

/// Canonical JSON, with `metadata` first and all other keys sorted. It omits the fields that change although the
/// object has not: the resource version, the managed fields and a Node's heartbeat times.
#[derive(Clone, PartialEq, Eq)]
pub struct Object {
    pub hash: u64,
    json: Bytes,
}

impl fmt::Debug for Object {
    /// Shows only the hash, since the object may be a Secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.hash)
    }
}

impl Object {
    /// `None` if the value has no name.
    pub fn new(kind: &Kind, mut value: Value) -> Option<Self> {
        if *kind == *kind::NODE {
            let conditions = value.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
            for condition in conditions.into_iter().flatten().filter_map(Value::as_object_mut) {
                condition.remove("lastHeartbeatTime");
            }
        }
        let fields = value.as_object_mut()?;
        fields.insert("apiVersion".into(), (*kind.api_version).into());
        fields.insert("kind".into(), (*kind.name).into());
        let mut metadata = fields.remove("metadata").filter(|metadata| metadata["name"].is_string())?;
        metadata.as_object_mut()?.retain(|key, _| key != "resourceVersion" && key != "managedFields");
        metadata.sort_all_objects();
        value.sort_all_objects();
        let rest = value.to_string();
        Self::from_json(format!(r#"{{"metadata":{metadata},{}"#, rest.strip_prefix('{')?).into())
    }

    /// An object of one of the kinds that exist only in copies. `fields` are all of its fields but `metadata`.
    pub fn internal(kind: &Kind, key: &ObjectKey, fields: &impl Serialize) -> Option<(Id, Self)> {
        let mut value = serde_json::to_value(fields).ok()?;
        value["metadata"] = serde_json::to_value(key).ok()?;
        Some((Id::of(kind, key), Self::new(kind, value)?))
    }

    pub fn empty() -> Self {
        Self { hash: 0, json: Bytes::from_static(br#"{"metadata":{}}"#) }
    }

    /// Takes JSON that is already canonical.
    pub fn from_json(json: Vec<u8>) -> Option<Self> {
        let digest = ring::digest::digest(&ring::digest::SHA256, &json);
        let hash = u64::from_be_bytes(*digest.as_ref().first_chunk()?);
        json.starts_with(JSON_PREFIX.as_bytes()).then(|| Self { hash, json: json.into_boxed_slice().into() })
    }

    /// Keeps only the hash, the names and the first few labels.
    pub fn stub(&self, kind: &Kind, key: &ObjectKey, max_labels: usize) -> Self {
        let labels: Labels = self.labels().into_iter().take(max_labels).collect();
        let mut value = Value::Null;
        value["metadata"] = serde_json::to_value(key).unwrap_or_default();
        value["metadata"]["labels"] = serde_json::to_value(labels).unwrap_or_default();
        Self { hash: self.hash, ..Self::new(kind, value).unwrap_or_else(Self::empty) }
    }

    pub fn json(&self) -> &[u8] {
        &self.json
    }

    /// Appends the JSON to `out`, with `version` as its resource version.
    pub fn write(&self, version: u64, out: &mut Vec<u8>) {
        out.extend_from_slice(format!(r#"{JSON_PREFIX}"resourceVersion":"{version}","#).as_bytes());
        out.extend_from_slice(&self.json[JSON_PREFIX.len()..]);
    }

    /// Decodes the fields that `T` has. Returns the default if they cannot be decoded.
    pub fn read<T: DeserializeOwned + Default>(&self) -> T {
        #[cfg(test)]
        READS.set(READS.get() + 1);
        serde_json::from_slice(&self.json).unwrap_or_default()
    }

    pub fn key(&self) -> ObjectKey {
        #[derive(Default, Deserialize)]
        struct Named {
            metadata: ObjectKey,
        }
        self.read::<Named>().metadata
    }

    /// The nodes that a pod or the endpoints of a slice are on. A text search avoids decoding those of other nodes.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        let after_key = str::from_utf8(&self.json).unwrap_or_default().split(r#""nodeName":""#).skip(1);
        after_key.filter_map(|rest| Some(rest.split_once('"')?.0))
    }

    pub fn mentions_node(&self, node: &str) -> bool {
        self.node_names().any(|name| name == node)
    }

    pub fn labels(&self) -> Labels {
        #[derive(Default, Deserialize)]
        struct Labelled {
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        struct Metadata {
            labels: Option<Labels>,
        }
        self.read::<Labelled>().metadata.labels.unwrap_or_default()
    }
}

/// Empty if the value is not a string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Empty if the value is not a list.
pub fn elements(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map(|list| list.iter()).unwrap_or_default()
}

/// Removes every other field of an object.
pub fn keep_fields(value: &mut Value, fields: &[&str]) {
    if let Some(map) = value.as_object_mut() {
        map.retain(|field, _| fields.contains(&field.as_str()));
    }
}

/// The `Ready` condition in a Pod's or a Node's status, or in a patch of that status.
pub fn ready_condition(status: &Value) -> Option<&Value> {
    elements(&status["conditions"]).find(|condition| condition["type"] == "Ready")
}

/// Whether a Pod's or a Node's status has the condition Ready=True.
pub fn is_ready(status: &Value) -> bool {
    ready_condition(status).is_some_and(|ready| ready["status"] == "True")
}

/// Whether a Pod with this status will never run again.
pub fn is_finished(status: &Value) -> bool {
    matches!(text(&status["phase"]), "Succeeded" | "Failed")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn canonical_json_drops_only_volatile_fields() {
        let node = json!({
            "status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": "now"}]},
            "future": 1,
            "metadata": {"uid": "u", "name": "a", "resourceVersion": "7", "managedFields": []},
        });
        let mut served = Vec::new();
        Object::new(&kind::NODE, node).unwrap().write(9, &mut served);
        assert_eq!(
            String::from_utf8(served).unwrap(),
            r#"{"metadata":{"resourceVersion":"9","name":"a","uid":"u"},"apiVersion":"v1","future":1,"kind":"Node","status":{"conditions":[{"type":"Ready"}]}}"#
        );
    }

    #[test]
    fn an_id_splits_into_its_parts() {
        let id = Id::new(&kind::ENDPOINT_SLICE, "shop", "web");
        assert_eq!((id.resource(), id.namespace(), id.name()), ("discovery.k8s.io/v1/endpointslices", "shop", "web"));
        assert!(id.is(&kind::ENDPOINT_SLICE) && !id.is(&kind::SERVICE));
    }
}
