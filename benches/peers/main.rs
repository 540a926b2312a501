//! `make bench`: the release binary beside its peers, on a real API server. docs/performance.md gives the method.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "unwinding is what cleans up")]

mod allocation;
mod dns;
mod growth;
mod hickory;
mod hub;
mod hub_client;
mod load;
mod measure;
mod offline;
mod queries;
mod routes;
mod scale;
mod site;
mod tenants;
mod uplink;
mod watcher;
mod wireguard;

use measure::Table;

type Workload = (&'static str, fn(&mut Table));

const WORKLOADS: [Workload; 15] = [
    ("allocation", allocation::run),
    ("routes", routes::run),
    ("wireguard", wireguard::run),
    ("direct", wireguard::run_direct),
    ("dns-updates", dns::updates),
    ("dns-queries", queries::run),
    ("tenants", tenants::run),
    ("scale", scale::run),
    ("growth", growth::run),
    ("uplink", uplink::run),
    ("offline", offline::run),
    ("site", site::run),
    ("hub", hub::run),
    ("hub-large", hub::run_large),
    ("watcher", watcher::run),
];

fn main() {
    if std::env::var_os(watcher::CHILD).is_some() {
        return watcher::list_in_child();
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    // scripts/bench.sh runs `idle`.
    let names = [&WORKLOADS.map(|(name, _)| name)[..], &["idle"]].concat();
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the workloads are {names:?}");
    support::crowd::allow_many_open_files();
    let mut table = Table::default();
    for (name, run) in
        WORKLOADS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name))
    {
        eprintln!("== {name}");
        run(&mut table);
    }
    table.print();
}
