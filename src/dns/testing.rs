//! What the unit tests of this folder share.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::k8s::{
    key::ObjectKey,
    view::{DnsBinding, DnsProvider, Node},
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..Config::default() }
}

/// Decodes an object as a cache would.
pub fn view<T: DeserializeOwned>(object: &Value) -> Arc<T> {
    serde_json::from_str(&object.to_string()).unwrap()
}

type Entry<T> = (ObjectKey, Option<Arc<T>>);

/// In the namespace `shop`.
pub fn binding(name: &str, spec: Value) -> Entry<DnsBinding> {
    let metadata = json!({"namespace": "shop", "name": name, "uid": name});
    (ObjectKey::new("shop", name), Some(view(&json!({"metadata": metadata, "spec": spec}))))
}

pub fn provider(name: &str, spec: Value) -> Entry<DnsProvider> {
    let mut object = json!({"metadata": {"name": name}, "spec": {"namespaceSelector": {}}});
    json_patch::merge(&mut object["spec"], &spec);
    (ObjectKey::global(name), Some(view(&object)))
}

/// `n<number>`, at `10.0.0.<number>`.
pub fn node(number: u8, ready: bool, site: &str) -> Entry<Node> {
    let name: Arc<str> = format!("n{number}").into();
    let (labels, internal_ips) =
        ([("site".into(), site.into())].into_iter().collect(), vec![[10, 0, 0, number].into()]);
    (ObjectKey::global(name.clone()), Some(Arc::new(Node { name, labels, internal_ips, ready, ..Node::default() })))
}
