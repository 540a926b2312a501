//! An agent joins 5,000 bulky nodes.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use serde_json::json;
use support::{cluster::Cluster, control_plane::Login, link::Link, operator::Operator, process::Process, programs};

use crate::{
    load::{self, POD_RANGE},
    measure::{self, Table},
};

const PEERS: usize = 5000;
/// Their times differ by up to a factor of two.
const JOINS: usize = 5;
const AGENT_STATE: &str = "agent";

fn ip(arguments: &str) {
    assert!(programs::command("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

fn routes() -> usize {
    fs::read_to_string("/proc/net/route").unwrap().lines().filter(|route| route.starts_with("flannel.1")).count()
}

/// The time to all routes, the peak memory, and the bytes for 500 Node heartbeats.
fn join(cluster: &Cluster, kubeconfig: impl Fn(&str) -> PathBuf, command: impl Fn(&Path) -> Command) -> [String; 3] {
    let link = Link::to(cluster.plane.address);
    let (kubeconfig, mut times, mut peak, mut bytes) = (kubeconfig(&link.url()), Vec::new(), 0.0, 0);
    for round in 1..=JOINS {
        let _ = fs::remove_dir_all(cluster.plane.folder().join(AGENT_STATE));
        let (mut command, started) = (command(&kubeconfig), Instant::now());
        let process = Process::start("network", cluster.plane.folder(), command.env("NODE_NAME", "joining"));
        times.push(measure::time_until(started, Duration::from_millis(50), || routes() == PEERS));
        let before = measure::when_still(|| link.bytes_carried());
        if round == JOINS {
            load::in_parallel(500, |number| cluster.report_node(&format!("node-{number}"), "True"));
            bytes = measure::when_still(|| link.bytes_carried()) - before;
        }
        peak = measure::peak_kib(&process).max(peak);
        drop(process);
        ip("link delete flannel.1");
    }
    eprintln!("the joins took {times:.2?}");
    [measure::seconds(measure::median(times)), measure::mib(peak), measure::kib(bytes)]
}

pub fn run(table: &mut Table) {
    if !load::is_isolated() {
        return programs::skip("it changes routes, so it runs only through `make bench` as root");
    }
    ip("link add uplink up type bridge");
    ip("address add 192.0.2.1/24 dev uplink");
    let cluster = load::cluster();
    load::in_parallel(PEERS, |number| load::add_bulky_node(&cluster, number, &json!({})));
    let own = json!({"metadata": {"annotations": {"example.com/any": ""}}, "spec": {"podCIDR": "10.255.0.0/24"}});
    cluster.add_node("joining", "192.0.2.1", &own);
    let operator = Operator::start(&cluster, &["--controllers=subnet", &format!("--cluster-cidrs={POD_RANGE}")]);
    load::wait_for_leases(&operator, PEERS + 1);

    let folder = cluster.plane.folder();
    let as_agent = |server: &str| cluster.plane.kubeconfig(server, Login::Token(&cluster.token("moorline-agent")));
    let moorline = join(&cluster, as_agent, |kubeconfig| {
        let mut command = programs::moorline();
        command.current_dir(folder).arg("agent").arg("--kubeconfig").arg(kubeconfig).arg("--iface=uplink");
        command.args([
            "--state-dir",
            AGENT_STATE,
            "--cni-conf-dir=net.d",
            "--subnet-file=subnet.env",
            "--cni-bin-dir=cni",
        ]);
        command.arg("--cni-plugin-source").arg(programs::cni_plugins());
        command
    });
    let flannel = std::env::var_os("FLANNELD").map(|flanneld| {
        fs::write(folder.join("net.json"), json!({"Network": POD_RANGE, "Backend": {"Type": "vxlan"}}).to_string())
            .unwrap();
        let credential = cluster.plane.authority.client("flannel", "system:masters");
        join(
            &cluster,
            |server| cluster.plane.kubeconfig(server, Login::Certificate(&credential)),
            |kubeconfig| {
                let mut command = Command::new(&flanneld);
                command.current_dir(folder).args([
                    "--kube-subnet-mgr",
                    "--ip-masq",
                    "--iface=uplink",
                    "--net-config-path=net.json",
                ]);
                // With the default of 5,000, the nodes that it lists at its start fill the queue, and it hangs.
                command.env("EVENT_QUEUE_DEPTH", (2 * PEERS).to_string());
                command.arg("--subnet-file").arg(folder.join("flannel.env")).arg("--kubeconfig-file").arg(kubeconfig);
                command
            },
        )
    });
    let measures =
        ["An agent joins 5,000 bulky nodes: all routes", "its peak memory", "its traffic for 500 Node heartbeats"];
    for (index, (measure, reading)) in measures.into_iter().zip(moorline).enumerate() {
        table.row(
            measure,
            reading,
            flannel.as_ref().map_or("set FLANNELD".into(), |flannel| format!("flannel: {}", flannel[index])),
        );
    }
    ip("link delete uplink");
}
