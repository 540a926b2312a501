//! The addresses of the Service `moorline-dns`, which the default name server of each zone points at.

use k8s_openapi::api::core::v1 as corev1;
use serde::Deserialize;

use crate::{
    dns::{records::Value, views::reported_targets},
    k8s::cache::ViewOf,
};

/// Those that are reachable from furthest away: the load balancer's, or else the external IPs, or else the cluster IPs.
#[derive(PartialEq, Deserialize)]
#[serde(from = "corev1::Service")]
pub struct OwnAddresses(pub Vec<Value>);

impl ViewOf<corev1::Service> for OwnAddresses {}

impl From<corev1::Service> for OwnAddresses {
    fn from(service: corev1::Service) -> Self {
        let spec = service.spec.unwrap_or_default();
        let ingress = service.status.and_then(|status| status.load_balancer?.ingress).into_iter().flatten();
        let choices = [Some(ingress.filter_map(|entry| entry.ip).collect()), spec.external_ips, spec.cluster_ips];
        let mut addresses =
            reported_targets(choices.into_iter().flatten().find(|texts| !texts.is_empty()).unwrap_or_default());
        addresses.retain(|value| value.address().is_some());
        Self(addresses)
    }
}
