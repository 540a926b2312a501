//! Random changes to the cluster. Names come from small sets, so that they are used again and again.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;
use serde_json::{Value, json};
use support::cluster::Cluster;

use super::{
    scenario::Backend,
    site::SITE_LABEL,
    stage::{BUILT_IN_ZONE, CONSUL_ZONE, EDGE_LABEL, EXTERNAL_ZONE, MACHINES, Stage},
};

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SECRETS: &str = "/api/v1/namespaces/default/secrets";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const BINDINGS: &str = "/apis/moorline.dev/v1alpha1/namespaces/default/dnsbindings";
pub const FLANNEL: &str = "flannel.alpha.coreos.com";
/// Bindings whose names start like this are changed, but always have something to publish.
pub const KEPT: &str = "kept-";

const PAUSE: Duration = Duration::from_millis(40);
/// Nodes with no machine, which are announced as flannel would.
const PHANTOM_NODES: u8 = 8;

/// Only pods on `node` ever refer to the Secrets whose names start like this.
pub fn secret_prefix(node: &str) -> String {
    format!("secret-{node}-")
}

/// No random choice depends on a response, so a seed always asks for the same changes.
pub struct Churn {
    random: Rng,
    /// How many changes the API server has accepted.
    pub accepted: u32,
}

impl Churn {
    pub fn new(random: Rng) -> Self {
        Self { random, accepted: 0 }
    }

    pub fn populate(&mut self, stage: &Stage) {
        (0..MACHINES.len()).for_each(|number| self.register(stage, number));
        (0..150).for_each(|_| self.change(stage));
        self.accepted = 0;
    }

    pub fn step(&mut self, stage: &Stage) {
        self.change(stage);
        std::thread::sleep(PAUSE);
    }

    fn change(&mut self, stage: &Stage) {
        let cluster = &stage.cluster;
        match self.random.u8(..100) {
            0 => self.replace_machines_node(stage),
            1..15 => self.phantom(stage),
            15..27 => self.node_state(cluster),
            27..42 => self.pod(cluster),
            42..57 => self.pods_object(cluster),
            57..67 => self.service(cluster),
            67..75 => self.slice(cluster),
            _ => self.binding(cluster),
        }
    }

    /// Returns whether the request was accepted. The API server may be down, or the object may not exist.
    fn send(&mut self, cluster: &Cluster, method: &str, path: &str, body: &Value) -> bool {
        match cluster.request(method, path, body) {
            Err((400 | 422, message)) => panic!("{method} {path} {body}: {message}"),
            answer => answer.inspect(|_| self.accepted += 1).is_ok(),
        }
    }

    fn remove(&mut self, cluster: &Cluster, collection: &str, name: &str) {
        self.send(cluster, "DELETE", &format!("{collection}/{name}?gracePeriodSeconds=0"), &Value::Null);
    }

    /// Makes the object, or merges it into the one that is there.
    fn put(&mut self, cluster: &Cluster, collection: &str, name: &str, mut object: Value) {
        object["metadata"]["name"] = name.into();
        if !self.send(cluster, "PATCH", &format!("{collection}/{name}"), &object) {
            self.send(cluster, "POST", collection, &object);
        }
    }

    fn put_or_remove(&mut self, cluster: &Cluster, collection: &str, name: &str, object: Value) {
        match self.random.u8(..4) {
            0 => self.remove(cluster, collection, name),
            _ => self.put(cluster, collection, name, object),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn numbered(&mut self, prefix: &str, count: u8) -> String {
        format!("{prefix}{}", self.random.u8(..count))
    }

    fn any_node(&mut self) -> String {
        if self.random.bool() { self.pick(&MACHINES).into() } else { self.numbered("phantom-", PHANTOM_NODES) }
    }

    fn register(&mut self, stage: &Stage, number: usize) {
        let machine = &stage.agents[number].machine;
        let mut node = json!({"metadata": {"name": machine.name}, "status": status_at(&machine.ipv4.to_string())});
        if let Some(site) = stage.edges.get(number) {
            node["metadata"]["labels"] = json!({EDGE_LABEL: "", SITE_LABEL: "shop"});
            node["status"]["daemonEndpoints"] = json!({"kubeletEndpoint": {"Port": site.kubelet_port}});
        }
        self.send(&stage.cluster, "POST", NODES, &node);
    }

    /// The last machine's Node stays, so that there is always one.
    fn replace_machines_node(&mut self, stage: &Stage) {
        let number = self.random.usize(..MACHINES.len() - 1);
        self.remove(&stage.cluster, NODES, MACHINES[number]);
        self.register(stage, number);
    }

    /// Leaves only the Nodes that have a machine, and makes them Ready.
    pub fn leave_only_healthy_nodes(&mut self, stage: &Stage) {
        MACHINES.into_iter().for_each(|name| stage.cluster.report_node(name, "True"));
        (0..PHANTOM_NODES).for_each(|number| self.remove(&stage.cluster, NODES, &format!("phantom-{number}")));
    }

    fn phantom(&mut self, Stage { cluster, scenario, .. }: &Stage) {
        let (number, variant) = (self.random.u8(..PHANTOM_NODES), self.random.u8(..10));
        let (name, address) = (format!("phantom-{number}"), format!("192.0.2.1{number}{variant}"));
        let data = match scenario.backend {
            Backend::Vxlan => json!({"VNI": 1, "VtepMAC": format!("02:aa:00:00:0{number}:0{variant}")}),
            Backend::HostGw => Value::Null,
            Backend::Wireguard => {
                json!({"PublicKey": BASE64_STANDARD.encode([10 * number + variant + 1; 32]), "Port": 51820})
            }
        };
        let mut annotations = json!({
            format!("{FLANNEL}/kube-subnet-manager"): "true",
            format!("{FLANNEL}/backend-type"): scenario.backend.name(),
        });
        for family in scenario.families {
            let [address_key, data_key] = family.annotations().map(|key| format!("{FLANNEL}/{key}"));
            annotations[address_key] = family.pick(address.clone(), format!("2001:db8::1{number}{variant}")).into();
            annotations[data_key] = data.to_string().into();
        }
        let status = json!({"status": status_at(&address)});
        self.send(cluster, "PATCH", &format!("{NODES}/{name}/status"), &status);
        let node = json!({"metadata": {"annotations": annotations}, "status": status["status"]});
        self.put_or_remove(cluster, NODES, &name, node);
    }

    fn node_state(&mut self, cluster: &Cluster) {
        let (path, ready) = (format!("{NODES}/{}", self.any_node()), self.pick(&["True", "True", "False", "Unknown"]));
        let labels = json!({"metadata": {"labels": {"site": self.numbered("site-", 2)}}});
        self.send(cluster, "PATCH", &path, &labels);
        // A merge patch replaces the list, so the agent's condition is carried over.
        let Ok(mut node) = cluster.request("GET", &path, &Value::Null) else { return };
        let conditions = node["status"]["conditions"].as_array_mut().into_iter().flatten();
        conditions.filter(|found| found["type"] == "Ready").for_each(|found| found["status"] = ready.into());
        self.send(cluster, "PUT", &format!("{path}/status"), &node);
    }

    /// A name moves from node to node, as a StatefulSet's may.
    fn pod(&mut self, cluster: &Cluster) {
        let (name, node) = (self.numbered("pod-", 10), self.pick(&MACHINES));
        let volumes = json!([
            {"name": "secret", "secret": {"secretName": self.numbered(&secret_prefix(node), 3)}},
            {"name": "settings", "configMap": {"name": self.numbered("settings-", 4)}},
        ]);
        // Without a tag the pull policy would be Always, which an offline node changes.
        let containers = json!([{"name": "main", "image": "example.com/app:1"}]);
        let spec = json!({"nodeName": node, "containers": containers, "volumes": volumes, "automountServiceAccountToken": false});
        self.remove(cluster, PODS, &name);
        if self.random.u8(..5) > 0 {
            self.send(cluster, "POST", PODS, &json!({"metadata": {"name": name}, "spec": spec}));
        }
    }

    fn pods_object(&mut self, cluster: &Cluster) {
        let (data, node) = (json!({"key": self.random.u32(..).to_string()}), self.pick(&MACHINES));
        let (collection, name, object) = match self.random.u8(..3) {
            0 => (CONFIG_MAPS, self.numbered("settings-", 4), json!({"data": data})),
            _ => (SECRETS, self.numbered(&secret_prefix(node), 3), json!({"stringData": data})),
        };
        self.put_or_remove(cluster, collection, &name, object);
    }

    fn service(&mut self, cluster: &Cluster) {
        let number = self.random.u8(..6);
        let mut spec = json!({"ports": [{"name": "http", "port": 80}]});
        match number {
            0 | 1 => spec["clusterIP"] = "None".into(),
            _ => spec["type"] = self.pick(&["ClusterIP", "NodePort", "NodePort"]).into(),
        }
        let service = json!({"metadata": {"labels": {"edge": self.pick(&["yes", "yes", "no"])}}, "spec": spec});
        self.put_or_remove(cluster, SERVICES, &format!("service-{number}"), service);
    }

    fn slice(&mut self, cluster: &Cluster) {
        let service = self.numbered("service-", 6);
        let endpoint = |number| {
            let address = format!("10.244.{number}.{}", self.random.u8(2..9));
            json!({"addresses": [address], "conditions": {"ready": self.random.u8(..4) > 0}})
        };
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": 80}],
            "endpoints": (0..3).map(endpoint).collect::<Vec<_>>(),
        });
        let name = self.numbered(&format!("{service}-"), 2);
        self.put_or_remove(cluster, SLICES, &name, slice);
    }

    fn binding(&mut self, cluster: &Cluster) {
        let (prefix, count) = self.pick(&[(KEPT, 4), ("stranger-", 3), ("name-", 8), ("name-", 8)]);
        let name = self.numbered(prefix, count);
        let (mut label, site) = (name.clone(), json!({"matchLabels": {"site": self.numbered("site-", 2)}}));
        // In a merge patch, the nulls remove the previous source.
        let mut source = json!({"targets": null, "nodes": null, "service": null});
        match self.random.u8(..if prefix == "name-" { 8 } else { 3 }) {
            0 => source["targets"] = json!([self.numbered("198.51.100.", 9), self.numbered("2001:db8::1", 9)]),
            1 => source["targets"] = json!([format!("host-{}.example.net", self.random.u8(..3))]),
            2 => source["nodes"] = json!({"selector": null}),
            3 => source["nodes"] = json!({"selector": site}),
            4 => (source["nodes"], label) = (json!({"selector": site}), format!("{name}-{{node}}")),
            _ => source["service"] = json!({"name": self.numbered("service-", 6)}),
        }
        let names = [BUILT_IN_ZONE, EXTERNAL_ZONE, CONSUL_ZONE].map(|zone| format!("{label}.{zone}"));
        let spec = json!({"names": names, "source": source});
        let binding = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsBinding", "spec": spec});
        match prefix {
            KEPT => self.put(cluster, BINDINGS, &name, binding),
            _ => self.put_or_remove(cluster, BINDINGS, &name, binding),
        }
    }
}

fn status_at(address: &str) -> Value {
    json!({"addresses": [{"type": "InternalIP", "address": address}], "conditions": [{"type": "Ready", "status": "True"}]})
}
