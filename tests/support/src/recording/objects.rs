//! A cluster's objects, saved and put back with their UIDs, as an upgrade in place finds them.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, NAMESPACE, items, text},
    servers::http,
    wait,
};

pub const FILE: &str = "cluster/objects.jsonl";

/// The API version, the plural, and where the API server keeps the kind in etcd.
const KINDS: [(&str, &str, &str); 20] = [
    ("v1", "namespaces", "namespaces"),
    ("v1", "nodes", "minions"),
    ("v1", "serviceaccounts", "serviceaccounts"),
    ("v1", "secrets", "secrets"),
    ("v1", "configmaps", "configmaps"),
    ("v1", "pods", "pods"),
    ("v1", "services", "services/specs"),
    ("discovery.k8s.io/v1", "endpointslices", "endpointslices"),
    ("networking.k8s.io/v1", "servicecidrs", "servicecidrs"),
    ("coordination.k8s.io/v1", "leases", "leases"),
    ("apps/v1", "daemonsets", "daemonsets"),
    ("admissionregistration.k8s.io/v1", "validatingadmissionpolicies", "validatingadmissionpolicies"),
    ("admissionregistration.k8s.io/v1", "validatingadmissionpolicybindings", "validatingadmissionpolicybindings"),
    ("externaldns.k8s.io/v1alpha1", "dnsendpoints", "externaldns.k8s.io/dnsendpoints"),
    ("moorline.dev/v1alpha1", "moorlineconfigs", "moorline.dev/moorlineconfigs"),
    ("moorline.dev/v1alpha1", "subnetpools", "moorline.dev/subnetpools"),
    ("moorline.dev/v1alpha1", "subnetleases", "moorline.dev/subnetleases"),
    ("moorline.dev/v1alpha1", "dnsproviders", "moorline.dev/dnsproviders"),
    ("moorline.dev/v1alpha1", "dnsbindings", "moorline.dev/dnsbindings"),
    ("moorline.dev/v1alpha1", "edgesyncs", "moorline.dev/edgesyncs"),
];

const DNS_ENDPOINT_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dnsendpoints.externaldns.k8s.io
  annotations: {api-approved.kubernetes.io: 'unapproved, a stand-in for tests'}
spec:
  group: externaldns.k8s.io
  names: {kind: DNSEndpoint, plural: dnsendpoints}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

pub fn install_dns_endpoint_crd(cluster: &Cluster) {
    cluster.apply(DNS_ENDPOINT_CRD);
    wait::until("DNSEndpoints", || !cluster.get("/apis/externaldns.k8s.io/v1alpha1/dnsendpoints").is_null());
}

fn group_path(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version == "v1" { "api" } else { "apis" })
}

/// The plural and the etcd folder of an object's kind.
fn kind_of(object: &Value) -> (&'static str, &'static str) {
    let kind = text(&object["kind"]).to_lowercase();
    let plural = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    KINDS.iter().find(|known| known.1 == plural).map(|known| (known.1, known.2)).unwrap()
}

pub fn collection_path(object: &Value) -> String {
    let namespace = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}"));
    format!("{}{}/{}", group_path(text(&object["apiVersion"])), namespace.unwrap_or_default(), kind_of(object).0)
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection_path(object), text(&object["metadata"]["name"]))
}

pub fn is_moorlines(object: &Value) -> bool {
    text(&object["apiVersion"]).starts_with("moorline.dev/")
}

/// What belongs to one run of the control plane or of the DNS servers is left out.
fn is_recorded(object: &Value) -> bool {
    let metadata = &object["metadata"];
    match (text(&object["kind"]), text(&metadata["namespace"])) {
        (_, "kube-system") => false,
        ("Secret", NAMESPACE) => text(&metadata["name"]).starts_with("moorline-"),
        _ => true,
    }
}

pub fn dump(cluster: &Cluster) -> Vec<Value> {
    let mut objects = Vec::new();
    for (api_version, plural, _) in KINDS {
        let list = cluster.get(&format!("{}/{plural}", group_path(api_version)));
        for mut object in items(&list["items"]).cloned() {
            object["apiVersion"] = api_version.into();
            object["kind"] = text(&list["kind"]).trim_end_matches("List").into();
            object["metadata"].as_object_mut().unwrap().remove("resourceVersion");
            objects.push(object);
        }
    }
    objects.retain(is_recorded);
    objects
}

/// Writes to the test's etcd, because the API server would give each object a new UID, age and generation.
pub fn load(cluster: &Cluster, objects: &[Value]) {
    install_dns_endpoint_crd(cluster);
    for object in objects {
        let metadata = &object["metadata"];
        let namespace = metadata["namespace"].as_str().map(|name| format!("{name}/")).unwrap_or_default();
        let key = format!("/registry/{}/{namespace}{}", kind_of(object).1, text(&metadata["name"]));
        let put = json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string())});
        let etcd = cluster.plane.etcd_address;
        http(etcd, "POST /v3/kv/put", "Content-Type: application/json", &put.to_string()).unwrap();
        assert_eq!(cluster.get(&path(object))["metadata"]["uid"], metadata["uid"], "{}", path(object));
    }
}
