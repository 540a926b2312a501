//! The JSON of Consul's catalog and transaction APIs. The meta keys and the instance IDs are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    dns::{endpoint::or_empty, hash::stable_hash, records::Records},
    util::text::clipped,
};

pub const VERSION: (&str, &str) = ("moorline-version", "1");
pub const OWNER: &str = "moorline-owner";
pub const PROVIDER: &str = "moorline-provider";
/// The full DNS name that an instance was registered for.
pub const NAME: &str = "moorline-name";

pub type Meta = BTreeMap<String, String>;

/// The metadata that marks a node or an instance as Moorline's, with `pairs` added.
pub fn marked<const N: usize>(pairs: [(&str, &str); N]) -> Meta {
    let all = [VERSION, ("external-source", "moorline")].into_iter().chain(pairs);
    all.map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn is_marked(meta: &Meta) -> bool {
    meta.get(VERSION.0).is_some_and(|version| version == VERSION.1)
}

/// Checks one pair of a binding's own metadata. The error is a message for the user.
pub fn check_meta(key: &str, value: &str) -> Result<(), String> {
    let is_word = matches!(key.len(), 1..=128) && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    let cause = if !is_word {
        "is not a word of up to 128 letters, digits, dashes and underscores"
    } else if key.starts_with("consul-") || key.starts_with("moorline-") || key == "external-source" {
        "is reserved"
    } else if value.len() > 512 {
        "has a value of over 512 bytes"
    } else {
        return Ok(());
    };
    Err(format!("The Consul metadata key {:?} {cause}. Change it.", clipped(key, 130)))
}

/// Where an object is in Consul Enterprise. Other editions refuse these fields, so empty ones are left out.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Tenancy {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub partition: String,
}

#[derive(Serialize)]
pub struct WithTenancy<'a, T> {
    #[serde(flatten)]
    pub object: &'a T,
    #[serde(flatten)]
    pub tenancy: Tenancy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Instance {
    #[serde(rename = "ID")]
    pub id: String,
    pub service: String,
    pub address: String,
    pub port: u16,
    #[serde(deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Meta,
}

/// The desired instances of a name, one for each value, by ID.
pub fn instances(owner: &str, provider: &str, name: &str, records: &Records) -> BTreeMap<String, Instance> {
    let (service, port) = (name.split('.').next().unwrap_or(name), records.port.unwrap_or(0));
    let instance = |address: String| {
        let id = format!("{service}-{:016x}", stable_hash(format!("{owner}/{provider}/{name}/{address}/{port}")));
        let mut meta = records.options.consul_meta.clone();
        meta.extend(marked([(OWNER, owner), (PROVIDER, provider), (NAME, name)]));
        let tags = records.options.consul_tags.clone();
        (id.clone(), Instance { id, service: service.into(), address, port, tags, meta })
    };
    records.values.iter().map(ToString::to_string).map(instance).collect()
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    pub node: String,
    pub address: String,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Meta,
    /// In a check-and-set (`cas`) operation, 0 means that the node must not exist.
    pub modify_index: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeServices {
    pub node: Node,
    #[serde(deserialize_with = "or_empty")]
    pub services: BTreeMap<String, Instance>,
    /// Consul says that it has left out instances.
    #[serde(skip)]
    pub is_filtered: bool,
}

/// One operation of a transaction.
#[derive(Serialize)]
#[serde(rename_all_fields = "PascalCase")]
pub enum Operation<'a> {
    Node { verb: &'static str, node: WithTenancy<'a, Node> },
    Service { verb: &'static str, node: &'a str, service: WithTenancy<'a, Instance> },
}

/// The response to a transaction that Consul rolled back.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Rollback {
    pub errors: Vec<OperationError>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct OperationError {
    pub what: String,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dns::records::Value;

    #[test]
    fn version_1_of_an_instance_never_changes() {
        let records = Records { port: Some(30080), ..Records::new(30, vec![Value::Address([192, 0, 2, 1].into())]) };
        let instances = instances("east", "consul", "web.service.consul", &records);
        let stored = r#"{"ID":"web-df1190005e01958d","Service":"web","Address":"192.0.2.1","Port":30080,"Tags":null,
            "Meta":{"external-source":"moorline","moorline-name":"web.service.consul","moorline-owner":"east",
            "moorline-provider":"consul","moorline-version":"1"}}"#;
        assert_eq!(instances.into_values().collect::<Vec<_>>(), [serde_json::from_str(stored).unwrap()]);
    }
}
