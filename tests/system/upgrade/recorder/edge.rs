//! Records an edge node's sessions with the hub, and its state folder after an outage.

use serde_json::{Value, json};
use support::{
    cluster::Cluster,
    edge::Edge,
    link::State,
    operator::Operator,
    recording::{
        NODE, Release,
        frames::{Sender, ToNode},
        local_api::LocalApi,
        outputs,
    },
    wait,
};

use super::tap::Tap;

const TILL: &str = "/api/v1/namespaces/default/pods/till";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

pub struct Recorder {
    edge: Edge,
    tap: Tap,
    local: LocalApi,
}

fn running_at(address: &str) -> Value {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}})
}

impl Recorder {
    pub fn start(cluster: &Cluster, operator: &mut Operator) -> Self {
        cluster.patch(&format!("{TILL}/status"), &running_at("10.80.2.5"));
        let tap = Tap::to(cluster, operator.hub);
        operator.hub = tap.address;
        let edge = Edge::start(cluster, operator, NODE);
        Self { local: LocalApi::new(&edge.kubelet_kubeconfig()), edge, tap }
    }

    /// The first session has a full sync, a delta, a deletion and a heartbeat. The second makes up for one change.
    pub fn record_sessions(&mut self, release: &Release, cluster: &Cluster) {
        self.set_price(cluster, "2");
        self.wait_for_price("2");
        cluster.delete(&format!("{CONFIG_MAPS}/passing"));
        wait::until_eq("the deletion", || self.local.get(&format!("{CONFIG_MAPS}/passing")), Err(404));
        self.save_session(release, "first");

        self.edge.hub_link.set(State::Cut);
        self.edge.api_link.set(State::Cut);
        self.edge.process.wait_for_log("lost the hub");
        self.set_price(cluster, "3");
        self.edge.hub_link.set(State::Up);
        self.wait_for_price("3");
        self.save_session(release, "resumed");
        release.write("edge/synced.json", format!("{:#}\n", Value::Object(self.local.objects())));
    }

    fn set_price(&self, cluster: &Cluster, price: &str) {
        cluster.patch(&format!("{CONFIG_MAPS}/prices"), &json!({"data": {"tea": price}}));
    }

    fn wait_for_price(&self, price: &str) {
        let served = || self.local.get(&format!("{CONFIG_MAPS}/prices")).unwrap_or_default()["data"]["tea"].take();
        wait::until_eq("the price", served, price);
    }

    fn save_session(&self, release: &Release, name: &str) {
        let session = wait::until_ok("an answered heartbeat", || {
            let session = self.tap.last_session();
            let is_at_rest =
                session.last().is_some_and(|(sender, frame)| *sender == Sender::Hub && frame.is_heartbeat());
            if is_at_rest { Ok(session) } else { Err(session.len()) }
        });
        release.write_lines(&format!("edge/{name}.frames"), session.iter().map(|(sender, frame)| frame.line(*sender)));
    }

    /// The kubelet reports while the node is cut off, so that the store holds more than the cluster's objects.
    pub fn record_store(&mut self, release: &Release) {
        self.edge.set_uplink(State::Cut);
        self.local.request("PATCH", &format!("{TILL}/status"), &running_at("10.80.2.6")).unwrap();
        let volumes = json!({"status": {"volumesInUse": ["kubernetes.io/csi/a"]}});
        self.local.request("PATCH", &format!("/api/v1/nodes/{NODE}/status"), &volumes).unwrap();
        let token = self.local.token(&self.local.get(TILL).unwrap()).unwrap();
        let served = json!({"objects": self.local.objects(), "routes": self.local.routes(), "token": token});
        release.write("edge/offline.json", format!("{served:#}\n"));
        release.write("surface/edge.metrics", outputs::metrics_page(self.edge.metrics));
        self.edge.process.kill();
        release.save_folder("edge/state", &self.edge.state_dir);
    }

    /// For a node that no EdgeSync selects any more.
    pub fn record_refusal(&mut self, release: &Release) {
        self.edge.hub_link.set(State::Up);
        self.edge.restart();
        let session = wait::until_ok("the refusal", || {
            let session = self.tap.last_session();
            let last = session.last().filter(|(sender, _)| *sender == Sender::Hub);
            let refusal = last.and_then(|(_, frame)| frame.decode::<ToNode>().refusal);
            if refusal.as_ref().is_some_and(|refusal| refusal.not_selected) { Ok(session) } else { Err(refusal) }
        });
        release.write_lines("edge/refused.frames", session.iter().map(|(sender, frame)| frame.line(*sender)));
    }
}
