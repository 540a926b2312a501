//! How soon a change reaches BIND.

use std::{
    fs,
    net::SocketAddr,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::json;
use support::{cluster::Cluster, dns, operator::Operator, ports, process::Process, programs};

use crate::{
    load,
    measure::{self, Table},
};

const NAMES: usize = 500;
const ROUNDS: usize = 21;

/// The primary of example.com, with a thread for each core.
pub fn bind(cluster: &Cluster, records: &str) -> (SocketAddr, Process) {
    let address = ports::reserve();
    let folder = cluster.plane.folder().join(format!("bind-{}", address.port()));
    let config = format!(
        r#"options {{ directory {folder:?}; pid-file none; session-keyfile none; listen-on port {} {{ 127.0.0.1; }};
           listen-on-v6 {{ none; }}; recursion no; dnssec-validation no; notify no; }}; controls {{ }};
           zone "example.com" {{ type primary; file "zone"; allow-update {{ 127.0.0.1; }}; }};"#,
        address.port()
    );
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config"), config).unwrap();
    fs::write(
        folder.join("zone"),
        format!("$TTL 30\n@ SOA ns admin 1 60 60 600 5\n@ NS ns\nns A 127.0.0.1\n{records}"),
    )
    .unwrap();
    let process = Process::start("named", &folder, programs::command("named").arg("-gc").arg(folder.join("config")));
    dns::wait_for(address, "ns.example.com", "A", &["127.0.0.1"]);
    (address, process)
}

/// Makes the DnsProvider for such a server.
pub fn provide(cluster: &Cluster, server: SocketAddr) {
    load::add_provider(cluster, "bind", json!({"zones": ["example.com"], "rfc2136": {"server": server}}));
}

pub fn name(number: usize) -> String {
    format!("name-{number}.example.com")
}

/// The median time from sending a change to the API server until BIND answers with its result.
fn delay(server: SocketAddr, change: impl Fn(usize) -> Vec<String>) -> String {
    (0..NAMES)
        .for_each(|number| support::wait::until("every name", || !dns::values(server, &name(number), "A").is_empty()));
    let round = |number| {
        std::thread::sleep(Duration::from_millis(300));
        let (started, expected) = (Instant::now(), change(number));
        measure::time_until(started, Duration::from_millis(1), || dns::values(server, &name(number), "A") == expected)
    };
    measure::milliseconds(measure::median((0..ROUNDS).map(round).collect()))
}

pub fn updates(table: &mut Table) {
    let cluster = load::cluster();
    load::in_parallel(2 * NAMES, |number| {
        load::add_bulky_node(&cluster, number, &json!({"pair": (number / 2).to_string()}))
    });
    load::in_parallel(NAMES, |number| {
        load::add_name(
            &cluster,
            number,
            "example.com",
            &json!({"nodes": {"selector": {"matchLabels": {"pair": number.to_string()}}}}),
        );
    });
    let (server, _bind) = bind(&cluster, "");
    provide(&cluster, server);
    let operator = Operator::start(&cluster, &[]);
    load::wait_for_leases(&operator, 2 * NAMES);
    measure::when_still(|| operator.metric("api_writes_total"));
    let dead = delay(server, |number| {
        cluster.report_node(&format!("node-{}", 2 * number), "Unknown");
        vec![load::address(2 * number + 1).to_string()]
    });
    let moved = delay(server, |number| {
        load::move_node(&cluster, 2 * number + 1, load::address(10_000 + number));
        vec![load::address(10_000 + number).to_string()]
    });
    let peak = measure::peak(&operator.process);
    drop(operator);

    let [peer_delay, peer_peak] = external_dns(&cluster).unwrap_or_else(|| ["set EXTERNAL_DNS".into(), String::new()]);
    table.row("A changed address reaches BIND; 1,000 bulky nodes, 500 names; median", moved, peer_delay);
    table.row("a dead node does", dead, String::new());
    table.row("the operator's peak memory, with all components on", peak, peer_peak);
}

/// It does not follow nodes' readiness, so it is given load balancers.
fn external_dns(cluster: &Cluster) -> Option<[String; 2]> {
    let mut command = Command::new(std::env::var_os("EXTERNAL_DNS")?);
    let services = "/api/v1/namespaces/default/services";
    let set_address = |number: usize, address: std::net::Ipv4Addr| {
        cluster.patch(
            &format!("{services}/name-{number}/status"),
            &json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}),
        );
        vec![address.to_string()]
    };
    load::in_parallel(NAMES, |number| {
        let annotations = json!({"external-dns.alpha.kubernetes.io/hostname": name(number), "external-dns.kubernetes.io/hostname": name(number)});
        let metadata = json!({"name": format!("name-{number}"), "annotations": annotations});
        cluster.create(
            services,
            &json!({"metadata": metadata, "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}}),
        );
        set_address(number, load::address(number));
    });
    let (server, _bind) = bind(cluster, "");
    command.args(["--source=service", "--events", "--policy=sync", "--provider=rfc2136", "--rfc2136-zone=example.com"]);
    command.args([
        "--rfc2136-host=127.0.0.1",
        "--rfc2136-insecure",
        "--rfc2136-tsig-axfr",
        &format!("--rfc2136-port={}", server.port()),
    ]);
    command.arg(format!("--metrics-address={}", ports::reserve())).arg("--kubeconfig").arg(&cluster.admin_kubeconfig);
    let process = Process::start("external-dns", cluster.plane.folder(), &mut command);
    let delay = delay(server, |number| set_address(number, load::address(10_000 + number)));
    Some([delay, measure::peak(&process)].map(|reading| format!("external-dns: {reading}")))
}
