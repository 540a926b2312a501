//! The Services in front of the DNS server and the hub.

use k8s_openapi::{
    api::core::v1::{Service, ServicePort, ServiceSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde::Serialize;

use super::object::Ownable;
use crate::{
    api::{ServiceType, reasons::config::ConfigReason},
    controller::conditions::ConditionUpdate,
    install::pod,
};

pub fn dns(type_: ServiceType, target_port: u16) -> Service {
    service(type_, target_port, &[("dns", "UDP", 53), ("dns-tcp", "TCP", 53)])
}

pub fn hub(type_: ServiceType, target_port: u16) -> Service {
    service(type_, target_port, &[("hub", "TCP", crate::wellknown::hub::PORT.into())])
}

/// Each of `ports` is a name, a protocol and a number.
fn service(type_: ServiceType, target_port: u16, ports: &[(&str, &str, i32)]) -> Service {
    let port = |&(name, protocol, port): &(&str, &str, i32)| ServicePort {
        name: Some(name.into()),
        protocol: Some(protocol.into()),
        port,
        target_port: Some(IntOrString::Int(target_port.into())),
        ..ServicePort::default()
    };
    let spec = ServiceSpec {
        type_: Some(format!("{type_:?}")),
        selector: Some(pod::labels("operator")),
        ports: Some(ports.iter().map(port).collect()),
        ..ServiceSpec::default()
    };
    let metadata = ObjectMeta { labels: Some(pod::app_label()), ..ObjectMeta::default() };
    Service { metadata, spec: Some(spec), status: None }
}

fn type_of(service: &Service) -> Option<&str> {
    service.spec.as_ref()?.type_.as_deref()
}

fn ports(service: &Service) -> impl Iterator<Item = &ServicePort> {
    service.spec.iter().flat_map(|spec| spec.ports.iter().flatten())
}

/// Reports a Service of type LoadBalancer that has no address.
pub fn missing_load_balancer(service: &Service) -> Option<ConditionUpdate<ConfigReason>> {
    let addresses = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    if type_of(service) != Some("LoadBalancer") || addresses.is_some_and(|addresses| !addresses.is_empty()) {
        return None;
    }
    let name = service.metadata.name.as_deref().unwrap_or_default();
    let message = format!("No load balancer has given the Service {name} an address. Install one, or choose NodePort.");
    Some(ConditionUpdate::new_false(ConfigReason::NoLoadBalancer, message))
}

/// Only the type, selector and ports are enforced. Node ports, traffic policies and the rest belong to the user.
impl Ownable for Service {
    fn enforced_fields(&self) -> impl Serialize {
        let ports: Vec<_> = ports(self).map(|port| ServicePort { node_port: None, ..port.clone() }).collect();
        (type_of(self), self.spec.as_ref().map(|spec| &spec.selector), ports)
    }

    fn revert_to(&mut self, desired: &Self) {
        let mut reverted = desired.clone();
        reverted.inherit(self);
        let ServiceSpec { type_, selector, ports, .. } = reverted.spec.unwrap_or_default();
        let spec = self.spec.get_or_insert_default();
        (spec.type_, spec.selector, spec.ports) = (type_, selector, ports);
        // On a change of type, the API server clears the other load balancer fields, but rejects this field.
        if type_of(desired) != Some("LoadBalancer") {
            spec.load_balancer_source_ranges = None;
        }
    }

    fn inherit(&mut self, predecessor: &Self) {
        let has_node_ports = type_of(self) != Some("ClusterIP");
        let spec = self.spec.get_or_insert_default();
        spec.cluster_ip = predecessor.spec.as_ref().and_then(|spec| spec.cluster_ip.clone());
        if has_node_ports {
            for port in spec.ports.iter_mut().flatten() {
                port.node_port = ports(predecessor).find(|old| old.name == port.name).and_then(|old| old.node_port);
            }
        }
    }
}
