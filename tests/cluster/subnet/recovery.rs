use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::{API, Cluster, condition, text},
    operator::Operator,
    wait,
};

use super::{CLAIMS, add_pool, claims, join, lease, node, pool, wait_for_allocations, wait_until_holds};

const POOL: &str = "cidrs: [10.80.0.0/16]";

fn with_two_nodes() -> (Cluster, Operator) {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &["--controllers=subnet"]);
    add_pool(&cluster, "all", POOL);
    for (name, subnet) in [("a", "10.80.0.0/24"), ("b", "10.80.1.0/24")] {
        join(&cluster, name);
        wait_until_holds(&cluster, name, &[subnet]);
    }
    wait_for_allocations(&cluster, "all", 2);
    (cluster, operator)
}

#[test]
fn allocation_survives_the_deletion_of_the_pool_crd() {
    let (cluster, mut operator) = with_two_nodes();
    cluster.kubectl("delete crd subnetpools.moorline.dev --timeout=60s");
    join(&cluster, "c");
    wait_until_holds(&cluster, "c", &["10.80.2.0/24"]);

    operator.relaunch();
    join(&cluster, "d");
    wait::until("the cause", || text(&condition(&cluster.get(&lease("d")), "Ready")["message"]).contains("CRD"));
    cluster.install();
    add_pool(&cluster, "all", POOL);
    wait_for_allocations(&cluster, "all", 4);
}

#[test]
fn leases_return_with_their_crd_and_only_one_node_keeps_trying() {
    let (cluster, _operator) = with_two_nodes();
    cluster.kubectl("delete crd subnetleases.moorline.dev");
    // Once its watch of the leases has ended, the operator reads a lease before it creates one, and that read fails.
    let attempts = || {
        let mut requests = cluster.requests_by(":moorline-operator");
        requests.retain(|request| {
            ["create", "get"].iter().any(|verb| request.starts_with(&format!("{verb} {API}/subnetleases")))
                && request.ends_with(" 404")
        });
        requests
    };
    // The API server takes a moment to stop serving a CRD, so this waits for a first try by each node and two retries.
    wait::until("the retries to settle", || attempts().len() >= 4);
    let (started, before) = (Instant::now(), attempts().len());
    // All nodes have the same address, so each new node also queues the node that keeps trying.
    (0..30).for_each(|number| drop(join(&cluster, &format!("node-{number}"))));
    wait::until("two more attempts", || attempts().len() >= before + 2);
    let since = attempts().split_off(before);
    // One attempt a second, with room for those that were under way at either end.
    assert!(since.len() as u64 <= started.elapsed().as_secs() + 3, "in {:?}: {since:#?}", started.elapsed());
    cluster.install();
    wait_for_allocations(&cluster, "all", 32);
    wait_until_holds(&cluster, "b", &["10.80.1.0/24"]);
}

/// The object as a backup tool would recreate it.
fn restored(mut object: Value) -> Value {
    let metadata = object["metadata"].take();
    object["metadata"] =
        json!({"name": metadata["name"], "labels": metadata["labels"], "finalizers": metadata["finalizers"]});
    if object["kind"] != "Node" {
        object["status"].take();
    }
    object
}

#[test]
fn a_restore_in_any_order_gives_no_subnet_twice() {
    let (cluster, mut operator) = with_two_nodes();
    let (pools, leases) = (format!("{API}/subnetpools"), format!("{API}/subnetleases"));
    let save = |paths: &[String]| paths.iter().map(|path| restored(cluster.get(path))).collect::<Vec<_>>();
    let backup = [
        (&*pools, save(&[pool("all")])),
        (&leases, save(&[lease("a"), lease("b")])),
        (CLAIMS, save(&[0, 1].map(|number| format!("{CLAIMS}/subnet-10-80-{number}-0-24")))),
        ("/api/v1/nodes", save(&[node("a"), node("b")])),
    ];
    // The new node waits from the start, and gets its subnet when the pool arrives.
    for order in [[2, 1, 0, 3], [1, 3, 0, 2]] {
        operator.process.stop();
        cluster.patch(&pool("all"), &json!({"metadata": {"finalizers": null}}));
        backup.iter().for_each(|(collection, _)| cluster.delete(collection));
        operator.relaunch();
        join(&cluster, "new");
        cluster.wait_for_condition(&lease("new"), "Ready", "False/NoPool");
        for (collection, objects) in order.map(|index| &backup[index]) {
            if *collection == pools {
                // Each kind has its own watch, so the pool could otherwise reach the operator before the earlier kinds.
                cluster.settled_writes();
            }
            for object in objects {
                let answer = cluster.request("POST", collection, object);
                assert!(matches!(answer, Ok(_) | Err((409, _))), "{answer:?}");
            }
            if *collection == pools {
                wait_until_holds(&cluster, "new", &["10.80.2.0/24"]);
            }
        }
        wait_for_allocations(&cluster, "all", 3);
        assert_eq!(claims(&cluster).into_values().collect::<Vec<_>>(), ["a", "b", "new"]);
    }
}

/// After a restore of etcd the caches are listed again one by one, so the cache of Nodes can be the last stale one.
#[test]
fn a_stale_node_cache_makes_no_lease_for_a_lost_node() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let _operator = Operator::launch(&cluster, &proxy.kubeconfig, &["--controllers=subnet"]);
    join(&cluster, "lost");
    cluster.wait_for_condition(&lease("lost"), "Ready", "False/NoPool");

    let requests = Arc::new(Mutex::new(Vec::new()));
    let recorded = requests.clone();
    proxy.fail(move |request| {
        recorded.lock().unwrap().push(request.to_owned());
        request.starts_with("GET /api/v1/nodes?").then_some(503)
    });
    let count = |start: &str| requests.lock().unwrap().iter().filter(|request| request.starts_with(start)).count();
    proxy.cut_watches();
    wait::until("the watch of Nodes to fail", || count("GET /api/v1/nodes?") > 0);
    cluster.delete(&node("lost"));
    cluster.delete(&lease("lost"));

    let creations = || count(&format!("POST {API}/subnetleases"));
    wait::until("the operator to act", || creations() > 0 || count("GET /api/v1/nodes/lost") >= 2);
    assert_eq!(creations(), 0);
}
