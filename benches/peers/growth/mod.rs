//! Each feature at its usual size and at ten times that size, to find work that grows faster than the job.

mod cluster;
mod dns;

use std::time::Instant;

use support::{cluster::Cluster, operator::Operator, programs};

use crate::{
    load,
    measure::{self, Table},
};

/// Runs a feature at the given size, in a new cluster, and returns its named readings.
type Case = fn(&Cluster, usize) -> Vec<Reading>;
type Reading = (&'static str, String);

/// Each with its name, what its size counts, and its usual size.
const CASES: [(&str, &str, usize, Case); 16] = [
    ("ingresses", "Ingresses", 200, dns::ingresses),
    ("routes", "HTTPRoutes", 200, dns::routes),
    ("endpoint", "names in one DNSEndpoint", 100, dns::one_large_endpoint),
    ("shared", "bindings that share a name", 200, dns::shared_name),
    ("headless", "pods of a headless Service", 500, dns::headless_service),
    ("delegations", "delegations, each beside 100 names", 20, dns::delegations),
    ("providers", "providers with 20 bindings each", 10, dns::many_providers),
    ("rfc2136", "names at BIND", 200, dns::at_bind),
    ("consul", "names at Consul", 200, dns::at_consul),
    ("route53", "names at an emulator of Route 53", 200, dns::at_route53),
    ("cloudflare", "names at a mock of Cloudflare", 200, dns::at_cloudflare),
    ("webhook", "names at a mock of a webhook", 200, dns::at_webhook),
    ("dnsendpoints", "names published as DNSEndpoints", 200, dns::as_dns_endpoints),
    ("transfers", "names in a built-in zone", 2000, dns::zone_transfers),
    ("commands", "edge nodes with a service account each", 200, cluster::roles_and_commands),
    ("tunnel", "calls through the tunnel", 200, cluster::tunnel),
];

/// The time and the operator's CPU time that `work` takes, and the operator's peak memory by then.
fn cost(operator: &Operator, work: impl FnOnce()) -> String {
    let (started, before) = (Instant::now(), measure::cpu_time(&operator.process));
    work();
    let time = measure::seconds(started.elapsed());
    let cpu = measure::seconds(measure::cpu_time(&operator.process).saturating_sub(before));
    format!("{time}, {cpu} of CPU, {}", measure::peak(&operator.process))
}

/// The time that a command of the binary takes.
fn command_time(cluster: &Cluster, arguments: &str) -> String {
    let (mut command, started) = (programs::moorline(), Instant::now());
    let output =
        command.args(arguments.split(' ')).arg("--kubeconfig").arg(&cluster.admin_kubeconfig).output().unwrap();
    // `status` fails because no agent runs, but not without its report.
    assert!(output.status.success() || output.stderr.is_empty(), "{output:?}");
    measure::seconds(started.elapsed())
}

pub fn run(table: &mut Table) {
    let chosen = std::env::var("GROWTH_CASES").ok();
    let is_chosen = |name| chosen.as_ref().is_none_or(|chosen| chosen.split(',').any(|each| each == name));
    for (_, unit, size, case) in CASES.into_iter().filter(|(name, ..)| is_chosen(*name)) {
        let [usual, large] = [size, 10 * size].map(|size| case(&load::cluster(), size));
        for ((what, usual), (_, large)) in usual.into_iter().zip(large) {
            table.row(&format!("{} {unit}: {what}", 10 * size), large, format!("at a tenth of the size: {usual}"));
        }
    }
}
