//! What `moorline status` says. Its JSON form is an interface for scripts: fields may only be added.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use serde::Serialize;

use crate::{
    api::{AgentCounts, Cidr, LaggingNode, NodeCounts, PoolUsage, PublishedRecord},
    edge,
    runtime::{
        conditions::{self, BAD_ANNOUNCEMENT, EXHAUSTED, EXPIRED, FOREIGN_ALLOCATOR, READY, Status},
        election,
        kind::{self, Kind},
        selector::Selector,
        view::{self, Custom, Node},
    },
};

pub struct Snapshot {
    pub namespace: String,
    pub leader: Option<String>,
    pub config: Option<view::MoorlineConfig>,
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
    pub problems: Vec<Problem>,
    pub leader: Option<String>,
    pub agents: Option<AgentCounts>,
    pub pools: Vec<Row<Pool>>,
    pub leases: Vec<Row<Lease>>,
    pub providers: Vec<Row<Provider>>,
    pub bindings: Vec<Row<Binding>>,
    pub edge_syncs: Vec<Row<EdgeSync>>,
}

#[derive(Serialize)]
pub struct Problem {
    pub kind: String,
    pub name: String,
    pub reason: String,
    /// The cause and the cure.
    pub message: String,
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

/// Conditions besides `Ready` that are bad when they hold.
const ALARMS: [&str; 3] = [EXPIRED, EXHAUSTED, FOREIGN_ALLOCATOR];

/// Collects the problems of the objects that it turns into rows.
#[derive(Default)]
struct Problems(Vec<Problem>);

impl Problems {
    fn add(&mut self, kind: &str, name: &str, reason: &str, message: &str) {
        self.0.push(Problem { kind: kind.into(), name: name.into(), reason: reason.into(), message: message.into() });
    }

    fn row<Spec, S: Status, Details>(
        &mut self,
        kind: &Kind,
        object: &Custom<Spec, S>,
        details: Details,
    ) -> Row<Details> {
        let (name, all) = (object.meta.key.to_string(), object.status.conditions());
        let is_current = |ready: &&Condition| ready.observed_generation == Some(object.meta.generation);
        let ready = conditions::find(all, READY).filter(is_current);
        if ready.is_none() {
            self.add(
                &kind.name,
                &name,
                "Pending",
                "The operator has yet to act on it. If that lasts, look at its log.",
            );
        }
        let is_bad = |condition: &&Condition| match condition.status.as_str() {
            "True" => ALARMS.contains(&&*condition.type_),
            _ => (condition.type_ == READY && ready.is_some()) || condition.reason == BAD_ANNOUNCEMENT,
        };
        all.iter().filter(is_bad).for_each(|bad| self.add(&kind.name, &name, &bad.reason, &bad.message));
        let reason = ready.map_or("Pending", |ready| &ready.reason).into();
        Row { name, ready: ready.is_some_and(|ready| ready.status == "True"), reason, details }
    }

    fn rows<Spec, S: Status, Details>(
        &mut self,
        kind: &Kind,
        objects: &[Custom<Spec, S>],
        details: impl Fn(Option<&Spec>, &S) -> Details,
    ) -> Vec<Row<Details>> {
        let row = |object: &Custom<Spec, S>| self.row(kind, object, details(object.spec.as_ref().ok(), &object.status));
        let mut rows: Vec<_> = objects.iter().map(row).collect();
        rows.sort_by_key(|row| row.ready);
        rows
    }
}

impl Report {
    pub fn of_cluster(snapshot: &Snapshot) -> Self {
        let mut problems = Problems::default();
        if snapshot.leader.is_none() {
            let message = format!(
                "No replica holds the leader's lease, so all below may be out of date. \
                 See `kubectl get pods -n {}`, or name the operator's namespace with --namespace.",
                snapshot.namespace
            );
            problems.add("Operator", election::LEASE_NAME, "NoLeader", &message);
        }
        problems.rows(&kind::MOORLINE_CONFIG, snapshot.config.as_slice(), |_, _| ());
        let pools = problems
            .rows(&kind::SUBNET_POOL, &snapshot.pools, |_, status| Pool { ipv4: status.ipv4, ipv6: status.ipv6 });
        let leases = problems.rows(&kind::SUBNET_LEASE, &snapshot.leases, |_, status| Lease {
            subnets: status.subnets.clone(),
            pool: status.pool.clone(),
            addresses: status
                .public_ip
                .map(IpAddr::from)
                .into_iter()
                .chain(status.public_ipv6.map(IpAddr::from))
                .collect(),
            backend: status.backend.as_ref().map(|backend| backend.type_.clone()),
        });
        let providers = problems.rows(&kind::DNS_PROVIDER, &snapshot.providers, |spec, status| Provider {
            r#type: status.type_.clone(),
            zones: spec.map(|spec| spec.zones.clone()).unwrap_or_default(),
        });
        let bindings = problems.rows(&kind::DNS_BINDING, &snapshot.bindings, |spec, status| Binding {
            names: spec.map(|spec| spec.names.clone()).unwrap_or_default(),
            records: status.records.clone(),
        });
        let edge_syncs = problems.rows(&kind::EDGE_SYNC, &snapshot.edge_syncs, |_, status| EdgeSync {
            nodes: status.nodes,
            lagging: status.lagging.clone(),
        });
        for sync in &edge_syncs {
            for LaggingNode { name, reason, since } in &sync.details.lagging {
                let message = format!(
                    "Its copy for {} has not been current since {}. It {}.",
                    sync.name,
                    since.0,
                    edge::explain_lag(reason)
                );
                problems.add("Node", name, reason, &message);
            }
        }
        let (leader, agents) =
            (snapshot.leader.clone(), snapshot.config.as_ref().and_then(|config| config.status.agents));
        Self { node: None, problems: problems.0, leader, agents, pools, leases, providers, bindings, edge_syncs }
    }

    /// The same report, cut down to the node's lease, the records that point at it, and the EdgeSyncs that select it.
    pub fn of_node(mut snapshot: Snapshot, node: &Node) -> Self {
        // For a pin whose Node is absent, `node` has only its name.
        let exists = !node.uid.is_empty();
        let addresses: Vec<_> = node.internal_ips.iter().chain(&node.external_ips).map(IpAddr::to_string).collect();
        let selects = |selector: Option<&LabelSelector>| {
            exists && Selector::new(selector).is_ok_and(|selector| selector.matches(&node.labels))
        };
        for binding in &mut snapshot.bindings {
            binding.status.records.retain(|record| record.values.iter().any(|value| addresses.contains(value)));
        }
        snapshot.bindings.retain(|binding| {
            let source = binding.spec.as_ref().ok().map(|spec| &spec.source);
            let names_it =
                |alias: &String| alias.split('/').nth(1).is_some_and(|name| name.eq_ignore_ascii_case(&node.name));
            !binding.status.records.is_empty()
                || source.and_then(|source| source.nodes.as_ref()).is_some_and(|nodes| selects(nodes.selector.as_ref()))
                || source.and_then(|source| source.alias.as_ref()).is_some_and(names_it)
        });
        snapshot.edge_syncs.retain(|sync| sync.spec.as_ref().is_ok_and(|spec| selects(Some(&spec.node_selector))));
        snapshot
            .edge_syncs
            .iter_mut()
            .for_each(|sync| sync.status.lagging.retain(|lagging| *lagging.name == *node.name));
        (snapshot.config, snapshot.pools, snapshot.providers) = Default::default();

        let mut report = Self { node: Some(node.name.to_string()), ..Self::of_cluster(&snapshot) };
        if exists && !node.ready {
            let message = "It is left out of the DNS names that follow readiness. Check its kubelet and its uplink.";
            report.problems.push(Problem {
                kind: "Node".into(),
                name: node.name.to_string(),
                reason: "NotReady".into(),
                message: message.into(),
            });
        }
        report
    }
}
