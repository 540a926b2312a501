//! How fast the built-in server answers, and what a query costs it.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use serde_json::json;
use support::{
    cluster::{API, Cluster},
    operator::Operator,
    process::Process,
    programs,
    servers::nameserver::Nameserver,
};

use crate::{
    dns::{bind, name},
    load,
    measure::{self, Table},
};

const SMALL_ZONE: usize = 1000;
const LARGE_ZONE: usize = 100_000;
const BINDING_COUNT: usize = 500;
const ROUNDS: usize = 5;
const CHANGE_INTERVAL: Duration = Duration::from_millis(100);
const BINDINGS: &str = "namespaces/default/dnsbindings";

struct Server<'a> {
    label: &'static str,
    address: SocketAddr,
    /// `None` for a server that runs in this process.
    process: Option<&'a Process>,
}

#[derive(Clone, Copy)]
struct Reading {
    per_second: f64,
    microseconds_each: f64,
}

fn read(server: &Server, questions: &Path) -> Reading {
    let cpu_time = || server.process.map_or(Duration::ZERO, measure::cpu_time);
    let mut dnsperf = programs::command("dnsperf");
    dnsperf.args(["-l", "3", "-c", "8", "-s", "127.0.0.1", "-p", &server.address.port().to_string(), "-d"]);
    let before = cpu_time();
    let report = String::from_utf8(dnsperf.arg(questions).output().unwrap().stdout).unwrap();
    let spent = cpu_time().saturating_sub(before);
    assert!(report.contains("NOERROR") && !report.contains("NXDOMAIN") && !report.contains("SERVFAIL"), "{report}");
    let figure = |label: &str| -> f64 {
        let text = report.lines().find_map(|line| line.trim().strip_prefix(label)?.split_whitespace().next());
        text.unwrap().parse().unwrap()
    };
    Reading {
        per_second: figure("Queries per second:"),
        microseconds_each: spent.as_secs_f64() * 1e6 / figure("Queries completed:"),
    }
}

/// The servers take turns, and the first is Moorline.
fn compare(table: &mut Table, case: &str, servers: &[Server], questions: &Path) {
    let rounds = [(); ROUNDS].map(|()| servers.iter().map(|server| read(server, questions)).collect::<Vec<_>>());
    let describe = |index: usize| {
        let median = |figure: fn(Reading) -> f64| {
            let mut figures = rounds.each_ref().map(|round| figure(round[index]));
            figures.sort_by(f64::total_cmp);
            figures[ROUNDS / 2]
        };
        let cost = servers[index].process.map(|_| format!(" at {:.1} µs", median(|each| each.microseconds_each)));
        format!("{:.0}{}", median(|each| each.per_second), cost.unwrap_or_default())
    };
    let peers: Vec<_> =
        (1..servers.len()).map(|index| format!("{}: {}", servers[index].label, describe(index))).collect();
    table.row(&format!("Queries a second, and CPU for each; {case}"), describe(0), peers.join("; "));
}

/// Changes one name's address in every server, again and again. Each server is measured under the same load.
fn keep_changing(cluster: &Cluster, knots: &[Nameserver], is_done: impl Fn() -> bool) {
    for turn in (0..).take_while(|_| !is_done()) {
        let address = load::address(110_000 + turn).to_string();
        cluster.patch(&format!("{API}/{BINDINGS}/changing"), &json!({"spec": {"source": {"targets": [address]}}}));
        knots.iter().for_each(|knot| knot.replace("changing.example.com", "A", Some(&address)));
        std::thread::sleep(CHANGE_INTERVAL);
    }
}

fn run_with(table: &mut Table, names: usize) {
    let cluster = load::cluster();
    let add_binding = |object: &str, names: Vec<String>, number| {
        load::add_binding(&cluster, object, json!({"names": names, "source": {"targets": [load::address(number)]}}));
    };
    let per_binding = names / BINDING_COUNT;
    load::in_parallel(BINDING_COUNT, |number| {
        add_binding(
            &format!("names-{number}"),
            (0..per_binding).map(|each| name(number * per_binding + each)).collect(),
            number,
        );
    });
    add_binding("changing", vec!["changing.example.com".into()], 0);
    let operator = Operator::start(&cluster, &["--dns-zone=example.com", "--dns-max-names-per-namespace=200000"]);
    let records: String =
        (0..names).map(|number| format!("name-{number} A {}\n", load::address(number / per_binding))).collect();
    let knots = [1, 2].map(|udp_workers| Nameserver::knot_with(&records, udp_workers));
    measure::when_still(|| operator.metric("api_writes_total"));
    let (questions, mut lines) =
        (cluster.plane.folder().join("questions"), (0..names).map(|number| name(number) + " A\n").collect::<Vec<_>>());
    fastrand::Rng::with_seed(53).shuffle(&mut lines);
    fs::write(&questions, lines.concat()).unwrap();

    let servers = vec![
        Server { label: "Moorline", address: operator.dns, process: Some(&operator.process) },
        Server { label: "Knot, 1 worker", address: knots[0].address, process: Some(&knots[0].process) },
        Server { label: "Knot, 2 workers", address: knots[1].address, process: Some(&knots[1].process) },
    ];
    if names == SMALL_ZONE {
        let (address, process) = bind(&cluster, &records);
        let on_hickory = crate::hickory::serve((0..names).map(|number| (name(number), load::address(number))));
        let mut servers = servers;
        servers.push(Server { label: "BIND", address, process: Some(&process) });
        servers.push(Server { label: "hickory's codec", address: on_hickory, process: None });
        return compare(table, "1,000 names", &servers, &questions);
    }
    compare(table, "100,000 names", &servers, &questions);
    std::thread::scope(|scope| {
        let comparison = scope.spawn(|| compare(table, "100,000 names that change", &servers, &questions));
        keep_changing(&cluster, &knots, || comparison.is_finished());
    });
}

pub fn run(table: &mut Table) {
    if programs::needs(&["dnsperf", "knotd", "named"]) {
        run_with(table, SMALL_ZONE);
        run_with(table, LARGE_ZONE);
    }
}
