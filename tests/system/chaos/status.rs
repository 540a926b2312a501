//! `moorline status` must name a problem exactly when the model says that something is broken.

use serde_json::Value;
use support::{
    cluster::{items, text},
    programs, wait,
};

use super::{Facts, model::Model, stage::Stage};

/// Each problem as `kind name`, and the whole list for a failure's message.
fn problems(stage: &Stage) -> (Facts, String) {
    let mut command = programs::moorline();
    let output =
        command.env("KUBECONFIG", &stage.cluster.admin_kubeconfig).args(["status", "-o", "json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let named = |problem: &Value| format!("{} {}", text(&problem["kind"]), text(&problem["name"]));
    let facts: Facts = items(&report["problems"]).map(named).collect();
    assert_eq!(output.status.code(), Some(if facts.is_empty() { 0 } else { 3 }));
    (facts, format!("{:#}", report["problems"]))
}

/// Every Node must have a working machine by now, so that only bindings can be broken.
#[track_caller]
pub fn assert_matches_the_model(stage: &Stage) {
    let expected = Model::read(stage).unwrap().broken_bindings();
    wait::until_ok("the status to name exactly the broken bindings", || {
        let (named, details) = problems(stage);
        let wrong: Vec<_> = named.symmetric_difference(&expected).cloned().collect();
        if wrong.is_empty() { Ok(()) } else { Err((wrong, details)) }
    });
}

/// Drops a machine's packets to and from the others, while it still reaches the API server and its agent sees no fault.
pub fn assert_shows_a_silent_breakage(stage: &Stage) {
    let machine = &stage.agents[2].machine;
    for other in &stage.agents[..2] {
        let (v4, v6) = (other.machine.ipv4, other.machine.ipv6);
        let rules = format!("ip saddr {v4} drop; ip6 saddr {v6} drop;");
        let table = format!("table inet chaos {{ chain in {{ type filter hook prerouting priority raw; {rules} }}; }}");
        crate::lab::output_of(machine.command("nft").arg(table)).unwrap();
    }
    wait::until_ok("the status to name the node", || {
        let (named, details) = problems(stage);
        if named.contains(&format!("SubnetLease {}", machine.name)) { Ok(()) } else { Err(details) }
    });
    machine.run("nft delete table inet chaos");
}
