//! The Services in front of the DNS server and the hub.

use k8s_openapi::{
    api::core::v1::{Service, ServicePort, ServiceSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde::Serialize;

use super::Child;
use crate::{api::ServiceType, controller::conditions::ConditionUpdate, install::pod};

pub fn dns(type_: ServiceType, listening_on: u16) -> Service {
    service(type_, listening_on, &[("dns", "UDP", 53), ("dns-tcp", "TCP", 53)])
}

pub fn hub(type_: ServiceType, listening_on: u16) -> Service {
    service(type_, listening_on, &[("hub", "TCP", crate::wellknown::hub::PORT.into())])
}

fn service(type_: ServiceType, target: u16, ports: &[(&str, &str, i32)]) -> Service {
    let port = |&(name, protocol, port): &(&str, &str, i32)| ServicePort {
        name: Some(name.into()),
        protocol: Some(protocol.into()),
        port,
        target_port: Some(IntOrString::Int(target.into())),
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

pub fn awaited_address(service: &Service) -> Option<ConditionUpdate> {
    let addresses = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    let name = service.metadata.name.as_deref().unwrap_or_default();
    let message = format!("No load balancer has given the Service {name} an address. Install one, or choose NodePort.");
    (type_of(service) == Some("LoadBalancer") && addresses.is_none_or(Vec::is_empty))
        .then(|| ConditionUpdate::new_false("NoLoadBalancer", message))
}

/// Node ports, traffic policies and the like are left to users and load balancers.
impl Child for Service {
    fn guarded(&self) -> impl Serialize {
        let ports: Vec<_> = ports(self).map(|port| ServicePort { node_port: None, ..port.clone() }).collect();
        (type_of(self), self.spec.as_ref().map(|spec| &spec.selector), ports)
    }

    fn restore(&mut self, wanted: &Self) {
        let mut heir = wanted.clone();
        heir.inherit(self);
        let ServiceSpec { type_, selector, ports, .. } = heir.spec.unwrap_or_default();
        let spec = self.spec.get_or_insert_default();
        (spec.type_, spec.selector, spec.ports) = (type_, selector, ports);
        // The API server drops the other settings of a load balancer by itself, but refuses this one.
        if type_of(wanted) != Some("LoadBalancer") {
            spec.load_balancer_source_ranges = None;
        }
    }

    fn inherit(&mut self, predecessor: &Self) {
        let has_node_ports = type_of(self) != Some("ClusterIP");
        let spec = self.spec.get_or_insert_default();
        spec.cluster_ip = predecessor.spec.as_ref().and_then(|spec| spec.cluster_ip.clone());
        for port in spec.ports.iter_mut().flatten().filter(|_| has_node_ports) {
            port.node_port = ports(predecessor).find(|old| old.name == port.name).and_then(|old| old.node_port);
        }
    }
}
