//! The record sets of the emulated hosted zone that a DnsProvider's spec names, in Route 53's own XML.

use serde_json::Value;

use crate::{cluster::text, servers::http};

const HEADERS: &str = "Content-Type: application/xml";

fn call(spec: &Value, method: &str, body: &str) -> String {
    let server = text(&spec["route53"]["endpoint"]).trim_start_matches("http://").parse().unwrap();
    // As in AWS's own API, only the path of a change ends in a slash.
    let path = if method == "POST" { "rrset/" } else { "rrset" };
    let line = format!("{method} /2013-04-01{}/{path}", text(&spec["route53"]["hostedZoneID"]));
    http(server, &line, HEADERS, body).unwrap()
}

/// All but the zone's own, each on one line.
pub fn record_sets(spec: &Value) -> Vec<String> {
    let listing: String = call(spec, "GET", "").lines().map(str::trim).collect();
    let sets = listing.split("<ResourceRecordSet>").filter_map(|rest| rest.split_once("</ResourceRecordSet>"));
    let sets = sets.filter(|(set, _)| !set.contains("<Type>NS<") && !set.contains("<Type>SOA<"));
    sets.map(|(set, _)| format!("<ResourceRecordSet>{set}</ResourceRecordSet>")).collect()
}

pub fn load(spec: &Value, record_sets: &str) {
    let changes: String =
        record_sets.lines().map(|set| format!("<Change><Action>CREATE</Action>{set}</Change>")).collect();
    let root = "ChangeResourceRecordSetsRequest";
    let namespace = "https://route53.amazonaws.com/doc/2013-04-01/";
    let batch = format!("<ChangeBatch><Changes>{changes}</Changes></ChangeBatch>");
    call(spec, "POST", &format!("<{root} xmlns=\"{namespace}\">{batch}</{root}>"));
}
