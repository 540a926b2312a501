//! Leads pods to the daemon when they call the Service `kubernetes`, and has them trust it.

use std::net::IpAddr;

use k8s_openapi::{
    api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::Value;

use super::endpoints::{MANAGED_BY, family};
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        node::objects::ClusterObjects,
        object::{Id, Object, within},
    },
    k8s::kind::{CONFIG_MAP, ENDPOINT_SLICE},
};

/// Adds the local API's CA to the bundle that the kubelet mounts into each pod.
pub fn trust_bundles<'a>(cluster: &'a ClusterObjects, local_ca: &'a str) -> impl Iterator<Item = (Id, Object)> {
    let bundles = within(cluster.all(), &CONFIG_MAP, None).filter(|(id, _)| id.name() == "kube-root-ca.crt");
    bundles.filter_map(move |(id, config_map)| {
        let mut config_map: Value = config_map.read();
        let bundle = config_map.pointer_mut("/data/ca.crt")?;
        *bundle = format!("{}\n{local_ca}", bundle.as_str()?.trim_end()).into();
        Some((id.clone(), Object::new(&CONFIG_MAP, config_map)?))
    })
}

/// Replaces the API servers in the Service's endpoints with this node, in each family in which the node has an address.
pub fn endpoint_slices(cluster: &ClusterObjects, addresses: &[IpAddr], port: u16) -> Vec<(Id, Object)> {
    let mut slices = Vec::new();
    let in_default = within(cluster.all(), &ENDPOINT_SLICE, Some("default"));
    for (id, slice) in in_default.filter(|(id, _)| id.name().starts_with("kubernetes")) {
        let mut slice: Value = slice.read();
        let is_replaced = addresses.iter().any(|address| slice["addressType"] == family(address));
        if is_replaced && slice["metadata"]["labels"][SERVICE_NAME_LABEL] == "kubernetes" {
            slice["endpoints"] = Value::Array(Vec::new());
            slices.extend(Object::new(&ENDPOINT_SLICE, slice).map(|emptied| (id.clone(), emptied)));
        }
    }
    let first_of_each_family = [IpAddr::is_ipv4, IpAddr::is_ipv6].map(|is| addresses.iter().copied().find(is));
    slices.extend(first_of_each_family.into_iter().flatten().filter_map(|address| own_slice(address, port)));
    slices
}

fn own_slice(address: IpAddr, port: u16) -> Option<(Id, Object)> {
    let name = format!("kubernetes-moorline-{}", family(&address).to_lowercase());
    let id = Id::new(&ENDPOINT_SLICE, "default", &name);
    let labels = [(SERVICE_NAME_LABEL, "kubernetes"), MANAGED_BY].map(|(key, value)| (key.into(), value.into()));
    let conditions = Some(EndpointConditions { ready: Some(true), ..EndpointConditions::default() });
    let slice = EndpointSlice {
        metadata: ObjectMeta {
            name: Some(name),
            namespace: Some("default".into()),
            labels: Some(labels.into()),
            ..ObjectMeta::default()
        },
        address_type: family(&address).into(),
        endpoints: vec![Endpoint { addresses: vec![address.to_string()], conditions, ..Endpoint::default() }],
        ports: Some(vec![EndpointPort {
            name: Some("https".into()),
            port: Some(port.into()),
            protocol: Some("TCP".into()),
            app_protocol: None,
        }]),
    };
    Some((id, Object::new(&ENDPOINT_SLICE, serde_json::to_value(slice).ok()?)?))
}
