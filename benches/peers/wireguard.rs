//! The encrypted pod network between network namespaces, and an agent among 5,000 peers.

use std::{
    ffi::OsStr,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    control_plane::Options,
    operator::Operator,
    process::Process,
    programs, wait,
};

use crate::{
    load::{self, POD_RANGE},
    measure::{self, Table},
};

const PEERS: usize = 5000;
const ROUNDS: usize = 5;
const SECONDS: u32 = 5;
/// The nodes answer at the first address of their subnets.
const FROM_A_TO_B: &str = "10.255.2.0";

fn on(machine: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = programs::command("nsenter");
    command.arg(format!("--net=/run/netns/{machine}")).arg(program);
    command
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [text, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(text) } else { Err(error + &text) }
}

fn try_on(machine: &str, line: &str) -> Result<String, String> {
    let (program, arguments) = line.split_once(' ').unwrap();
    output(on(machine, programs::find(program).unwrap()).args(arguments.split(' ')))
}

fn run_on(machine: &str, line: &str) -> String {
    try_on(machine, line).unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn here(line: &str) {
    let (program, arguments) = line.split_once(' ').unwrap();
    output(programs::command(program).args(arguments.split(' '))).unwrap();
}

fn add_machine(cluster: &Cluster, name: &str, number: u8) {
    here(&format!("ip netns add {name}"));
    here(&format!("ip link add port-{name} up master switch type veth peer name eth0 netns {name}"));
    for line in ["link set lo up", "link set eth0 up", &format!("address add 192.0.2.{number}/24 dev eth0")] {
        run_on(name, &format!("ip {line}"));
    }
    cluster.add_node(
        name,
        &format!("192.0.2.{number}"),
        &json!({"spec": {"podCIDR": format!("10.255.{number}.0/24")}}),
    );
}

fn start_agent(cluster: &Cluster, name: &str, kubeconfig: &Path) -> Process {
    let folder = cluster.plane.folder().join(name);
    std::fs::create_dir_all(&folder).unwrap();
    let mut command = on(name, programs::moorline().get_program());
    command.current_dir(&folder).args(["agent", "--node-name", name, "--kubeconfig"]).arg(kubeconfig);
    command.args(["--state-dir=agent", "--cni-conf-dir=net.d", "--subnet-file=subnet.env", "--cni-bin-dir=cni"]);
    Process::start("agent", &folder, command.arg("--cni-plugin-source").arg(programs::cni_plugins()))
}

/// Gbit/s of one TCP stream, thousands of 64-byte packets that arrive each second, and the round-trip time in ms.
fn measure_once(folder: &Path, target: &str) -> [f64; 3] {
    wait::until_ok("a path", || try_on("a", &format!("ping -c 3 -i 0.2 -W 1 -s 1300 {target}")));
    let iperf = |flags: &str| {
        let server = Process::start(
            "iperf3",
            folder,
            on("b", programs::find("iperf3").unwrap()).args(["-s", "--forceflush", "-B", target]),
        );
        server.wait_for_log("listening");
        let report = run_on("a", &format!("iperf3 -J -t {SECONDS} -c {target}{flags}"));
        let received = serde_json::from_str::<Value>(&report).unwrap()["end"]["sum_received"].take();
        received["bits_per_second"].as_f64().unwrap_or_else(|| panic!("{report}"))
    };
    let pings = run_on("a", &format!("ping -c 200 -i 0.005 {target}"));
    let times = pings.lines().filter_map(|line| line.split_once("time=")?.1.strip_suffix(" ms")?.parse().ok());
    [iperf("") / 1e9, iperf(" -u -b 0 -l 64") / 8.0 / 64.0 / 1e3, median(times.collect())]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn summary(rounds: &[[f64; 3]]) -> [String; 3] {
    eprintln!("the rounds gave {rounds:.2?}");
    let [stream, packets, time] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    [format!("{stream:.2} Gbit/s"), format!("{packets:.0} thousand a second"), format!("{time:.2} ms")]
}

/// Connects 10.99.0.1 on `a` with 10.99.0.2 on `b`.
fn start_wireguard_go(binary: &OsStr, folder: &Path) -> [Process; 2] {
    let keys = [1, 2].map(|_| run_on("a", "wg genkey"));
    let files = [0, 1].map(|side| folder.join(format!("key-{side}")));
    files.iter().zip(&keys).for_each(|(file, key)| std::fs::write(file, key).unwrap());
    [("a", 0), ("b", 1)].map(|(machine, side)| {
        let (device, other) = (format!("go-{machine}"), 2 - side);
        let daemon = Process::start("wireguard-go", folder, on(machine, binary).args(["-f", &device]));
        let key = output(programs::command("wg").arg("pubkey").stdin(std::fs::File::open(&files[1 - side]).unwrap()))
            .unwrap();
        let peer = format!("peer {} endpoint 192.0.2.{other}:51900 allowed-ips 10.99.0.{other}/32", key.trim());
        let set = format!("wg set {device} listen-port 51900 private-key {} {peer}", files[side].display());
        wait::until_ok("the device", || try_on(machine, &set));
        run_on(machine, &format!("ip link set {device} up mtu 1420"));
        run_on(machine, &format!("ip address add 10.99.0.{}/24 dev {device}", side + 1));
        daemon
    })
}

/// The longest time without an answer while `disturb` runs and the path recovers.
fn pause_during(folder: &Path, disturb: impl FnOnce()) -> Duration {
    let ping = Process::start(
        "ping",
        folder,
        on("a", programs::find("ping").unwrap()).args(["-D", "-i", "0.01", "-w", "8", FROM_A_TO_B]),
    );
    ping.wait_for_log("icmp_seq=50 ");
    disturb();
    ping.wait_for_log("packets transmitted");
    let log = ping.log();
    let answers = log.lines().filter(|line| line.contains("bytes from"));
    let times: Vec<f64> = answers.filter_map(|line| line.strip_prefix('[')?.split_once(']')?.0.parse().ok()).collect();
    assert!(times[times.len() - 1] - times[0] > 7.0, "the path did not recover");
    Duration::from_secs_f64(times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max))
}

/// Nodes behind NAT, with keys that no agent holds.
fn add_idle_peers(cluster: &Cluster) {
    load::in_parallel(PEERS, |number| {
        let annotations = load::wireguard_announcement("192.168.1.10");
        let subnet = format!("10.{}.{}.0/24", 128 + number / 256, number % 256);
        let node = json!({"metadata": {"annotations": annotations}, "spec": {"podCIDR": subnet}});
        cluster.add_node(&format!("node-{number}"), "192.168.1.10", &node);
    });
}

/// Runs `work` with a cluster whose API server is on the machines' switch, and an operator with these further flags.
fn with_switch(flags: &[&str], work: impl FnOnce(&Cluster, &Operator)) {
    if !load::is_isolated() || !programs::needs(&["iperf3", "nft", "wg"]) {
        return programs::skip("it makes network namespaces, so it runs only through `make bench` as root");
    }
    for line in
        ["mount -t tmpfs tmpfs /run", "ip link add switch up type bridge", "ip address add 192.0.2.100/24 dev switch"]
    {
        here(line);
    }
    let cluster = load::cluster_with(Options { ip: [192, 0, 2, 100].into(), ..Options::default() });
    let ranges = format!("--cluster-cidrs={POD_RANGE}");
    let operator =
        Operator::start(&cluster, &[&["--controllers=subnet", "--backend=wireguard", &ranges], flags].concat());
    work(&cluster, &operator);
    here("ip link delete switch");
    here("umount --recursive --lazy /run");
}

/// Agents with `directRouting` start together on one link, in a small site and in one ten times as large.
pub fn run_direct(table: &mut Table) {
    for count in [5, 50] {
        with_switch(&["--wireguard-direct-routing"], |cluster, operator| {
            let names: Vec<_> = (1..=count).map(|number| format!("machine{number}")).collect();
            (1..).zip(&names).for_each(|(number, name)| add_machine(cluster, name, number));
            load::wait_for_leases(operator, count);
            let (kubeconfig, started) = (cluster.account_kubeconfig("moorline-agent"), Instant::now());
            let agents: Vec<_> = names.iter().map(|name| start_agent(cluster, name, &kubeconfig)).collect();
            for name in &names {
                let has_all = || run_on(name, "ip route show dev eth0").matches(" via ").count() == count - 1;
                measure::time_until(started, Duration::from_millis(200), has_all);
            }
            let time = measure::seconds(started.elapsed());
            let cpu = measure::seconds(measure::median(agents.iter().map(measure::cpu_time).collect()));
            let peak = measure::mib(agents.iter().map(measure::peak_kib).fold(0.0, f64::max));
            let reading = format!("{time}; for one agent {cpu} of CPU, {peak}");
            table.row(&format!("{count} agents on one link: all direct routes"), reading, String::new());
        });
    }
}

pub fn run(table: &mut Table) {
    with_switch(&[], |cluster, operator| measure_paths(table, cluster, operator));
}

fn measure_paths(table: &mut Table, cluster: &Cluster, operator: &Operator) {
    let hub = json!({"spec": {"edge": {"hubURLs": [operator.hub]}}});
    wait::until_ok("the config", || cluster.request("PATCH", &format!("{API}/moorlineconfigs/default"), &hub));
    let (folder, kubeconfig) = (cluster.plane.folder(), cluster.account_kubeconfig("moorline-agent"));
    let [mut a, mut b, relay] = [("a", 1), ("b", 2), ("relay", 3)].map(|(name, number)| {
        add_machine(cluster, name, number);
        start_agent(cluster, name, &kubeconfig)
    });
    let mut rows = |path: &str, ours: &[[f64; 3]], theirs: Option<[String; 3]>| {
        let measures =
            [format!("WireGuard, {path}: one TCP stream"), "64-byte packets".into(), "round-trip time".into()];
        for (column, (measure, reading)) in measures.iter().zip(summary(ours)).enumerate() {
            table.row(measure, reading, theirs.as_ref().map(|theirs| theirs[column].clone()).unwrap_or_default());
        }
    };

    // The two take turns, so that both meet the same noise.
    let (mut ours, mut theirs, rival) = (Vec::new(), Vec::new(), std::env::var_os("WIREGUARD_GO"));
    for _ in 0..ROUNDS {
        ours.push(measure_once(folder, FROM_A_TO_B));
        if let Some(binary) = &rival {
            let mut daemons = start_wireguard_go(binary, folder);
            theirs.push(measure_once(folder, "10.99.0.2"));
            daemons.iter_mut().for_each(|daemon| _ = daemon.stop());
        }
    }
    let theirs = match rival {
        Some(_) => summary(&theirs).map(|reading| format!("wireguard-go: {reading}")),
        None => [(); 3].map(|()| "set WIREGUARD_GO".into()),
    };
    rows("direct", &ours, Some(theirs));
    let block = "nft add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c ip saddr 192.0.2.1 drop";
    let dead_path = pause_during(folder, || drop(run_on("b", block)));
    rows("through a node", &[(); ROUNDS].map(|()| measure_once(folder, FROM_A_TO_B)), None);
    let dead_relay = pause_during(folder, || drop(relay));
    rows("through the hub", &[(); ROUNDS].map(|()| measure_once(folder, FROM_A_TO_B)), None);
    table.row("the pause when a direct path dies", measure::seconds(dead_path), String::new());
    table.row("the pause when a relay dies", measure::seconds(dead_relay), String::new());
    run_on("b", "nft delete table ip t");

    a.stop();
    b.stop();
    add_idle_peers(cluster);
    load::wait_for_leases(operator, PEERS + 3);
    let started = Instant::now();
    let [a, mut b] = ["a", "b"].map(|name| start_agent(cluster, name, &kubeconfig));
    for machine in ["a", "b"] {
        measure::time_until(started, Duration::from_millis(200), || {
            run_on(machine, "ip route").lines().count() > PEERS
        });
    }
    measure_once(folder, FROM_A_TO_B);
    table.row("Among 5,000 peers and at full speed: the sender's peak memory", measure::peak(&a), String::new());
    table.row("the receiver's", measure::peak(&b), String::new());
    let restart = pause_during(folder, || {
        b.stop();
        b = start_agent(cluster, "b", &kubeconfig);
    });
    table.row("the pause when an agent restarts", measure::seconds(restart), String::new());
}
