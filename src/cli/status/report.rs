//! The report that `moorline status` prints. Its JSON form is an interface for scripts: fields may only be added.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;

use super::{
    node::Node,
    problems::{self, PENDING, Problem},
};
use crate::{
    api::{AgentCounts, Cidr, LaggingNode, NodeCounts, PoolUsage, PublishedRecord},
    controller::conditions::{self, CONNECTED, EDGE_SYNCED, Status},
    k8s::{
        key::ObjectKey,
        kind,
        selector::Selector,
        view::{self, Custom},
    },
    wellknown::path_report::PathReport,
};

/// The objects that the report is built from.
#[derive(Default)]
pub struct Snapshot {
    pub namespace: String,
    pub leader: Option<String>,
    pub config: Option<view::MoorlineConfig>,
    pub nodes: Vec<Node>,
    pub leases: Vec<view::SubnetLease>,
    pub pools: Vec<view::SubnetPool>,
    pub bindings: Vec<view::DnsBinding>,
    pub providers: Vec<view::DnsProvider>,
    pub edge_syncs: Vec<view::EdgeSync>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// In a report on one node, the reason of the Node's `MoorlineEdgeSynced` condition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edge_copy: Option<String>,
    pub problems: Vec<Problem>,
    pub leader: Option<String>,
    pub agents: Option<AgentCounts>,
    pub pools: Vec<Row<Pool>>,
    pub leases: Vec<Row<Lease>>,
    pub providers: Vec<Row<Provider>>,
    pub bindings: Vec<Row<Binding>>,
    pub edge_syncs: Vec<Row<EdgeSync>>,
    /// In a report on one node that runs the backend wireguard, how its agent reaches other nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<PathReport>,
    /// Why such a report lacks `paths`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths_unknown: Option<String>,
}

#[derive(Serialize)]
pub struct Row<Details> {
    pub name: String,
    pub ready: bool,
    pub reason: String,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Serialize)]
pub struct Pool {
    pub ipv4: Option<PoolUsage>,
    pub ipv6: Option<PoolUsage>,
}

#[derive(Serialize)]
pub struct Lease {
    pub subnets: Vec<Cidr>,
    pub pool: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub backend: Option<String>,
    /// The reason of the condition `Connected`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
}

#[derive(Serialize)]
pub struct Provider {
    pub r#type: Option<String>,
    pub zones: Vec<String>,
}

#[derive(Serialize)]
pub struct Binding {
    pub names: Vec<String>,
    pub records: Vec<PublishedRecord>,
}

#[derive(Serialize)]
pub struct EdgeSync {
    pub nodes: NodeCounts,
    pub lagging: Vec<LaggingNode>,
}

/// One row for each object. Objects that are not ready come first.
fn rows<Spec, S: Status, Details>(
    objects: &[Custom<Spec, S>],
    details: impl Fn(Option<&Spec>, &S) -> Details,
) -> Vec<Row<Details>> {
    let row = |object: &Custom<Spec, S>| {
        let ready = problems::current_ready(object);
        Row {
            name: object.meta.key.to_string(),
            ready: ready.is_some_and(|ready| ready.status == "True"),
            reason: ready.map_or(PENDING, |ready| &ready.reason).into(),
            details: details(object.spec.as_ref().ok(), &object.status),
        }
    };
    let mut rows: Vec<_> = objects.iter().map(row).collect();
    rows.sort_by_key(|row| row.ready);
    rows
}

impl Report {
    pub fn of_cluster(snapshot: &Snapshot) -> Self {
        let mut report = Self::of_resources(snapshot);
        report.problems.splice(..0, problems::of_operator(snapshot));
        report
    }

    /// A tenant cannot see whether the operator runs. Without one, new and changed bindings show as pending.
    pub fn of_tenant(tenant: String, bindings: Vec<view::DnsBinding>) -> Self {
        Self { tenant: Some(tenant), ..Self::of_resources(&Snapshot { bindings, ..Snapshot::default() }) }
    }

    fn of_resources(snapshot: &Snapshot) -> Self {
        let problems = [
            problems::of_resources(&kind::MOORLINE_CONFIG, snapshot.config.as_slice()),
            problems::of_resources(&kind::SUBNET_POOL, &snapshot.pools),
            problems::of_resources(&kind::SUBNET_LEASE, &snapshot.leases),
            problems::of_node_networks(snapshot),
            problems::of_resources(&kind::DNS_PROVIDER, &snapshot.providers),
            problems::of_resources(&kind::DNS_BINDING, &snapshot.bindings),
            problems::of_resources(&kind::EDGE_SYNC, &snapshot.edge_syncs),
            problems::of_edge_nodes(snapshot),
            problems::of_unregistered_nodes(snapshot),
        ];
        Self {
            node: None,
            tenant: None,
            edge_copy: None,
            paths: None,
            paths_unknown: None,
            problems: problems.into_iter().flatten().collect(),
            leader: snapshot.leader.clone(),
            agents: snapshot.config.as_ref().and_then(|config| config.status.agents),
            pools: rows(&snapshot.pools, |_, status| Pool { ipv4: status.ipv4, ipv6: status.ipv6 }),
            leases: rows(&snapshot.leases, |_, status| Lease {
                subnets: status.subnets.clone(),
                pool: status.pool.clone(),
                addresses: [status.public_ip.map(IpAddr::from), status.public_ipv6.map(IpAddr::from)]
                    .into_iter()
                    .flatten()
                    .collect(),
                backend: status.backend.as_ref().map(|backend| backend.type_.clone()),
                connection: conditions::find(&status.conditions, CONNECTED).map(|connected| connected.reason.clone()),
            }),
            providers: rows(&snapshot.providers, |spec, status| Provider {
                r#type: status.type_.clone(),
                zones: spec.map(|spec| spec.zones.clone()).unwrap_or_default(),
            }),
            bindings: rows(&snapshot.bindings, |spec, status| Binding {
                names: spec.map(|spec| spec.names.clone()).unwrap_or_default(),
                records: status.records.clone(),
            }),
            edge_syncs: rows(&snapshot.edge_syncs, |_, status| EdgeSync {
                nodes: status.nodes,
                lagging: status.lagging.clone(),
            }),
        }
    }

    /// The cluster's report, reduced to one node: its lease, the records that point at it, and its EdgeSyncs.
    pub fn of_node(mut snapshot: Snapshot, key: ObjectKey) -> Self {
        let absent = Node::absent(key);
        let node = snapshot.nodes.first().unwrap_or(&absent);
        let edge_copy = node.condition(EDGE_SYNCED).and_then(|condition| condition.reason.clone());
        let (exists, node) = (node.exists(), node.view.clone());
        let addresses: Vec<_> = node.internal_ips.iter().chain(&node.external_ips).map(IpAddr::to_string).collect();
        let selects = |selector: Option<&LabelSelector>| {
            exists && Selector::new(selector).is_ok_and(|selector| selector.matches(&node.labels))
        };
        for binding in &mut snapshot.bindings {
            binding.status.records.retain(|record| record.values.iter().any(|value| addresses.contains(value)));
        }
        let is_alias_of_node =
            |alias: &String| alias.split('/').nth(1).is_some_and(|name| name.eq_ignore_ascii_case(&node.name));
        snapshot.bindings.retain(|binding| {
            let has_node_as_source = binding.spec.as_ref().is_ok_and(|spec| {
                spec.source.nodes.as_ref().is_some_and(|nodes| selects(nodes.selector.as_ref()))
                    || spec.source.alias.as_ref().is_some_and(is_alias_of_node)
            });
            has_node_as_source || !binding.status.records.is_empty()
        });
        let mut unregistered = problems::of_unregistered_nodes(&snapshot);
        unregistered.retain(|problem| *problem.name == *node.name);
        snapshot.edge_syncs.retain(|sync| sync.spec.as_ref().is_ok_and(|spec| selects(Some(&spec.node_selector))));
        for sync in &mut snapshot.edge_syncs {
            sync.status.unregistered.clear();
            sync.status.lagging.retain(|lagging| *lagging.name == *node.name);
        }
        (snapshot.config, snapshot.pools, snapshot.providers) = Default::default();

        let mut report = Self { node: Some(node.name.to_string()), edge_copy, ..Self::of_cluster(&snapshot) };
        report.problems.extend(unregistered);
        if exists && !node.ready {
            let message = "The Node is not Ready, so DNS names that follow readiness leave it out. \
                           Check its kubelet and its network.";
            report.problems.push(Problem::new(&kind::NODE.name, &node.name, "NotReady", message));
        }
        report
    }
}
