//! Makes EndpointSlices true to the addresses and readiness of this node's pods.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::{
        core::v1::{ObjectReference, Service, ServicePort},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde_json::Value;

use super::Pin;
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        node::objects::{Contents, Listing},
        object::{Id, Object, elements, text},
    },
    k8s::kind::{ENDPOINT_SLICE, POD, SERVICE},
};

pub type PinnedPod<'a> = (&'a Id, &'a Pin, &'a Value);

fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn conditions(pin: &Pin, terminating: bool, service: &Service) -> EndpointConditions {
    let always = service.spec.as_ref().is_some_and(|spec| spec.publish_not_ready_addresses == Some(true));
    let ready = !pin.addresses.is_empty() && (always || (pin.ready && !terminating));
    EndpointConditions { ready: Some(ready), serving: Some(pin.ready), terminating: Some(terminating) }
}

/// One of the cluster's slices as the pins have it, and the pods about which it was wrong. `None` if it is right.
pub fn corrected_slice(contents: &Contents, pins: &BTreeMap<Id, Pin>, slice_id: &Id) -> Option<(Object, Vec<Id>)> {
    let (objects, namespace) = (contents.objects(), slice_id.namespace());
    let mut slice: Value = objects.get(slice_id)?.read();
    let service_id = Id::new(&SERVICE, namespace, text(&slice["metadata"]["labels"][SERVICE_NAME_LABEL]));
    let service: Service = objects.get(&service_id).map(Object::read).unwrap_or_default();
    let address_type = text(&slice["addressType"]).to_owned();
    let mut corrected = Vec::new();
    for endpoint in slice.get_mut("endpoints").and_then(Value::as_array_mut).into_iter().flatten() {
        let id = Id::new(&POD, namespace, text(&endpoint["targetRef"]["name"]));
        let Some((pin, pod)) = pins.get(&id).zip(contents.own_pod(&id)) else { continue };
        if pod.uid != pin.uid || endpoint["targetRef"]["uid"].as_str().is_some_and(|uid| uid != pin.uid) {
            continue;
        }
        let address = pin.addresses.iter().find(|address| family(address) == address_type);
        if correct_endpoint(endpoint, address, &conditions(pin, pod.is_terminating, &service)) {
            corrected.push(id);
        }
    }
    if corrected.is_empty() {
        return None;
    }
    Some((Object::new(&ENDPOINT_SLICE, slice)?, corrected))
}

/// A slice for each Service and address of a pod for which the cluster has no endpoint.
pub fn own_slices(contents: &Contents, pinned @ (id, pin, _): &PinnedPod) -> Vec<(Id, Object)> {
    let mut slices = Vec::new();
    let labels = contents.objects().get(*id).filter(|_| pin.reported).map(Object::labels).unwrap_or_default();
    for service_id in contents.services_selecting(id.namespace(), &labels) {
        let service: Service = contents.objects().get(service_id).map(Object::read).unwrap_or_default();
        for address in &pin.addresses {
            let is_for_it = |listing: &Listing| {
                (&*listing.service, &*listing.address_type) == (service_id.name(), family(address))
                    && listing.pod_uid.as_ref().is_none_or(|uid| *uid == pin.uid)
            };
            if !contents.listings(id).any(is_for_it) {
                slices.extend(own_slice(&service, pinned, address, &contents.node));
            }
        }
    }
    slices
}

/// Returns whether that changed anything.
fn correct_endpoint(endpoint: &mut Value, address: Option<&IpAddr>, conditions: &EndpointConditions) -> bool {
    let is_moved = address.is_some_and(|address| text(&endpoint["addresses"][0]).parse() != Ok(*address));
    let was_ready = endpoint["conditions"]["ready"].as_bool().unwrap_or(true);
    let was_serving = endpoint["conditions"]["serving"].as_bool().unwrap_or(was_ready);
    if !is_moved && (Some(was_ready), Some(was_serving)) == (conditions.ready, conditions.serving) {
        return false;
    }
    if let Some(address) = address {
        endpoint["addresses"] = vec![address.to_string()].into();
    }
    endpoint["conditions"] = serde_json::to_value(conditions).unwrap_or_default();
    true
}

/// A slice for a pod that got its address when the cluster could no longer hear of it.
fn own_slice(service: &Service, (id, pin, pod): &PinnedPod, address: &IpAddr, node: &str) -> Option<(Id, Object)> {
    let (service_name, spec) = (service.metadata.name.as_ref()?, service.spec.as_ref()?);
    spec.ip_families.iter().flatten().find(|served| *served == family(address))?;
    let mut labels = service.metadata.labels.clone().unwrap_or_default();
    labels.insert(SERVICE_NAME_LABEL.into(), service_name.clone());
    labels.insert("endpointslice.kubernetes.io/managed-by".into(), "edge.moorline.dev".into());
    if spec.cluster_ip.as_deref() == Some("None") {
        labels.insert("service.kubernetes.io/headless".into(), String::new());
    }
    let name = format!("{service_name}-{}-{}", pin.uid, family(address).to_lowercase());
    let endpoint = Endpoint {
        addresses: vec![address.to_string()],
        conditions: Some(conditions(pin, !pod["metadata"]["deletionTimestamp"].is_null(), service)),
        hostname: pod["spec"]["hostname"]
            .as_str()
            .filter(|_| pod["spec"]["subdomain"] == **service_name)
            .map(Into::into),
        node_name: Some(node.into()),
        target_ref: Some(ObjectReference {
            kind: Some("Pod".into()),
            namespace: Some(id.namespace().into()),
            name: Some(id.name().into()),
            uid: Some(pin.uid.clone()),
            ..ObjectReference::default()
        }),
        ..Endpoint::default()
    };
    let slice = EndpointSlice {
        metadata: ObjectMeta {
            name: Some(name.clone()),
            namespace: Some(id.namespace().into()),
            labels: Some(labels),
            ..ObjectMeta::default()
        },
        address_type: family(address).into(),
        endpoints: vec![endpoint],
        ports: Some(spec.ports.iter().flatten().filter_map(|port| target_port(port, pod)).collect()),
    };
    Some((
        Id::new(&ENDPOINT_SLICE, id.namespace(), &name),
        Object::new(&ENDPOINT_SLICE, serde_json::to_value(slice).ok()?)?,
    ))
}

fn target_port(port: &ServicePort, pod: &Value) -> Option<EndpointPort> {
    let number = match &port.target_port {
        Some(IntOrString::String(name)) => {
            let containers = elements(&pod["spec"]["containers"]).chain(elements(&pod["spec"]["initContainers"]));
            let mut ports = containers.flat_map(|container| elements(&container["ports"]));
            ports.find(|port| port["name"] == **name)?["containerPort"].as_i64()?.try_into().ok()?
        }
        Some(IntOrString::Int(number)) => *number,
        None => port.port,
    };
    Some(EndpointPort {
        name: Some(port.name.clone().unwrap_or_default()),
        port: Some(number),
        protocol: port.protocol.clone(),
        app_protocol: port.app_protocol.clone(),
    })
}
