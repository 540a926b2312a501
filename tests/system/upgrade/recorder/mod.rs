//! Runs a release against real servers, and keeps what it writes in `tests/fixtures/<version>/`.

mod edge;
mod surface;
mod tap;

use std::{env, fs, path::PathBuf};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    dns,
    operator::Operator,
    programs, project_path,
    recording::{BUILT_IN_ZONE, NODE, OPERATOR_FLAGS, Release, objects, outputs, route53},
    servers::{
        consul::{AGENT, Consul},
        moto::Moto,
        nameserver::Nameserver,
    },
    wait,
};

use super::{RELEASE_SOURCE, agent_kubeconfig, agent_state, install};
use crate::{
    lab::{self, Lab},
    network::agent::{self, Agent, Disk},
};

const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";

#[test]
#[ignore = "it adds a release's fixtures; see docs/compatibility.md"]
fn record_fixtures() {
    lab::run(|lab| {
        let version = String::from_utf8(programs::moorline().arg("--version").output().unwrap().stdout).unwrap();
        let release = Release::new(version.split_whitespace().last().unwrap());
        assert!(!release.path("").exists(), "{} has its fixtures, and they never change", release.version);
        let source = env::var_os(RELEASE_SOURCE).map_or_else(|| project_path(""), PathBuf::from);
        surface::record(&release, &source);

        let cluster = Cluster::bare(&lab.options());
        install(&cluster, &source);
        objects::install_dns_endpoint_crd(&cluster);
        cluster.add_namespace("default");
        let (bind, consul, moto) = (Nameserver::bind(true, "theirs A 203.0.113.1"), Consul::start(), Moto::start());
        let aws = moto.spec(&cluster);
        add_providers(&cluster, bind.spec(&cluster), consul.spec(&cluster), aws.clone());
        cluster.apply(include_str!("scene.yaml"));
        let mut operator = Operator::start(&cluster, OPERATOR_FLAGS);

        let _agents = record_agent(&release, lab, &cluster);
        let mut edge = edge::Recorder::start(&cluster, &mut operator);
        wait_for_bindings(&cluster);
        edge.record_sessions(&release, &cluster);

        cluster.settled_writes();
        release.write("surface/operator.metrics", outputs::metrics_page(operator.metrics));
        release.write("surface/outputs.json", format!("{:#}\n", outputs::json_outputs(&cluster.admin_kubeconfig)));
        release.write_lines("dns/builtin.zone", dns::query(operator.dns, BUILT_IN_ZONE, "AXFR").lines());
        record_zone(&release, &bind);
        record_catalog(&release, &consul);
        release.write_lines("dns/route53.xml", route53::record_sets(&aws));
        // A clean stop frees the leader's lease, as in a rolling update.
        operator.process.stop();
        release.write_lines(objects::FILE, objects::dump(&cluster));

        edge.record_store(&release);
        cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
        operator.relaunch();
        edge.record_refusal(&release);
    });
}

fn add_providers(cluster: &Cluster, mut corp: Value, mut consul: Value, aws: Value) {
    corp["adopt"] = json!({"owners": ["legacy"], "txtPrefix": "txt-", "wildcardReplacement": "any"});
    // BIND lacks the second zone, which gives `moorline plan` something to remark on.
    corp["zones"] = json!(["Example.COM.", "elsewhere.test"]);
    corp["resyncInterval"] = json!("1h30m");
    consul["consul"]["syncServices"] =
        json!({"selector": {"matchLabels": {"edge": "yes"}}, "nameTemplate": "{service}-{namespace}"});
    for (name, mut spec) in [("corp", corp), ("consul", consul), ("aws", aws)] {
        spec["namespaceSelector"] = json!({});
        let provider = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsProvider", "metadata": {"name": name}, "spec": spec});
        cluster.create(&format!("{API}/dnsproviders"), &provider);
    }
}

/// The node gets one peer of each kind: routed, unannounced, refused and deleted.
fn record_agent(release: &Release, lab: &Lab, cluster: &Cluster) -> [Agent; 2] {
    let lease = |node: &str| format!("{API}/subnetleases/{node}");
    let agents = [NODE, "shop-2"].map(|name| {
        let machine = lab.machine(name);
        let labels = json!({"site": "shop", EDGE_LABEL: ""});
        cluster.add_node(name, &machine.ipv4.to_string(), &json!({"metadata": {"labels": labels}}));
        let agent = Agent::launch(&machine, Disk::of(cluster, &machine), &agent_kubeconfig(cluster, name), &[]);
        agent.wait_until_ready();
        agent
    });
    let announced = json!({
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/public-ip": "192.0.2.102",
        "flannel.alpha.coreos.com/backend-data": r#"{"VNI":7,"VtepMAC":"02:aa:00:00:00:66"}"#,
    });
    let twin = json!({"metadata": {"annotations": announced}, "spec": {"podCIDRs": ["10.244.1.0/25"]}});
    for (name, address, extra, ready) in [
        ("silent", "192.0.2.101", json!({"spec": {"podCIDRs": ["10.244.1.0/24"]}}), "True"),
        ("twin", "192.0.2.102", twin, "False/Conflict"),
        ("gone", "192.0.2.105", json!({"spec": {"podCIDRs": ["10.244.2.0/24"]}}), "True"),
        ("poolless", "192.0.2.103", json!({}), "False/NoPool"),
        ("kept", "192.0.2.104", json!({"metadata": {"labels": {"site": "shop"}}}), "True"),
    ] {
        cluster.add_node(name, address, &extra);
        cluster.wait_for_condition(&lease(name), "Ready", ready);
    }
    cluster.settled_writes();
    cluster.kubectl("delete nodes kept gone");
    cluster.wait_for_condition(&lease("kept"), "Ready", "False/NodeMissing");
    cluster.settled_writes();

    let Agent { machine, disk, .. } = &agents[0];
    wait::until("the routes to shop-2", || agent_state::kernel_state(machine).concat().contains("2001:db8::12"));
    // The agent saves a peer a moment after it has added the routes.
    wait::until("shop-2 to be saved", || {
        fs::read_to_string(disk.state_dir.join("state.jsonl")).unwrap().contains("2001:db8::12")
    });
    release.save_folder("agent/state", &disk.state_dir);
    release.write_lines("agent/kernel.txt", agent_state::kernel_state(machine));
    release.write("agent/subnet.env", fs::read(&disk.subnet_file).unwrap());
    release.write("agent/cni.conflist", fs::read(disk.cni_list()).unwrap());
    release.write("surface/agent.metrics", machine.enter(|| outputs::metrics_page(agent::METRICS)));
    agents
}

fn wait_for_bindings(cluster: &Cluster) {
    for binding in cluster.list(&format!("{API}/dnsbindings")) {
        let ready = if text(&binding["metadata"]["name"]).starts_with("bad-") { "False" } else { "True" };
        cluster.wait_for_condition(&objects::path(&binding), "Ready", ready);
    }
    let frozen = format!("{API}/namespaces/default/dnsbindings/frozen");
    cluster.patch(&frozen, &json!({"spec": {"suspend": true}}));
    cluster.wait_for_condition(&frozen, "Ready", "True/Suspended");
}

/// As lines of a zone file, without those that every test zone starts with.
fn record_zone(release: &Release, bind: &Nameserver) {
    let records = bind.records().into_iter().filter(|line| !line.contains("\tNS\t") && !line.starts_with("ns."));
    let quoted = records.map(|line| match line.split_once("\tTXT\t") {
        Some((start, value)) => format!("{start}\tTXT\t\"{value}\""),
        None => line,
    });
    release.write_lines("dns/bind.zone", quoted);
}

fn record_catalog(release: &Release, consul: &Consul) {
    let node = consul.nodes().into_iter().find(|node| node != AGENT).unwrap();
    let catalog = consul.call(&format!("GET /v1/catalog/node/{node}"), &Value::Null);
    release.write("dns/consul.json", format!("{catalog:#}\n"));
}
