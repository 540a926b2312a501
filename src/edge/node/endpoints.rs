//! Makes EndpointSlices true to the addresses and readiness of this node's pods.

use std::{collections::BTreeSet, net::IpAddr};

use k8s_openapi::{
    api::{
        core::v1::{ObjectReference, Service, ServicePort},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde_json::Value;

use super::{
    disk::Objects,
    overlay::{Overlaid, Pin},
};
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        object::{Id, Object, elements, text, within},
    },
    runtime::kind::{ENDPOINT_SLICE, SERVICE},
};

pub type PinnedPod<'a> = (&'a Id, &'a Pin, Value);

fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn conditions(pin: &Pin, pod: &Value, service: &Service) -> EndpointConditions {
    let terminating = !pod["metadata"]["deletionTimestamp"].is_null();
    let always = service.spec.as_ref().is_some_and(|spec| spec.publish_not_ready_addresses == Some(true));
    let ready = !pin.addresses.is_empty() && (always || (pin.ready && !terminating));
    EndpointConditions { ready: Some(ready), serving: Some(pin.ready), terminating: Some(terminating) }
}

pub fn correct(objects: &Objects, node: &str, pods: &[PinnedPod]) -> Overlaid {
    let mut overlaid = Overlaid::default();
    // Each Service, pod and family for which the cluster has an endpoint.
    let mut listed = BTreeSet::new();
    for namespace in pods.iter().map(|(id, ..)| id.namespace()).collect::<BTreeSet<_>>() {
        for (slice_id, slice) in
            within(objects, &ENDPOINT_SLICE, Some(namespace)).filter(|(_, s)| s.mentions_node(node))
        {
            let mut slice: Value = slice.read();
            let service_id = Id::new(&SERVICE, namespace, text(&slice["metadata"]["labels"][SERVICE_NAME_LABEL]));
            let service: Service = objects.get(&service_id).map(Object::read).unwrap_or_default();
            let address_type = text(&slice["addressType"]).to_owned();
            let mut is_changed = false;
            for endpoint in slice.get_mut("endpoints").and_then(Value::as_array_mut).into_iter().flatten() {
                let Some((id, pin, pod)) = pods.iter().find(|pod| is_for(endpoint, namespace, pod)) else { continue };
                listed.insert((service_id.clone(), *id, address_type.clone()));
                let address = pin.addresses.iter().find(|address| family(address) == address_type);
                if correct_endpoint(endpoint, address, &conditions(pin, pod, &service)) {
                    overlaid.corrected.insert((*id).clone());
                    is_changed = true;
                }
            }
            if is_changed {
                overlaid.objects.extend(Object::new(&ENDPOINT_SLICE, slice).map(|slice| (slice_id.clone(), slice)));
            }
        }
    }
    for pinned @ (id, pin, _) in pods.iter().filter(|(_, pin, _)| pin.reported) {
        for (service_id, service) in services_of(objects, id) {
            let is_missing = |address: &&IpAddr| !listed.contains(&(service_id.clone(), *id, family(address).into()));
            for slice in pin.addresses.iter().filter(is_missing).filter_map(|ip| own_slice(&service, pinned, ip, node))
            {
                overlaid.corrected.insert((*id).clone());
                overlaid.objects.insert(slice.0, slice.1);
            }
        }
    }
    overlaid
}

fn is_for(endpoint: &Value, namespace: &str, (id, pin, _): &PinnedPod) -> bool {
    let target = &endpoint["targetRef"];
    (id.namespace(), id.name()) == (namespace, text(&target["name"]))
        && target["uid"].as_str().is_none_or(|uid| uid == pin.uid)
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

fn services_of<'a>(objects: &'a Objects, pod: &Id) -> impl Iterator<Item = (&'a Id, Service)> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Selecting {
        spec: Spec,
    }
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Spec {
        selector: crate::runtime::selector::Labels,
    }
    let labels = objects.get(pod).map(Object::labels).unwrap_or_default();
    let selects = move |service: &Object| {
        let selector = service.read::<Selecting>().spec.selector;
        !selector.is_empty() && selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    };
    within(objects, &SERVICE, Some(pod.namespace())).filter(move |(_, s)| selects(s)).map(|(id, s)| (id, s.read()))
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
        conditions: Some(conditions(pin, pod, service)),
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
