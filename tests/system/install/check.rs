//! `moorline check` on a cluster of two ordinary nodes and an edge node.

use rustix::process::Signal;
use serde_json::Value;
use support::{
    cluster::{Cluster, items, text},
    process::Process,
    wait,
};

use super::moorline_command;
use crate::{lab::output_of, worker::Worker};

/// The findings that are not `ok`, as `<level> <subject>: <message>`, and the subjects of the rest.
fn check(cluster: &Cluster) -> (Vec<String>, String) {
    let output = moorline_command(cluster, "check -o json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.code(), Some(if report["passed"] == true { 0 } else { 3 }));
    let (fine, others): (Vec<_>, Vec<_>) = items(&report["findings"]).partition(|finding| finding["level"] == "ok");
    let line = |finding: &&Value| {
        format!("{} {}: {}", text(&finding["level"]), text(&finding["subject"]), text(&finding["message"]))
    };
    let mut subjects: Vec<_> = fine.iter().map(|finding| text(&finding["subject"])).collect();
    subjects.dedup();
    (others.iter().map(line).collect(), subjects.join(" "))
}

fn leftovers(cluster: &Cluster) -> String {
    cluster.kubectl("get pods,services,dnsbindings -A -l moorline.dev/check -o name")
}

pub fn passes_and_names_each_broken_hop(cluster: &Cluster, b: &Worker, proxy_of_b: &mut Process) {
    let all = "pod same-node across-nodes full-mtu service cluster-dns names edge-copy";
    assert_eq!(check(cluster), (Vec::new(), all.into()));
    assert_eq!(leftovers(cluster), "");

    let mut interrupted = Process::start("check", cluster.plane.folder(), &mut moorline_command(cluster, "check"));
    wait::until("the pods", || leftovers(cluster).contains("pod/"));
    interrupted.signal(Signal::INT);
    assert_eq!((interrupted.exit_status().code(), leftovers(cluster)), (Some(1), String::new()));

    let break_b = |rule: &str| {
        let table =
            format!("add table inet broken; flush table inet broken; table inet broken {{ chain {rule}; }}; }}");
        output_of(b.machine.command("nft").arg(table)).unwrap();
    };
    break_b("narrow { type filter hook input priority 0; udp dport 8472 meta length > 1400 drop");
    proxy_of_b.signal(Signal::STOP);
    let (problems, _) = check(cluster);
    proxy_of_b.signal(Signal::CONT);
    assert!(
        problems[0].starts_with("failure full-mtu: Only small packets") && problems[0].contains("1450 bytes"),
        "{problems:#?}"
    );
    assert!(problems.iter().any(|problem| problem.contains("Check kube-proxy on b")), "{problems:#?}");

    break_b("closed { type filter hook forward priority 0; iifname flannel.1 drop");
    let (problems, _) = check(cluster);
    assert!(problems[0].starts_with("failure across-nodes: A pod on a does not reach a pod on b"), "{problems:#?}");
    assert!(problems[0].contains("FORWARD"), "{problems:#?}");
    b.machine.run("nft delete table inet broken");
}
