//! Reads the cluster, and chooses the nodes to check.

use std::collections::HashSet;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{PodSpec, Service},
};

use super::{MAX_NODES, Options, hops::Hop};
use crate::{
    controller::conditions::EDGE_SYNCED,
    edge::spec::ValidSpec,
    install::OPERATOR,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        key::ObjectKey,
        kind,
        selector::Labels,
        view::{self, MetadataOnly, NodeConditions},
    },
    settings::config_key,
    util::{
        error::Error,
        finding::{Findings, Level},
    },
    wellknown::DNS_SERVICE,
};

pub struct Survey {
    pub operator: PodSpec,
    pub namespace_labels: Labels,
    pub config: Option<view::MoorlineConfig>,
    pub sample: Vec<view::Node>,
    nodes: Vec<view::Node>,
    conditions: Vec<NodeConditions>,
    /// Those of the sample.
    pub leases: Vec<view::SubnetLease>,
    edge_syncs: Vec<ValidSpec>,
    /// The names of the Services in kube-system that stand for the cluster's DNS.
    pub dns_services: Vec<String>,
    pub builtin_dns: Option<Service>,
    pub providers: Vec<view::DnsProvider>,
    pub bindings: Vec<view::DnsBinding>,
}

impl Survey {
    pub async fn read(cluster: &Cluster, options: &Options) -> Result<Self, Error> {
        let operator = cluster.get::<Deployment>(&kind::DEPLOYMENT, &cluster.own_key(OPERATOR)).await?;
        let operator = operator.and_then(|operator| operator.spec?.template.spec).ok_or_else(|| {
            format!("Moorline is not installed in {}; run `moorline install`, or pass --namespace", cluster.namespace)
        })?;
        let namespace =
            cluster.get::<MetadataOnly>(&kind::NAMESPACE, &ObjectKey::global(cluster.namespace.clone())).await?;
        let edge_syncs: Vec<view::EdgeSync> = list(cluster, &Scope::all(&kind::EDGE_SYNC)).await?;
        let dns_services = Scope::all(&kind::SERVICE).in_namespace(Some("kube-system")).with_labels("k8s-app=kube-dns");
        let dns_services: Vec<MetadataOnly> = list(cluster, &dns_services).await?;
        let mut survey = Self {
            operator,
            namespace_labels: namespace.map(|namespace| namespace.metadata.labels).unwrap_or_default(),
            config: cluster.get(&kind::MOORLINE_CONFIG, &config_key()).await?,
            sample: Vec::new(),
            nodes: list(cluster, &Scope::all(&kind::NODE)).await?,
            conditions: list(cluster, &Scope::all(&kind::NODE)).await?,
            leases: Vec::new(),
            edge_syncs: edge_syncs.iter().filter_map(|sync| ValidSpec::parse(sync).ok()).collect(),
            dns_services: dns_services.iter().map(|service| service.metadata.key.name.to_string()).collect(),
            builtin_dns: cluster.get(&kind::SERVICE, &cluster.own_key(DNS_SERVICE)).await?,
            providers: list(cluster, &Scope::all(&kind::DNS_PROVIDER)).await?,
            bindings: list(cluster, &Scope::all(&kind::DNS_BINDING)).await?,
        };
        survey.sample = choose(&survey.nodes, options, |node| survey.edge_syncs_of(node).next().is_some())?;
        for node in &survey.sample {
            survey.leases.extend(cluster.get(&kind::SUBNET_LEASE, &ObjectKey::global(node.name.clone())).await?);
        }
        Ok(survey)
    }

    pub fn edge_syncs_of<'a>(&'a self, node: &'a view::Node) -> impl Iterator<Item = &'a ValidSpec> {
        self.edge_syncs.iter().filter(|sync| sync.nodes.matches(&node.labels))
    }

    /// Why the hub does not call an edge node's copy current.
    pub fn lag_of(&self, node: &str) -> Option<&str> {
        let conditions = self.conditions.iter().find(|conditions| *conditions.key.name == *node);
        match conditions.and_then(|conditions| conditions.find(EDGE_SYNCED)) {
            Some(synced) if synced.status == "True" => None,
            synced => {
                Some(synced.and_then(|synced| synced.message.as_deref()).unwrap_or("The hub has not reported on it."))
            }
        }
    }

    pub fn judge_nodes(&self, findings: &mut Findings) {
        let down: Vec<_> = self.nodes.iter().filter(|node| !node.ready).collect();
        if let Some(first) = down.first() {
            let message = format!(
                "{} of {} nodes are not Ready, such as {}. Run `moorline status {2}`.",
                down.len(),
                self.nodes.len(),
                first.name
            );
            findings.add(
                if self.sample.is_empty() { Level::Failure } else { Level::Warning },
                Hop::Pod.into(),
                message,
            );
        } else if self.sample.is_empty() {
            findings.add(Level::Failure, Hop::Pod.into(), "The cluster has no Linux node. Join one.");
        }
    }

    /// Covers every edge node, not only those of the sample.
    pub fn judge_edge_nodes(&self, findings: &mut Findings) {
        let is_synced = |node: &&NodeConditions| node.find(EDGE_SYNCED).is_some_and(|synced| synced.status == "True");
        let synced: HashSet<_> = self.conditions.iter().filter(is_synced).map(|node| &node.key.name).collect();
        let edge_nodes: Vec<_> = self.nodes.iter().filter(|node| self.edge_syncs_of(node).next().is_some()).collect();
        let lagging: Vec<_> = edge_nodes.iter().filter(|node| !synced.contains(&node.name)).collect();
        let (level, message) = match lagging.first() {
            _ if edge_nodes.is_empty() => (Level::Skipped, "There is no edge node.".into()),
            None => (Level::Ok, format!("The hub calls the copies of all {} edge nodes current.", edge_nodes.len())),
            Some(node) => {
                let (count, cause) = (lagging.len(), self.lag_of(&node.name).unwrap_or_default());
                (
                    Level::Failure,
                    format!(
                        "{count} of {} edge copies are not current, such as that of {}. {cause}",
                        edge_nodes.len(),
                        node.name
                    ),
                )
            }
        };
        findings.add(level, Hop::EdgeCopy.into(), message);
    }
}

/// Takes the nodes that the user has named, and then edge nodes and others in turn, at random.
fn choose(
    nodes: &[view::Node],
    options: &Options,
    is_edge: impl Fn(&view::Node) -> bool,
) -> Result<Vec<view::Node>, Error> {
    if let Some(unknown) = options.nodes.iter().find(|name| nodes.iter().all(|node| *node.name != ***name)) {
        return Err(format!("there is no node named {unknown}; `kubectl get nodes` lists them").into());
    }
    let (mut chosen, mut others): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| options.nodes.iter().any(|name| **name == *node.name));
    if chosen.len() > MAX_NODES.into() {
        return Err(format!("one check covers at most {MAX_NODES} nodes; name fewer").into());
    }
    others.retain(|node| {
        node.ready && !node.deleting && node.labels.get("kubernetes.io/os").is_none_or(|os| os == "linux")
    });
    fastrand::shuffle(&mut others);
    let (mut edge, mut ordinary): (Vec<_>, Vec<_>) = others.into_iter().partition(|node| is_edge(node));
    while chosen.len() < options.sample
        && let Some(next) = ordinary.pop().or_else(|| edge.pop())
    {
        chosen.push(next);
        std::mem::swap(&mut edge, &mut ordinary);
    }
    chosen.sort_by_key(|node| &node.name);
    Ok(chosen.into_iter().cloned().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_the_named_nodes_and_both_kinds_of_ready_ones() {
        let node = |name: String, ready| view::Node { name: name.into(), ready, ..view::Node::default() };
        let mut nodes: Vec<_> = (0..1000).map(|number| node(format!("edge-{number}"), number % 2 == 0)).collect();
        nodes.extend([node("cloud".into(), true), node("named".into(), false)]);
        let options =
            |name: &str| Options { nodes: vec![name.into()], sample: 4, resolver: None, timeout: Default::default() };
        let sample = choose(&nodes, &options("named"), |node| node.name.starts_with("edge")).unwrap();
        let kinds: Vec<_> = sample.iter().map(|node| (&node.name[..4], node.ready)).collect();
        assert_eq!(kinds, [("clou", true), ("edge", true), ("edge", true), ("name", false)]);
        assert!(choose(&nodes, &options("typo"), |_| false).unwrap_err().to_string().contains("no node named typo"));
    }
}
