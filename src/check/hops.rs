//! Decides which probes to run, and turns their results into findings.

use std::{collections::BTreeMap, net::SocketAddr};

use strum::{EnumString, IntoStaticStr};

use super::{
    names::Record,
    pods::{OwnService, Server},
    probe::{Probe, echo::PORT},
    survey::Survey,
};
use crate::{
    controller::conditions::{self, CONNECTED},
    k8s::{key::ObjectKey, kind},
    util::finding::{Findings, Level},
};

/// Of one hop. The rest are counted.
const MAX_FAILURES_SHOWN: usize = 3;

/// In the order in which each depends on those before it. The names are the subjects in the JSON output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Hop {
    Pod,
    SameNode,
    AcrossNodes,
    FullMtu,
    Service,
    ClusterDns,
    Names,
    EdgeCopy,
}

pub struct Step {
    pub hop: Hop,
    /// A node, or the resolver that this machine asks.
    pub from: String,
    /// A node, a Service or a provider.
    pub to: String,
    pub probe: Probe,
}

pub fn from_pod(
    survey: &Survey,
    node: &str,
    servers: &[Server],
    service: &OwnService,
    records: &[Record],
) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut add = |hop, to: &str, probe| steps.push(Step { hop, from: node.into(), to: to.into(), probe });
    for server in servers {
        for address in server.addresses.iter().map(|address| SocketAddr::new(*address, PORT)) {
            let hop = if server.node == node { Hop::SameNode } else { Hop::AcrossNodes };
            add(hop, &server.node, Probe::Connect { address, node: Some(server.node.clone()) });
            if hop == Hop::AcrossNodes {
                add(Hop::FullMtu, &server.node, Probe::FullMtu { address });
            }
        }
    }
    let is_edge = is_edge(survey, node);
    if !is_edge || copy_has(survey, node, service) {
        // The API server may have a Service range of a family that the pods do not use.
        let own = || servers.iter().filter(|server| server.node == node).flat_map(|server| &server.addresses);
        for address in service.addresses.iter().filter(|address| own().any(|own| own.is_ipv4() == address.is_ipv4())) {
            add(
                Hop::Service,
                &address.to_string(),
                Probe::Connect { address: SocketAddr::new(*address, PORT), node: None },
            );
        }
    }
    if survey.dns_services.iter().any(|name| name != "edge-dns" || is_edge) {
        add(Hop::ClusterDns, "kubernetes.default.svc", Probe::LookUp { name: "kubernetes.default.svc".into() });
    }
    // One node is enough, and an edge node's copy may lack the built-in server's Service.
    let asker = servers.iter().min_by_key(|server| self::is_edge(survey, &server.node)).map(|server| &*server.node);
    let builtin =
        survey.builtin_dns.as_ref().and_then(|service| service.spec.as_ref()?.cluster_ip.as_ref()?.parse().ok());
    if let Some(server) = builtin.filter(|_| asker == Some(node)) {
        for record in records {
            add(Hop::Names, &record.provider, record.probe(SocketAddr::new(server, 53)));
        }
    }
    steps
}

fn is_edge(survey: &Survey, node: &str) -> bool {
    survey.sample.iter().any(|each| *each.name == *node && survey.edge_syncs_of(each).next().is_some())
}

fn copy_has(survey: &Survey, node: &str, service: &OwnService) -> bool {
    let mut syncs = survey.sample.iter().filter(|each| *each.name == *node).flat_map(|node| survey.edge_syncs_of(node));
    syncs.any(|sync| sync.namespaces.matches(&survey.namespace_labels) && sync.services.matches(&service.labels))
}

/// Reads the Service that the check has just created from the node's local API, which proves that the copy follows.
pub fn of_copy(survey: &Survey, node: &str, service: &OwnService) -> Option<Step> {
    let key =
        if copy_has(survey, node, service) { service.key.clone() } else { ObjectKey::new("default", "kubernetes") };
    let probe = Probe::ReadCopy { path: kind::SERVICE.object_path(&key) };
    let step = Step { hop: Hop::EdgeCopy, from: node.into(), to: key.to_string(), probe };
    (is_edge(survey, node) && survey.lag_of(node).is_none()).then_some(step)
}

/// An outcome's text is empty if its probe succeeded.
pub fn summarize(survey: &Survey, outcomes: &[(Step, String)], findings: &mut Findings) {
    let has_failed = |hop, step: &Step| {
        outcomes.iter().any(|(other, error)| {
            other.hop == hop && !error.is_empty() && (&other.from, &other.to) == (&step.from, &step.to)
        })
    };
    let mut groups: BTreeMap<(Hop, &str), Vec<&(Step, String)>> = BTreeMap::new();
    // A large packet that is lost says nothing new where a small one is lost too.
    for outcome in outcomes.iter().filter(|(step, _)| step.hop != Hop::FullMtu || !has_failed(Hop::AcrossNodes, step)) {
        let Step { hop, to, .. } = &outcome.0;
        groups.entry((*hop, if *hop == Hop::Names { to } else { "" })).or_default().push(outcome);
    }
    for (hop, why) in [
        (Hop::AcrossNodes, "Traffic between nodes was not checked, because a pod runs on only one."),
        (Hop::Service, "No Service was checked, because no checked node's copy has those of Moorline's namespace."),
        (Hop::ClusterDns, "The cluster's DNS was not checked, because no Service for it serves these nodes."),
    ] {
        if groups.contains_key(&(Hop::SameNode, "")) && !groups.contains_key(&(hop, "")) {
            findings.add(Level::Skipped, hop.into(), why);
        }
    }
    for ((hop, provider), group) in groups {
        let failed: Vec<_> = group.iter().filter(|(_, error)| !error.is_empty()).collect();
        if failed.is_empty() {
            findings.add(Level::Ok, hop.into(), format!("{} ({} of {1} probes).", success(hop, provider), group.len()));
        }
        for (step, error) in failed.iter().take(MAX_FAILURES_SHOWN) {
            findings.add(Level::Failure, hop.into(), failure(survey, step, error));
        }
        if failed.len() > MAX_FAILURES_SHOWN {
            findings.add(
                Level::Failure,
                hop.into(),
                format!("In all, {} of {} such probes fail.", failed.len(), group.len()),
            );
        }
    }
}

fn success(hop: Hop, provider: &str) -> String {
    match hop {
        Hop::Pod | Hop::SameNode => "Pods reach the pods on their own node".into(),
        Hop::AcrossNodes => "Pods reach the pods on the other nodes".into(),
        Hop::FullMtu => "Packets of the pods' full MTU cross between the nodes".into(),
        Hop::Service => "Pods reach a new Service".into(),
        Hop::ClusterDns => "Pods resolve the cluster's names".into(),
        Hop::Names => format!("The names of the provider {provider} resolve"),
        Hop::EdgeCopy => "The edge nodes' local APIs serve their copies".into(),
    }
}

fn failure(survey: &Survey, Step { hop, from, to, .. }: &Step, error: &str) -> String {
    match hop {
        Hop::Pod | Hop::SameNode => format!(
            "A pod on {from} does not reach another pod there ({error}). Check that node's firewall, and any NetworkPolicy."
        ),
        Hop::AcrossNodes => {
            format!("A pod on {from} does not reach a pod on {to} ({error}). {}", between_nodes(survey, [from, to]))
        }
        Hop::FullMtu => format!(
            "Only small packets get from a pod on {from} to a pod on {to} and back ({error}). Recreate any pod there that \
             has a smaller MTU from an earlier setting. Otherwise lower network.mtu in the MoorlineConfig to what the \
             path between those nodes carries."
        ),
        Hop::Service => {
            format!("A pod on {from} does not reach a new Service at {to} ({error}). Check kube-proxy on {from}.")
        }
        Hop::ClusterDns => {
            format!("A pod on {from} cannot resolve {to} ({error}). Check CoreDNS, and that kubelet's clusterDNS.")
        }
        Hop::Names => format!(
            "A name of the provider {to} does not resolve as published, seen from {from} ({error}). Check the zone's \
             delegation and that resolver's cache, or name another resolver with --resolver."
        ),
        Hop::EdgeCopy => format!(
            "The local API on {from} does not serve the Service {to} ({error}). Run `moorline edge check` there."
        ),
    }
}

/// The agents probe each other from host to host, which tells the tunnel apart from the hops around it.
fn between_nodes(survey: &Survey, nodes: [&String; 2]) -> String {
    let connected = nodes.map(|node| {
        let lease = survey.leases.iter().find(|lease| *lease.meta.key.name == **node);
        lease.and_then(|lease| conditions::find(&lease.status.conditions, CONNECTED))
    });
    match nodes
        .iter()
        .zip(connected)
        .find_map(|(node, found)| Some((node, found.filter(|found| found.status == "False")?)))
    {
        Some((node, condition)) => format!("The lease of {node} says: {}", condition.message),
        None if connected.iter().all(|found| found.is_some_and(|found| found.status == "True")) => {
            "Their agents report no fault, so check the FORWARD chain of both nodes' firewalls, and any NetworkPolicy."
                .into()
        }
        None => "Check the pod network between those nodes.".into(),
    }
}
