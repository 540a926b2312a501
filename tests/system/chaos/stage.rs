//! All the processes of a run, and the objects that stay as they are.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::{API, Cluster},
    control_plane::Login,
    edge::Edge,
    link::{Link, State},
    operator::Operator,
    servers::consul::Consul,
    tunnel::{Tunnel, chatty_server},
    wait,
};

use super::{
    binary::Binary,
    clock::Clock,
    faults::Target,
    scenario::Scenario,
    site::{self, SITE_LABEL},
    zone_host::ZoneHost,
};
use crate::{
    lab::{BRIDGE, Lab, Nat, Router},
    network::agent::{Agent, Disk},
};

pub const BUILT_IN_ZONE: &str = "chaos.test";
pub const EXTERNAL_ZONE: &str = "example.com";
pub const CONSUL_ZONE: &str = "service.consul";
/// The nodes that have a machine and an agent.
pub const MACHINES: [&str; 3] = ["box-0", "box-1", "box-2"];
/// Those of them that run `moorline edge`.
pub const EDGES: [&str; 2] = ["box-0", "box-1"];
pub const NOISY_NAMESPACE: &str = "noisy";
pub const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";

/// Records of a person, of external-dns and of another cluster, as name, type and value. Bindings ask for these names.
pub const FOREIGN_RECORDS: [[&str; 3]; 5] = [
    ["stranger-0", "A", "203.0.113.1"],
    ["stranger-1", "A", "203.0.113.2"],
    ["a-stranger-1", "TXT", "heritage=external-dns,external-dns/owner=other"],
    ["stranger-2", "A", "203.0.113.3"],
    ["_moorline.stranger-2", "TXT", "heritage=moorline,v=1,owner=other,provider=external,types=A"],
];
/// A Consul instance, as service, address and port. Moorline may add instances beside it.
pub const FOREIGN_INSTANCE: (&str, &str, u16) = ("stranger-0", "203.0.113.1", 443);

pub struct Replica {
    pub operator: Operator,
    /// The replica reaches the API server through the link, and then through the proxy.
    pub api_link: Link,
    pub api_proxy: ApiProxy,
}

impl Replica {
    fn start(cluster: &Cluster, scenario: Scenario) -> Self {
        let api_proxy = ApiProxy::start(cluster);
        let api_link = Link::to(api_proxy.address);
        let kubeconfig = cluster.plane.kubeconfig(&format!("http://{}", api_link.address), Login::Token("unused"));
        let operator = Operator::launch(cluster, &kubeconfig, &["--backend", scenario.backend.name()]);
        Self { operator, api_link, api_proxy }
    }
}

pub struct EdgeSite {
    pub node: &'static str,
    pub edge: Edge,
    /// Where a server listens that answers with the node's name.
    pub kubelet_port: u16,
    other_hub_link: Link,
}

impl EdgeSite {
    pub fn set_uplink(&self, state: State) {
        self.edge.set_uplink(state);
        self.other_hub_link.set(state);
    }
}

pub struct Stage {
    pub scenario: Scenario,
    /// How often each machine has rebooted.
    pub boots: [u32; MACHINES.len()],
    pub binaries: HashMap<Target, Binary>,
    /// Empty unless the scenario has clock jumps.
    pub clocks: HashMap<Target, Clock>,
    /// By the number of the machine behind it.
    pub routers: HashMap<usize, Router>,
    /// One for each replica.
    pub tunnels: [Arc<Tunnel>; 2],
    pub edges: Vec<EdgeSite>,
    pub agents: Vec<Agent>,
    pub replicas: [Replica; 2],
    pub zone_host: ZoneHost,
    pub consul: Consul,
    pub cluster: Cluster,
}

impl Stage {
    /// Starts every process. The Nodes are left to the churn.
    pub fn start(lab: &Lab, scenario: Scenario) -> Self {
        let cluster = lab.cluster();
        cluster.add_namespace("default");
        cluster.add_namespace(NOISY_NAMESPACE);
        let (zone_host, consul) = (ZoneHost::start(scenario.zone_host), Consul::start());
        let (service, address, port) = FOREIGN_INSTANCE;
        let instance = json!({"Service": service, "Address": address, "Port": port});
        consul.call("PUT /v1/catalog/register", &json!({"Node": "stranger", "Address": address, "Service": instance}));

        let built_in = json!({"zones": [BUILT_IN_ZONE], "builtin": {"allowTransfer": ["192.0.2.0/24"]}});
        for (name, mut spec) in
            [("built-in", built_in), ("external", zone_host.spec(&cluster)), ("consul", consul.spec(&cluster))]
        {
            spec["namespaceSelector"] = json!({});
            add(&cluster, "DnsProvider", name, &spec);
        }
        let ranges: Vec<_> = scenario.families.iter().map(|family| family.pod_range()).collect();
        add(&cluster, "SubnetPool", "all", &json!({"cidrs": ranges}));
        // The previous release has no sites.
        let site = (!scenario.upgrades).then(|| json!({"topologyKey": SITE_LABEL}));
        let services = json!({"selector": {"matchLabels": {"edge": "yes"}}});
        add(&cluster, "EdgeSync", "all", &json!({"services": services, "site": site}));
        site::connect();

        let binaries: HashMap<_, _> =
            Target::processes().map(|target| (target, Binary::new(scenario, cluster.plane.folder()))).collect();
        let replicas =
            [0, 1].map(|number| binaries[&Target::Operator(number)].run(|| Replica::start(&cluster, scenario)));
        replicas.iter().for_each(|replica| replica.operator.wait_until_ready());

        let mut routers = HashMap::new();
        if scenario.has_nat {
            routers.extend([1, 2].map(|number| (number, Router::new(lab, &format!("nat-{number}"), Nat::Symmetric))));
            // Only so that a daemon can dial its neighbour's address. See `site::connect`.
            lab.run(&format!("ip route add 192.168.1.0/24 dev {BRIDGE}"));
            let hubs = json!({"spec": {"edge": {"hubURLs": replicas.each_ref().map(|replica| replica.operator.hub)}}});
            wait::until_ok("the config", || cluster.request("PATCH", &format!("{API}/moorlineconfigs/default"), &hubs));
        }

        let kubeconfig = cluster.account_kubeconfig("moorline-agent");
        // Each daemon has a small disk, which a fault can fill.
        let mount_disk = |state_dir: &Path| {
            fs::create_dir_all(state_dir).unwrap();
            lab.run(&format!("mount -t tmpfs -o size=16m,mode=700 tmpfs {}", state_dir.display()));
        };
        let agent = |(number, name)| {
            let machine = routers.get(&number).map_or_else(|| lab.machine(name), |router| router.host(name));
            let disk = Disk::of(&cluster, &machine);
            mount_disk(&disk.state_dir);
            binaries[&Target::Agent(number)].run(|| Agent::launch(&machine, disk, &kubeconfig, &[]))
        };
        let edge = |(number, node): (usize, &'static str)| {
            let (first, other) = (&replicas[number % 2].operator, &replicas[1 - number % 2].operator);
            let launch = || Edge::launch(&cluster, first, node, |server| cluster.node_kubeconfig(node, server));
            let (mut edge, other_hub_link) = (binaries[&Target::Edge(number)].run(launch), Link::to(other.hub));
            edge.command.arg(format!("--hub={}", other_hub_link.url()));
            edge.command.args(site.is_some().then(|| format!("--site-listen=:{}", site::PORTS[number])));
            edge.process.kill();
            mount_disk(&edge.state_dir);
            edge.restart();
            EdgeSite { node, edge, kubelet_port: chatty_server(node).port(), other_hub_link }
        };
        let agents = MACHINES.into_iter().enumerate().map(agent).collect();
        let edges: Vec<_> = EDGES.into_iter().enumerate().map(edge).collect();

        cluster.kubectl("apply -f config/tunnel/rbac.yaml");
        let caller = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
        let ports: Vec<_> = edges.iter().map(|site| site.kubelet_port).collect();
        let tunnel =
            |replica: &Replica| Tunnel::start(&cluster, &replica.operator, Login::Certificate(&caller), &ports);
        let tunnels = replicas.each_ref().map(tunnel).map(Arc::new);

        let (boots, clocks) = Default::default();
        let mut stage = Self {
            scenario,
            boots,
            binaries,
            clocks,
            routers,
            tunnels,
            edges,
            agents,
            replicas,
            zone_host,
            consul,
            cluster,
        };
        if scenario.has_clock_jumps {
            // A killed process leaves libfaketime's files behind, and they stop a later process with the same ID.
            lab.run("mount -t tmpfs tmpfs /dev/shm");
            Target::processes().for_each(|target| stage.give_clock(target));
        }
        stage
    }

    fn give_clock(&mut self, target: Target) {
        let command = match target {
            Target::Operator(number) => &mut self.replicas[number].operator.command,
            Target::Agent(number) => &mut self.agents[number].command,
            Target::Edge(number) => &mut self.edges[number].edge.command,
            _ => unreachable!("{target:?} is not a process of Moorline"),
        };
        self.clocks.insert(target, Clock::give_to(command, self.cluster.plane.folder()));
        self.restart(target);
    }

    pub fn restart(&mut self, target: Target) {
        match target {
            Target::Operator(number) => self.replicas[number].operator.relaunch(),
            Target::Agent(number) => self.agents[number].relaunch(),
            Target::Edge(number) => self.edges[number].edge.restart(),
            _ => unreachable!("{target:?} is not a process of Moorline"),
        }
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
