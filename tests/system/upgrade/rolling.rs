//! A rolling upgrade from a released binary, with traffic flowing. `make upgrade-test` runs it.

use std::{env, net::SocketAddr, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, items, text},
    dns,
    operator::Operator,
    programs, project_path,
    servers::nameserver::Nameserver,
    wait,
};

use super::{
    RELEASE_SOURCE, agent_kubeconfig,
    daemons::{Binary, EdgeNode},
    install,
    traffic::Probe,
};
use crate::{
    lab::{self, Lab},
    network::{
        agent::{Agent, Disk},
        pod::Pod,
    },
};

const RELEASE_BINARY: &str = "MOORLINE_RELEASE_BINARY";
const SECRET: &str = "/api/v1/namespaces/default/secrets/safe";
const OBJECTS: &str = r#"
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Secret, metadata: {name: safe}, stringData: {code: first}}
  - {apiVersion: moorline.dev/v1alpha1, kind: EdgeSync, metadata: {name: shops}}
  - {apiVersion: moorline.dev/v1alpha1, kind: SubnetPool, metadata: {name: all}, spec: {cidrs: [10.80.0.0/16, "fd00:80::/48"]}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: shops}
    spec:
      names: [shops.moorline.internal, shops.example.com, "{node}.example.com"]
      source: {nodes: {selector: {matchLabels: {site: shop}}}}
"#;
const SHOP_ADDRESSES: [&str; 2] = ["192.0.2.11", "192.0.2.12"];

struct Node {
    agent: Agent,
    binary: Binary,
    pod: Pod,
}

struct Deployment<'a> {
    replicas: Vec<(Operator, Binary)>,
    nodes: Vec<Node>,
    edges: Vec<(EdgeNode, Binary)>,
    bind: Nameserver,
    cluster: Cluster,
    lab: &'a Lab,
    release: PathBuf,
}

#[test]
#[ignore = "it needs a released binary; run `make upgrade-test`"]
fn a_rolling_upgrade_loses_no_packet_record_or_copy() {
    lab::run(|lab| {
        let mut deployment = Deployment::on_the_release(lab);
        let [here, there] = [0, 1].map(|index| &deployment.nodes[index].pod);
        let streams = [here.stream_to(there), there.stream_to(here)];
        let (serial, records, subnets) = (deployment.bind.serial(), deployment.bind.records(), deployment.subnets());
        let in_bind = probe_name(deployment.bind.address, "shops.example.com");
        let built_in: Vec<_> = deployment
            .replicas
            .iter()
            .map(|(operator, _)| probe_name(operator.dns, "shops.moorline.internal"))
            .collect();
        let copies: Vec<_> = deployment.edges.iter().map(|(edge, _)| probe_copy(edge)).collect();

        install(&deployment.cluster, &project_path(""));
        for (index, probe) in built_in.iter().enumerate() {
            deployment.upgrade_replica(index, probe);
            deployment.assert_changes_are_followed(&format!("after-replica-{index}"));
        }
        for (index, probe) in copies.iter().enumerate() {
            deployment.upgrade_agent(index);
            deployment.upgrade_edge(index, probe);
        }
        deployment.assert_changes_are_followed("after-all");

        streams.into_iter().for_each(|stream| stream.assert_nothing_was_lost());
        built_in.into_iter().chain(copies).chain([in_bind]).for_each(Probe::assert_never_failed);
        assert_eq!(
            (deployment.bind.serial(), deployment.bind.records(), deployment.subnets()),
            (serial, records, subnets)
        );
        deployment.wait_for_a_clean_status();
    });
}

fn probe_name(server: SocketAddr, name: &'static str) -> Probe {
    Probe::start(&format!("{name} at {server}"), move || {
        let answer = dns::try_query(server, name, "A").map_err(|error| error.to_string())?;
        if answer.values() == SHOP_ADDRESSES { Ok(()) } else { Err(answer.to_string()) }
    })
}

/// The probe keeps the kubeconfig that the release wrote, as a running kubelet does.
fn probe_copy(edge: &EdgeNode) -> Probe {
    let local = edge.as_kubelet();
    Probe::start("an edge node's copy", move || {
        let list = local.get("/api/v1/secrets").map_err(|code| format!("the status {code}"))?;
        let names: Vec<_> = items(&list["items"]).map(|secret| text(&secret["metadata"]["name"])).collect();
        if names == ["safe"] { Ok(()) } else { Err(list.to_string()) }
    })
}

impl<'a> Deployment<'a> {
    fn on_the_release(lab: &'a Lab) -> Self {
        let [release, source] = [RELEASE_BINARY, RELEASE_SOURCE].map(|name| {
            PathBuf::from(env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; run `make upgrade-test`")))
        });
        let (cluster, bind) = (Cluster::bare(&lab.options()), Nameserver::bind(true, ""));
        install(&cluster, &source);
        cluster.add_namespace("default");
        cluster.apply(OBJECTS);
        let mut spec = bind.spec(&cluster);
        spec["namespaceSelector"] = json!({});
        let provider = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsProvider", "metadata": {"name": "corp"}, "spec": spec});
        cluster.create(&format!("{API}/dnsproviders"), &provider);

        let mut deployment =
            Self { replicas: Vec::new(), nodes: Vec::new(), edges: Vec::new(), bind, cluster, lab, release };
        for name in ["operator-0", "operator-1"] {
            let binary = Binary::new(&deployment.cluster, name, &deployment.release);
            // With agents enabled, the operator's admission policy applies to them.
            let flags = ["--agent-enabled", "--agent-image=example.com/moorline"];
            let operator = programs::with_binary(&binary.0, || Operator::start(&deployment.cluster, &flags));
            binary.assert_is_run_by(&operator.process);
            deployment.replicas.push((operator, binary));
        }
        for name in ["shop-1", "shop-2"] {
            deployment.add_node(name, &json!({"site": "shop", "node-role.kubernetes.io/edge": ""}));
            deployment.add_edge(name);
        }
        deployment.nodes[1].pod.assert_reaches(&deployment.nodes[0].pod);
        dns::wait_for(deployment.bind.address, "shops.example.com", "A", &SHOP_ADDRESSES);
        deployment.wait_for_the_names();
        deployment
    }

    /// The node runs the released agent.
    fn add_node(&mut self, name: &str, labels: &Value) {
        let (cluster, machine) = (&self.cluster, self.lab.machine(name));
        cluster.add_node(name, &machine.ipv4.to_string(), &json!({"metadata": {"labels": labels}}));
        let binary = Binary::new(cluster, &format!("agent-{name}"), &self.release);
        let (disk, kubeconfig) = (Disk::of(cluster, &machine), agent_kubeconfig(cluster, name));
        let agent = programs::with_binary(&binary.0, || Agent::launch(&machine, disk, &kubeconfig, &[]));
        agent.wait_until_ready();
        binary.assert_is_run_by(&agent.process);
        let pod = Pod::plug_in(self.lab, &machine, &agent.disk);
        self.nodes.push(Node { agent, binary, pod });
    }

    /// Starts the released edge daemon on the node that was added last.
    fn add_edge(&mut self, name: &str) {
        let containers = json!([{"name": "main", "image": "example.com/till"}]);
        let spec = json!({"nodeName": name, "containers": containers, "imagePullSecrets": [{"name": "safe"}]});
        self.cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": name}, "spec": spec}));
        let binary = Binary::new(&self.cluster, &format!("edge-{name}"), &self.release);
        let hubs: Vec<_> = self.replicas.iter().map(|(operator, _)| operator).collect();
        let edge = EdgeNode::start(&self.cluster, &self.nodes.last().unwrap().agent.machine, &binary, &hubs);
        binary.assert_is_run_by(&edge.process);
        edge.wait_for(SECRET, "/metadata/name", &json!("safe"));
        self.edges.push((edge, binary));
    }

    fn subnets(&self) -> [Value; 2] {
        ["shop-1", "shop-2"]
            .map(|node| self.cluster.get(&format!("{API}/subnetleases/{node}"))["status"]["subnets"].take())
    }

    /// A Service sends a replica no query from its stop until it is ready again.
    fn upgrade_replica(&mut self, index: usize, queries: &Probe) {
        let ((operator, binary), _out_of_rotation) = (&mut self.replicas[index], queries.pause());
        binary.upgrade();
        operator.relaunch();
        operator.wait_until_ready();
        binary.assert_is_run_by(&operator.process);
    }

    fn upgrade_agent(&mut self, index: usize) {
        let Node { agent, binary, .. } = &mut self.nodes[index];
        binary.upgrade();
        agent.relaunch();
        agent.wait_until_ready();
        binary.assert_is_run_by(&agent.process);
    }

    /// With the uplink down, only the release's store can be the source of what is served.
    fn upgrade_edge(&mut self, index: usize, reads: &Probe) {
        let (edge, binary) = &mut self.edges[index];
        edge.offline(|edge| {
            let _restarting = reads.pause();
            let before = edge.as_kubelet().get(SECRET).unwrap()["data"].take();
            binary.upgrade();
            edge.relaunch();
            binary.assert_is_run_by(&edge.process);
            assert_eq!(edge.as_kubelet().get(SECRET).unwrap()["data"], before);
            assert!(!edge.process.log().contains("in sync with the hub"), "the node was not offline");
        });
    }

    /// A node joins with a released agent and is routed by all, and a changed Secret reaches the edge nodes.
    fn assert_changes_are_followed(&mut self, name: &str) {
        self.add_node(name, &json!({}));
        let (newcomer, others) = self.nodes.split_last().unwrap();
        others.iter().for_each(|node| node.pod.assert_reaches(&newcomer.pod));

        let code = json!(BASE64_STANDARD.encode(name));
        self.cluster.patch(SECRET, &json!({"data": {"code": code}}));
        // With no hub a node would still fetch its Secrets itself, but no Service.
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        self.cluster.create("/api/v1/namespaces/default/services", &service);
        for (edge, _) in &self.edges {
            edge.wait_for(SECRET, "/data/code", &code);
            edge.wait_for(&format!("/api/v1/namespaces/default/services/{name}"), "/metadata/name", &json!(name));
        }
        self.cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "InSync", "True/InSync");
    }

    fn wait_for_the_names(&self) {
        self.cluster.wait_for_condition(&format!("{API}/namespaces/default/dnsbindings/shops"), "Ready", "True");
        for (operator, _) in &self.replicas {
            dns::wait_for(operator.dns, "shops.moorline.internal", "A", &SHOP_ADDRESSES);
        }
        self.cluster.settled_writes();
    }

    /// The nodes that joined meanwhile still run the released agent, and must not show as broken.
    fn wait_for_a_clean_status(&self) {
        let problems = || {
            let mut status = programs::moorline();
            let output =
                status.args(["status", "-o", "json", "--kubeconfig"]).arg(&self.cluster.admin_kubeconfig).output();
            let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
            // No controller is here to run the agents' DaemonSet, which the MoorlineConfig waits for.
            items(&report["problems"])
                .filter(|problem| problem["kind"] != "MoorlineConfig")
                .cloned()
                .collect::<Vec<_>>()
        };
        wait::until_eq("the problems in `moorline status`", problems, Vec::<Value>::new());
    }
}
