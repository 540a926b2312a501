//! One name that two clusters feed, on one BIND.

use serde_json::{Value, json};
use support::{cluster::Cluster, operator::Operator, programs, servers::nameserver::Nameserver, wait};

use super::{ONLY_DNS, bind, edit, provide, ready, ready_saying, remove, throughout};

const NAME: &str = "www.example.com";

fn shared(targets: &[&str], ttl: u32) -> Value {
    json!({"names": [NAME], "ttl": ttl, "sharedAcrossClusters": true, "source": {"targets": targets}})
}

#[test]
fn each_cluster_adds_and_removes_only_its_own_addresses() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (server, east, west) = (Nameserver::bind(true, ""), &Cluster::start(), &Cluster::start());
    let untouched = server.records();
    let _operators = [(east, "--dns-owner-id=east"), (west, "--dns-owner-id=west")]
        .map(|(cluster, id)| Operator::start(cluster, &[ONLY_DNS, id]));
    let provider = provide(east, "corp", server.spec(east));
    provide(west, "corp", server.spec(west));
    let shows = |expected: &[&str]| assert_eq!(server.values(NAME, "A"), expected);

    // Both bindings and both providers must consent.
    let path = bind(east, "www", json!({"names": [NAME], "source": {"targets": ["192.0.2.1"]}}));
    ready(east, &path, "True");
    bind(west, "www", shared(&["198.51.100.1"], 60));
    ready_saying(west, &path, "False/Conflict", "add that ID to the DnsProvider's shareWith");
    edit(west, &provider, json!({"shareWith": ["east"]}));
    ready_saying(west, &path, "False/Conflict", "in that cluster's binding too");
    edit(east, &path, shared(&["192.0.2.1"], 30));
    ready_saying(west, &path, "False/Conflict", "add \"west\" to shareWith");
    shows(&["192.0.2.1"]);
    edit(east, &provider, json!({"shareWith": ["west"]}));
    ready(west, &path, "True");
    shows(&["192.0.2.1", "198.51.100.1"]);

    // Each keeps one address all along, while both change another as fast as they can.
    let has_both =
        || ["192.0.2.1", "198.51.100.1"].iter().all(|kept| server.values(NAME, "A").contains(&(*kept).into()));
    throughout("neither cluster removed the other's address", has_both, || {
        std::thread::scope(|scope| {
            for (cluster, network, ttl) in [(east, "192.0.2", 30), (west, "198.51.100", 60)] {
                let path = &path;
                scope.spawn(move || {
                    for host in 10..=40 {
                        edit(cluster, path, shared(&[&format!("{network}.1"), &format!("{network}.{host}")], ttl));
                    }
                    ready(cluster, path, "True");
                });
            }
        });
    });
    shows(&["192.0.2.1", "192.0.2.40", "198.51.100.1", "198.51.100.40"]);

    // An address that both have stays until both have dropped it. Their different TTLs cause no change at rest.
    for (cluster, ttl) in [(east, 30), (west, 60)] {
        edit(cluster, &path, shared(&["203.0.113.1"], ttl));
        edit(cluster, &provider, json!({"resyncInterval": "1s"}));
        ready(cluster, &path, "True");
    }
    wait::until_eq("the addresses", || server.values(NAME, "A"), ["203.0.113.1"]);
    let serial = server.serial();
    east.settled_writes();
    assert_eq!(server.serial(), serial);
    remove(east, &path);
    shows(&["203.0.113.1"]);
    remove(west, &path);
    assert_eq!(server.records(), untouched);

    let builtin = bind(
        east,
        "builtin",
        json!({"names": ["a.moorline.internal"], "sharedAcrossClusters": true, "source": {"targets": ["192.0.2.1"]}}),
    );
    ready_saying(east, &builtin, "False/NotAllowed", "no conditional writes");
}
