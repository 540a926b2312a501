//! A cluster and its DNS servers as a release left them, with the present CRDs and RBAC.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    ports, programs,
    recording::{Release, objects, route53},
    servers::{consul::Consul, moto::Moto, nameserver::Nameserver},
};

pub const LEADER_ADDRESS: &str = "moorline.dev/leader-address";

/// The release's objects, as if it had stopped a moment ago on this machine.
pub fn recorded_objects(release: &Release) -> Vec<Value> {
    let mut objects = release.json_lines(objects::FILE);
    for object in &mut objects {
        if let Some(address) = object["metadata"].get_mut("annotations").and_then(|all| all.get_mut(LEADER_ADDRESS)) {
            *address = ports::reserve().to_string().into();
        }
        if let Some(since) = object.pointer_mut("/status/nodeMissingSince") {
            *since = k8s_openapi::jiff::Timestamp::now().strftime("%FT%TZ").to_string().into();
        }
    }
    objects
}

pub struct Restored {
    pub cluster: Cluster,
    pub objects: Vec<Value>,
    pub bind: Nameserver,
    pub consul: Consul,
    pub moto: Moto,
    /// The spec of the Route 53 provider.
    pub aws: Value,
}

impl Restored {
    /// For `if !Restored::can_run() { return; }`.
    #[track_caller]
    pub fn can_run() -> bool {
        programs::needs(&["named", "consul", "moto_server"])
    }

    pub fn start(release: &Release) -> Self {
        let (cluster, consul, moto) = (Cluster::start(), Consul::start(), Moto::start());
        let bind = Nameserver::bind(true, &release.text("dns/bind.zone"));
        let aws = moto.spec(&cluster);
        route53::load(&aws, &release.text("dns/route53.xml"));
        let catalog = release.json("dns/consul.json");
        for instance in catalog["Services"].as_object().unwrap().values() {
            let node = &catalog["Node"];
            let entry = json!({"Node": node["Node"], "Address": node["Address"], "NodeMeta": node["Meta"], "Service": instance});
            consul.call("PUT /v1/catalog/register", &entry);
        }

        // The providers must lead to this test's servers.
        let servers = [("corp", "rfc2136", bind.spec(&cluster)), ("consul", "consul", consul.spec(&cluster))];
        let mut objects = recorded_objects(release);
        for (name, field, spec) in servers.into_iter().chain([("aws", "route53", aws.clone())]) {
            let is_it =
                |object: &&mut Value| object["kind"] == "DnsProvider" && text(&object["metadata"]["name"]) == name;
            json_patch::merge(&mut objects.iter_mut().find(is_it).unwrap()["spec"][field], &spec[field]);
        }
        objects::load(&cluster, &objects);
        Self { cluster, objects, bind, consul, moto, aws }
    }
}
