//! How the resources look in kubectl.

use serde_json::json;
use support::{cluster::Cluster, operator::Operator, wait};

#[track_caller]
fn wait_for_row(cluster: &Cluster, command: &str, cells: &[&str]) {
    wait::until_ok(&format!("a row with {cells:?}"), || {
        let table = cluster.kubectl(command);
        if table.lines().any(|row| cells.iter().all(|cell| row.contains(cell))) { Ok(()) } else { Err(table) }
    });
}

#[test]
fn kubectl_shows_every_kind_as_ready() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    cluster.kubectl("wait --for=create --timeout=2m moorlineconfig/default");
    let labels = json!({"site-kind": "shop", "node-role.kubernetes.io/edge": ""});
    cluster.add_node("shop-1", "192.0.2.17", &json!({"metadata": {"labels": labels}}));
    for example in ["config", "subnet-pool", "dns-nodes", "dns-provider-builtin", "edge-sync"] {
        cluster.kubectl(&format!("apply -f examples/{example}.yaml"));
    }
    wait_for_row(
        &cluster,
        "get subnetleases",
        &["shop-1", "10.80.4.0/24", "fd00:80::/64", "shops", "192.0.2.17", "True"],
    );
    for kind in ["snl", "snp", "dnsb", "dnsp", "esync", "moorlineconfig"] {
        assert!(
            cluster.kubectl(&format!("wait --for=condition=Ready --timeout=2m {kind} --all")).contains("condition met")
        );
    }
    wait_for_row(&cluster, "get leases -n moorline-system", &["subnet-10-80-4-0-24", "shop-1"]);
    wait_for_row(&cluster, "get bindings", &["shops", "shops.moorline.internal", "True"]);
    for cells in [
        &["subnetpool.moorline.dev/shops", "10.80.0.0/16", " 1 ", "252", "True"][..],
        &["moorlineconfig.moorline.dev/default", "vxlan", "moorline.internal", "True"],
        &["edgesync.moorline.dev/shops", " 1 ", "True"],
        &["dnsprovider.moorline.dev/", "builtin", "True"],
        &["dnsbinding.moorline.dev/shops", "True"],
        &["subnetlease.moorline.dev/shop-1", "True"],
    ] {
        wait_for_row(&cluster, "get moorline", cells);
    }
}
