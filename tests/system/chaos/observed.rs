//! What each place really holds, in the words of the model.

use std::{net::SocketAddr, path::Path};

use hickory_proto::rr::{RData, RecordType};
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
};
use crate::lab::Machine;

/// Every record but those of the zone itself, as name without the zone, type and value.
pub fn zone(server: SocketAddr, zone: &str) -> Result<Facts, String> {
    let answer = dns::try_query(server, zone, "AXFR").map_err(|error| error.to_string())?;
    if answer.status() != "NOERROR" {
        return Err(answer.status());
    }
    let records = answer.0.answers.iter().filter(|r| !matches!(r.record_type(), RecordType::SOA | RecordType::NS));
    let facts = records.map(|record| {
        let value = match &record.data {
            RData::SRV(srv) => format!("{} {}", srv.port, srv.target.to_ascii()),
            RData::TXT(txt) if txt.to_string().contains("moorline") && !txt.to_string().contains("owner=other") => {
                "ours".into()
            }
            data => data.to_string(),
        };
        format!("{} {} {value}", record.name.to_ascii(), record.record_type()).replace(&format!(".{zone}."), "")
    });
    Ok(facts.filter(|fact| !fact.starts_with("ns A ")).collect())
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

/// The tunnel's address, routes, neighbours and forwarding entries.
pub fn routes(machine: &Machine) -> Result<Facts, String> {
    let mut facts = Facts::new();
    for (line, word, fields) in [
        ("ip -4 -json route show", "route", ["dst", "gateway"]),
        ("ip -4 -json neighbour show", "neighbour", ["dst", "lladdr"]),
        ("bridge -json fdb show", "forward", ["mac", "dst"]),
    ] {
        let shown: Value =
            serde_json::from_str(&machine.try_run(&format!("{line} dev flannel.1"))?).unwrap_or_default();
        facts.extend(items(&shown).map(|entry| format!("{word} {}", fields.map(|key| text(&entry[key])).join(" "))));
    }
    let shown: Value =
        serde_json::from_str(&machine.try_run("ip -4 -json address show flannel.1")?).unwrap_or_default();
    facts.extend(items(&shown[0]["addr_info"]).map(|address| format!("address {}", text(&address["local"]))));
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
