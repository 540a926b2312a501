//! `moorline coredns`, with a real CoreDNS on the Corefile that it writes.

use std::{fs, net::SocketAddr};

use serde_json::json;
use support::{
    cluster::{API, Cluster, text},
    dns,
    operator::Operator,
    ports,
    process::Process,
    programs,
    servers::nameserver::Nameserver,
    wait,
};

use super::{ONLY_DNS, add_service, bind, edit, pointing, ready};

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";

fn run(cluster: &Cluster, flags: &[&str]) -> Result<String, String> {
    let output = programs::moorline()
        .arg("coredns")
        .arg("--kubeconfig")
        .arg(&cluster.admin_kubeconfig)
        .args(flags)
        .output()
        .unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(said) } else { Err(said) }
}

/// Asks as a pod's C library does, which wants recursion and follows no CNAME itself.
fn addresses(resolver: SocketAddr, name: &str) -> Vec<String> {
    let mut question = dns::question(name, "A");
    question.metadata.recursion_desired = true;
    dns::over_udp(resolver, &question).map(|answer| answer.values()).unwrap_or_default()
}

#[test]
fn one_command_lets_pods_resolve_the_built_in_zone() {
    if !programs::needs(&["coredns", "named"]) {
        return;
    }
    let (cluster, internet, resolver) =
        (&Cluster::start(), Nameserver::bind(true, "www A 203.0.113.8"), ports::reserve());
    let operator = Operator::start(cluster, &[ONLY_DNS]);
    let config = format!("{API}/moorlineconfigs/default");
    ready(cluster, &config, "True");
    assert!(run(cluster, &[]).unwrap_err().contains("--config-map"));
    let original = format!(".:{} {{\n    forward . {}\n}}\n", resolver.port(), internet.address);
    cluster.create(CONFIG_MAPS, &json!({"metadata": {"name": "coredns"}, "data": {"Corefile": original}}));
    let kube_dns = add_service(cluster, "kube-system", json!({"name": "kube-dns"}), json!({"ports": [{"port": 53}]}));
    let corefile = || text(&cluster.get(&format!("{CONFIG_MAPS}/coredns"))["data"]["Corefile"]).to_owned();
    assert!(run(cluster, &["--dry-run"]).unwrap().contains("would update"));
    assert_eq!(corefile(), original);
    assert!(run(cluster, &[]).unwrap().contains("restart CoreDNS"));
    assert!(run(cluster, &[]).unwrap().contains("needs no change"));
    assert_eq!(cluster.get(&config)["spec"]["dns"]["upstreams"], cluster.get(&kube_dns)["spec"]["clusterIPs"]);

    // Nothing routes cluster IPs here, so each gives way to the address that it stands for.
    edit(cluster, &config, json!({"dns": {"upstreams": [resolver]}}));
    ready(cluster, &config, "True");
    let service = cluster.get("/api/v1/namespaces/moorline-system/services/moorline-dns");
    let local = corefile()
        .replace(text(&service["spec"]["clusterIP"]), &operator.dns.to_string())
        .replace("{\n", "{\n    bind 127.0.0.1\n");
    let path = cluster.plane.folder().join("Corefile");
    fs::write(&path, local).unwrap();
    for (label, target) in [("plain", "192.0.2.1"), ("outside", "www.example.com")] {
        ready(cluster, &bind(cluster, label, pointing(&[&format!("{label}.moorline.internal")], &[target])), "True");
    }
    let _coredns =
        Process::start("coredns", cluster.plane.folder(), programs::command("coredns").arg("-conf").arg(path));
    wait::until_eq("a plain name", || addresses(resolver, "plain.moorline.internal"), ["192.0.2.1"]);
    wait::until_eq(
        "a CNAME that leaves the zone",
        || addresses(resolver, "outside.moorline.internal"),
        ["203.0.113.8"],
    );
    assert_eq!(addresses(operator.dns, "www.example.com"), [""; 0], "the server is no open resolver");

    run(cluster, &["--remove"]).unwrap();
    assert_eq!(corefile(), original);

    // k3s and AKS take further server blocks from a ConfigMap of their own.
    let importing = format!("{original}import /etc/coredns/custom/*.server\n");
    cluster.patch(&format!("{CONFIG_MAPS}/coredns"), &json!({"data": {"Corefile": importing}}));
    run(cluster, &["--zones=Shops.test."]).unwrap();
    let custom = cluster.get(&format!("{CONFIG_MAPS}/coredns-custom"));
    assert!(text(&custom["data"]["moorline.server"]).contains("\nshops.test:") && corefile() == importing, "{custom}");
    let by_hand = json!({"data": {"mine.server": "moorline.internal:53 {\n    forward . 192.0.2.53\n}\n"}});
    cluster.patch(&format!("{CONFIG_MAPS}/coredns-custom"), &by_hand);
    let output = run(cluster, &[]).unwrap();
    assert!(output.contains("already has a block") && output.contains("shops.test will no longer"), "{output}");
}
