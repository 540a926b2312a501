//! Does the EndpointSlice controller's work for the site's pods, from what this node knows of them.

use std::net::IpAddr;

use k8s_openapi::{
    api::{
        core::v1::{ObjectReference, Service, ServicePort},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde_json::Value;

use super::{Overlay, pod::PodState};
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        node::objects::{ClusterObjects, IndexedPod},
        object::{Id, Object, elements, text},
    },
    k8s::kind::{ENDPOINT_SLICE, POD, SERVICE},
};

pub const MANAGED_BY: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "edge.moorline.dev");

pub fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn conditions(local: &PodState, terminating: bool, service: &Service) -> EndpointConditions {
    let publishes_unready = service.spec.as_ref().is_some_and(|spec| spec.publish_not_ready_addresses == Some(true));
    let ready = !local.addresses.is_empty() && (publishes_unready || (local.ready && !terminating));
    EndpointConditions { ready: Some(ready), serving: Some(local.ready), terminating: Some(terminating) }
}

/// Applies the overrides to one of the cluster's EndpointSlices. Returns the result and the pods whose endpoints
/// changed, or `None` if no endpoint did.
pub fn corrected_slice(overlay: Overlay, slice_id: &Id) -> Option<(Object, Vec<Id>)> {
    let cluster = overlay.cluster;
    let namespace = slice_id.namespace();
    let mut slice: Value = cluster.get(slice_id)?.read();
    let service_id = Id::new(&SERVICE, namespace, text(&slice["metadata"]["labels"][SERVICE_NAME_LABEL]));
    let service: Service = cluster.get(&service_id).map(Object::read).unwrap_or_default();
    let address_type = text(&slice["addressType"]).to_owned();
    let mut corrected = Vec::new();
    for endpoint in slice.get_mut("endpoints").and_then(Value::as_array_mut).into_iter().flatten() {
        let id = Id::new(&POD, namespace, text(&endpoint["targetRef"]["name"]));
        let Some((pod, local)) = overlay.state_of(&id) else { continue };
        if endpoint["targetRef"]["uid"].as_str().is_some_and(|uid| uid != pod.uid) {
            continue;
        }
        let address = local.addresses.iter().find(|address| family(address) == address_type);
        if correct_endpoint(endpoint, address, &conditions(local, pod.is_terminating, &service)) {
            corrected.push(id);
        }
    }
    if corrected.is_empty() {
        return None;
    }
    Some((Object::new(&ENDPOINT_SLICE, slice)?, corrected))
}

/// The slices that may be wrong about a pod. Those that list a ready pod at its address need not even be decoded.
pub fn doubtful_slices<'a>(overlay: Overlay<'a>, id: &Id) -> impl Iterator<Item = &'a Id> + use<'a> {
    let known = overlay.state_of(id);
    let doubtful = overlay.cluster.endpoints_of(id).filter(move |endpoint| {
        known.is_some_and(|(pod, local)| {
            let is_listed_right =
                endpoint.is_ready && endpoint.address.is_some_and(|address| local.addresses.contains(&address));
            !(is_listed_right && local.ready && !pod.is_terminating)
        })
    });
    doubtful.map(|endpoint| &endpoint.slice)
}

/// Returns whether the endpoint changed.
fn correct_endpoint(endpoint: &mut Value, address: Option<&IpAddr>, conditions: &EndpointConditions) -> bool {
    let has_moved = address.is_some_and(|address| text(&endpoint["addresses"][0]).parse() != Ok(*address));
    let was_ready = endpoint["conditions"]["ready"].as_bool().unwrap_or(true);
    let was_serving = endpoint["conditions"]["serving"].as_bool().unwrap_or(was_ready);
    if !has_moved && conditions.ready == Some(was_ready) && conditions.serving == Some(was_serving) {
        return false;
    }
    if let Some(address) = address {
        endpoint["addresses"] = vec![address.to_string()].into();
    }
    endpoint["conditions"] = serde_json::to_value(conditions).unwrap_or_default();
    true
}

/// Makes an EndpointSlice for each Service and address family in which the cluster does not list the pod. That happens
/// when the pod gets its first address during an outage.
pub fn local_slices(cluster: &ClusterObjects, id: &Id, pod: &IndexedPod, local: &PodState) -> Vec<(Id, Object)> {
    let mut slices = Vec::new();
    for service_id in cluster.services_selecting(id.namespace(), &pod.labels) {
        for address in &local.addresses {
            let is_listed = cluster.endpoints_of(id).any(|endpoint| {
                endpoint.service == service_id.name()
                    && endpoint.address_type == family(address)
                    && endpoint.pod_uid.as_ref().is_none_or(|uid| *uid == pod.uid)
            });
            if !is_listed {
                let service: Service = cluster.get(service_id).map(Object::read).unwrap_or_default();
                slices.extend(local_slice(&service, id, pod, local, address));
            }
        }
    }
    slices
}

/// `None` if the Service does not serve the address's family.
fn local_slice(
    service: &Service,
    id: &Id,
    indexed: &IndexedPod,
    local: &PodState,
    address: &IpAddr,
) -> Option<(Id, Object)> {
    let (service_name, spec) = (service.metadata.name.as_ref()?, service.spec.as_ref()?);
    if !spec.ip_families.iter().flatten().any(|served| served == family(address)) {
        return None;
    }
    let pod: &Value = &indexed.object.read();
    let mut labels = service.metadata.labels.clone().unwrap_or_default();
    labels.insert(SERVICE_NAME_LABEL.into(), service_name.clone());
    labels.insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
    if spec.cluster_ip.as_deref() == Some("None") {
        labels.insert("service.kubernetes.io/headless".into(), String::new());
    }
    let name = format!("{service_name}-{}-{}", indexed.uid, family(address).to_lowercase());
    let is_in_subdomain = pod["spec"]["subdomain"] == **service_name;
    let endpoint = Endpoint {
        addresses: vec![address.to_string()],
        conditions: Some(conditions(local, indexed.is_terminating, service)),
        hostname: if is_in_subdomain { pod["spec"]["hostname"].as_str().map(Into::into) } else { None },
        node_name: Some(indexed.node.clone()),
        target_ref: Some(ObjectReference {
            kind: Some("Pod".into()),
            namespace: Some(id.namespace().into()),
            name: Some(id.name().into()),
            uid: Some(indexed.uid.clone()),
            ..ObjectReference::default()
        }),
        ..Endpoint::default()
    };
    let slice_id = Id::new(&ENDPOINT_SLICE, id.namespace(), &name);
    let slice = EndpointSlice {
        metadata: ObjectMeta {
            name: Some(name),
            namespace: Some(id.namespace().into()),
            labels: Some(labels),
            ..ObjectMeta::default()
        },
        address_type: family(address).into(),
        endpoints: vec![endpoint],
        ports: Some(spec.ports.iter().flatten().filter_map(|port| target_port(port, pod)).collect()),
    };
    Some((slice_id, Object::new(&ENDPOINT_SLICE, serde_json::to_value(slice).ok()?)?))
}

/// `None` if the Service names a port that the pod does not have.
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
