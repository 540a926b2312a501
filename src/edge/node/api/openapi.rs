//! The schemas of the usual kinds in a copy, for `kubectl explain` while the node is offline.
//!
//! They are those of the oldest Kubernetes that Moorline supports. The cluster's own would cost megabytes of uplink.

use std::collections::BTreeMap;

use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde::Serialize;
use serde_json::{Map, Value};

const GVK: &str = "x-kubernetes-group-version-kind";
const APIS: [&str; 2] = ["api/v1", "apis/discovery.k8s.io/v1"];

#[derive(Serialize)]
pub struct Index {
    paths: BTreeMap<&'static str, Location>,
}

#[derive(Serialize)]
struct Location {
    #[serde(rename = "serverRelativeURL")]
    url: String,
}

#[derive(Serialize)]
pub struct Document {
    openapi: &'static str,
    /// kubectl finds a resource's kind by its path.
    paths: BTreeMap<String, PathItem>,
    components: Components,
}

#[derive(Serialize)]
struct PathItem {
    get: BTreeMap<&'static str, GroupVersionKind>,
}

#[derive(Serialize)]
struct Components {
    schemas: Map<String, Value>,
}

#[derive(Clone, Copy, Serialize)]
struct GroupVersionKind {
    group: &'static str,
    version: &'static str,
    kind: &'static str,
}

struct Described {
    schema_name: String,
    plural: &'static str,
    kind: GroupVersionKind,
}

fn describe<K: k8s_openapi::Resource + JsonSchema>(generator: &mut SchemaGenerator) -> Described {
    generator.subschema_for::<K>();
    let kind = GroupVersionKind { group: K::GROUP, version: K::VERSION, kind: K::KIND };
    Described { schema_name: K::schema_name().into(), plural: K::URL_PATH_SEGMENT, kind }
}

pub fn index() -> Index {
    Index { paths: APIS.map(|api| (api, Location { url: format!("/openapi/v3/{api}") })).into() }
}

/// `api` is a key of the index.
pub fn document(api: &str) -> Option<Document> {
    let kinds: &[fn(&mut SchemaGenerator) -> Described] = match APIS.iter().position(|known| *known == api)? {
        0 => &[
            describe::<core::ConfigMap>,
            describe::<core::Namespace>,
            describe::<core::Node>,
            describe::<core::PersistentVolume>,
            describe::<core::PersistentVolumeClaim>,
            describe::<core::Pod>,
            describe::<core::Secret>,
            describe::<core::Service>,
            describe::<core::ServiceAccount>,
        ],
        _ => &[describe::<EndpointSlice>],
    };
    let mut generator = SchemaSettings::openapi3().into_generator();
    let described: Vec<_> = kinds.iter().map(|describe| describe(&mut generator)).collect();
    let (mut schemas, mut paths) = (generator.take_definitions(true), BTreeMap::new());
    for Described { schema_name, plural, kind } in described {
        schemas.get_mut(&schema_name)?[GVK] = serde_json::to_value([kind]).ok()?;
        paths.insert(format!("/{api}/{plural}"), PathItem { get: [(GVK, kind)].into() });
    }
    Some(Document { openapi: "3.0.0", paths, components: Components { schemas } })
}
