//! All the processes of a run, and the objects that stay as they are.

use std::fs;

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    control_plane::Login,
    edge::Edge,
    link::{Link, State},
    operator::Operator,
    servers::{consul::Consul, nameserver::Nameserver},
};

use crate::{
    lab::Lab,
    network::agent::{Agent, Disk},
};

pub const BUILT_IN_ZONE: &str = "chaos.test";
pub const BIND_ZONE: &str = "example.com";
pub const CONSUL_ZONE: &str = "service.consul";
/// The nodes that have a machine and an agent.
pub const MACHINES: [&str; 3] = ["box-0", "box-1", "box-2"];
/// Those of them that run `moorline edge`.
pub const EDGES: [&str; 2] = ["box-0", "box-1"];
pub const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";

/// Records of a person, of external-dns and of another cluster, as name, type and value. Bindings ask for these names.
pub const FOREIGN_RECORDS: [[&str; 3]; 5] = [
    ["stranger-0", "A", "203.0.113.1"],
    ["stranger-1", "A", "203.0.113.2"],
    ["a-stranger-1", "TXT", "heritage=external-dns,external-dns/owner=other"],
    ["stranger-2", "A", "203.0.113.3"],
    ["_moorline.stranger-2", "TXT", "heritage=moorline,v=1,owner=other,provider=bind,types=A"],
];
/// A Consul instance, as service, address and port. Moorline may add instances beside it.
pub const FOREIGN_INSTANCE: (&str, &str, u16) = ("stranger-0", "203.0.113.1", 443);

pub struct Replica {
    pub operator: Operator,
    pub api_link: Link,
}

pub struct EdgeSite {
    pub node: &'static str,
    pub edge: Edge,
    other_hub_link: Link,
}

impl EdgeSite {
    pub fn set_uplink(&self, state: State) {
        self.edge.set_uplink(state);
        self.other_hub_link.set(state);
    }
}

pub struct Stage {
    pub edges: Vec<EdgeSite>,
    pub agents: Vec<Agent>,
    pub replicas: [Replica; 2],
    pub bind: Nameserver,
    pub consul: Consul,
    pub cluster: Cluster,
}

impl Stage {
    /// Starts every process. The Nodes are left to the churn.
    pub fn start(lab: &Lab) -> Self {
        let cluster = lab.cluster();
        cluster.add_namespace("default");
        let lines = FOREIGN_RECORDS.map(|[name, type_, value]| format!("{name} {type_} {value}"));
        let (bind, consul) = (Nameserver::bind(true, &lines.join("\n")), Consul::start());
        let (service, address, port) = FOREIGN_INSTANCE;
        let instance = json!({"Service": service, "Address": address, "Port": port});
        consul.call("PUT /v1/catalog/register", &json!({"Node": "stranger", "Address": address, "Service": instance}));

        let built_in = json!({"zones": [BUILT_IN_ZONE], "builtin": {"allowTransfer": ["192.0.2.0/24"]}});
        for (name, mut spec) in
            [("built-in", built_in), ("bind", bind.spec(&cluster)), ("consul", consul.spec(&cluster))]
        {
            spec["namespaceSelector"] = json!({});
            add(&cluster, "DnsProvider", name, &spec);
        }
        add(&cluster, "SubnetPool", "all", &json!({"cidrs": ["10.244.0.0/20"]}));
        add(&cluster, "EdgeSync", "all", &json!({"services": {"selector": {"matchLabels": {"edge": "yes"}}}}));

        let replicas = [(); 2].map(|()| {
            let api_link = Link::to(cluster.plane.address);
            let kubeconfig =
                cluster.plane.kubeconfig(&api_link.url(), Login::Token(&cluster.token("moorline-operator")));
            Replica { operator: Operator::launch(&cluster, &kubeconfig, &[]), api_link }
        });
        replicas.iter().for_each(|replica| replica.operator.wait_until_ready());

        let kubeconfig = cluster.account_kubeconfig("moorline-agent");
        let agent = |name| {
            let machine = lab.machine(name);
            Agent::launch(&machine, Disk::of(&cluster, &machine), &kubeconfig, &[])
        };
        let edge = |(number, node): (usize, &'static str)| {
            let (first, other) = (&replicas[number % 2].operator, &replicas[1 - number % 2].operator);
            let mut edge = Edge::launch(&cluster, first, node, |server| cluster.node_kubeconfig(node, server));
            let other_hub_link = Link::to(other.hub);
            edge.command.arg(format!("--hub={}", other_hub_link.url()));
            edge.restart();
            EdgeSite { node, edge, other_hub_link }
        };
        let (agents, edges) = (MACHINES.map(agent).into(), EDGES.into_iter().enumerate().map(edge).collect());
        Self { edges, agents, replicas, bind, consul, cluster }
    }

    /// The logs of the processes that were killed count too.
    pub fn assert_no_crash(&self) {
        let folders = self.agents.iter().map(|agent| &*agent.disk.root).chain([self.cluster.plane.folder()]);
        let files = folders.flat_map(|folder| fs::read_dir(folder).unwrap()).map(|file| file.unwrap().path());
        for path in files.filter(|path| path.extension().is_some_and(|extension| extension == "log")) {
            let log = fs::read_to_string(&path).unwrap_or_default();
            assert!(!log.contains("panicked at"), "{}:\n{log}", path.display());
        }
    }
}

fn add(cluster: &Cluster, kind: &str, name: &str, spec: &Value) {
    let object = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    cluster.create(&format!("{API}/{}s", kind.to_lowercase()), &object);
}
