//! What each place really holds, in the words of the model.

use std::{net::SocketAddr, path::Path};

use hickory_proto::rr::RecordType;
use serde_json::Value;
use support::{
    TOKIO,
    cluster::{client_for, items, text},
    dns,
    edge::Edge,
    servers::consul,
};

use super::{
    Facts,
    model::{COPIED, object_fact},
    scenario::{Backend, Scenario},
};
use crate::lab::Machine;

/// Every record but those of the zone itself, as name without the zone, type and value.
pub fn zone(server: SocketAddr, zone: &str) -> Result<Facts, String> {
    let answer = dns::try_query(server, zone, "AXFR").map_err(|error| error.to_string())?;
    if answer.status() != "NOERROR" {
        return Err(answer.status());
    }
    let records = answer.0.answers.iter().filter(|r| !matches!(r.record_type(), RecordType::SOA | RecordType::NS));
    let facts = records
        .map(|each| record(zone, &each.name.to_ascii(), &each.record_type().to_string(), &each.data.to_string()));
    Ok(facts.filter(|fact| !fact.starts_with("ns A ")).collect())
}

/// One record, however its provider spells it.
pub fn record(zone: &str, name: &str, type_: &str, value: &str) -> String {
    let absolute = |name: &str| format!("{}.", name.trim_end_matches('.'));
    let value = match (type_, &value.split(' ').collect::<Vec<_>>()[..]) {
        ("SRV", [.., port, target]) => format!("{port} {}", absolute(target)),
        ("CNAME", _) => absolute(value),
        ("TXT", _) if value.contains("moorline") && !value.contains("owner=other") => "ours".into(),
        _ => value.trim_matches('"').into(),
    };
    format!("{} {type_} {value}", absolute(name)).replace(&format!(".{zone}."), "")
}

/// Every instance but Consul's own, as service, address and port. Each node is read in one piece.
pub fn catalog(server: SocketAddr) -> Result<Facts, String> {
    let get = |path: &str| consul::try_call(server, &format!("GET /v1/catalog/{path}?consistent"), &Value::Null);
    let mut facts = Facts::new();
    for node in items(&get("nodes")?).map(|node| text(&node["Node"])).filter(|node| *node != consul::AGENT) {
        for instance in get(&format!("node/{node}"))?["Services"].as_object().into_iter().flat_map(|all| all.values()) {
            let fact = format!("{} {} {}", text(&instance["Service"]), text(&instance["Address"]), instance["Port"]);
            if let Some(twin) = facts.replace(fact) {
                facts.insert(format!("{twin} twice"));
            }
        }
    }
    Ok(facts)
}

/// The routes to nodes' subnets, and the tunnels' addresses, neighbours and forwarding entries.
pub fn routes(machine: &Machine, scenario: Scenario) -> Result<Facts, String> {
    let show = |line: String| Ok::<Value, String>(serde_json::from_str(&machine.try_run(&line)?).unwrap_or_default());
    let fact = |word, entry: &Value, fields: &[&str]| {
        format!("{word} {}", fields.iter().map(|field| text(&entry[field])).collect::<Vec<_>>().join(" "))
    };
    let mut facts = Facts::new();
    for family in scenario.families {
        let ip = family.pick("ip -4 -json", "ip -6 -json");
        let is_to_a_peer =
            |route: &&Value| text(&route["dst"]).ends_with(family.pick("/24", "/64")) && route["gateway"].is_string();
        let routes = show(format!("{ip} route show root {}", family.pod_range()))?;
        facts.extend(items(&routes).filter(is_to_a_peer).map(|route| fact("route", route, &["dst", "gateway", "dev"])));
        let device = match scenario.backend {
            Backend::HostGw => continue,
            Backend::Vxlan => family.vxlan_device(),
            Backend::Wireguard => "moorline.wg",
        };
        let addresses = show(format!("{ip} address show {device}"))?;
        let global = items(&addresses[0]["addr_info"]).filter(|address| address["scope"] != "link");
        facts.extend(global.map(|address| fact("address", address, &["local"])));
        if scenario.backend == Backend::Vxlan {
            let neighbours = show(format!("{ip} neighbour show nud permanent dev {device}"))?;
            facts.extend(items(&neighbours).map(|entry| fact("neighbour", entry, &["dst", "lladdr"])));
            let forwards = show(format!("bridge -json fdb show dev {device}"))?;
            facts.extend(items(&forwards).map(|entry| fact("forward", entry, &["mac", "dst"])));
        }
    }
    Ok(facts)
}

/// What the local API lists for the kubelet.
pub fn copy(edge: &Edge) -> Result<Facts, String> {
    let (list, mut facts) = (lister(&edge.kubelet_kubeconfig()), Facts::new());
    for path in COPIED {
        facts.extend(list(path)?.iter().map(|object| object_fact(path, object)));
    }
    Ok(facts)
}

/// Lists a collection, given its path.
pub fn lister(kubeconfig: &Path) -> impl Fn(&str) -> Result<Vec<Value>, String> + use<> {
    let client = client_for(kubeconfig);
    move |path| {
        let request = http::Request::get(path).body(Vec::new()).unwrap();
        let list: Value = TOKIO.block_on(client.request(request)).map_err(|error| format!("{path}: {error}"))?;
        Ok(items(&list["items"]).cloned().collect())
    }
}
