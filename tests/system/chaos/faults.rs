//! The faults, and when each begins and ends.

use std::{fs, path::PathBuf, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::API,
    link::State,
    process::{Process, Signal},
    servers::http,
};

use super::stage::{EDGES, MACHINES, NOISY_NAMESPACE, Stage};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Operator(usize),
    Agent(usize),
    Edge(usize),
    ApiServer,
    Etcd,
    ZoneHost,
    Consul,
    Tenant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    Kill,
    Freeze,
    /// The target's connections are closed.
    Cut,
    /// The target's packets are dropped silently.
    Silence,
    Reboot,
    Compact,
    /// The API server answers most of the target's requests with 429.
    Throttle,
    FullDisk,
    /// Large bindings are created at once, and later deleted at once.
    Flood,
}

struct Fault {
    target: Target,
    kind: FaultKind,
    begins: Duration,
    ends: Duration,
    begun: bool,
    ended: bool,
}

pub struct Schedule(Vec<Fault>);

/// One fault of each kind, in random order.
fn one_of_each(random: &mut Rng) -> Vec<(Target, FaultKind)> {
    use FaultKind::*;
    let mut faults = vec![
        (Target::ApiServer, Kill),
        (Target::Etcd, Compact),
        (Target::ZoneHost, Kill),
        (Target::Consul, Kill),
        (Target::Tenant, Flood),
    ];
    faults.extend([Kill, Freeze, Cut, Silence, Throttle].map(|kind| (Target::Operator(random.usize(..2)), kind)));
    faults.extend(
        [Kill, Freeze, Silence, Reboot, FullDisk].map(|kind| (Target::Agent(random.usize(..MACHINES.len())), kind)),
    );
    faults.extend([Kill, Freeze, Cut, Silence, FullDisk].map(|kind| (Target::Edge(random.usize(..EDGES.len())), kind)));
    random.shuffle(&mut faults);
    faults
}

impl Schedule {
    /// Every kind comes once in each 30 seconds. Faults overlap, but a target has one at a time.
    pub fn draw(random: &mut Rng, length: Duration) -> Self {
        let drawn: Vec<_> = (0..length.as_secs().div_ceil(30)).flat_map(|_| one_of_each(random)).collect();
        let (gap, mut faults) = (length / (drawn.len() as u32 + 1), Vec::<Fault>::new());
        for (number, (target, kind)) in (0..).zip(drawn) {
            let begins = gap * number + gap.mul_f64(random.f64());
            let lasts = match target {
                // Short, because no change can be made meanwhile.
                Target::ApiServer => 0..1_000,
                // Long enough to lose the lease.
                Target::Operator(_) if random.bool() => 16_000..22_000,
                _ => 500..8_000,
            };
            for earlier in faults.iter_mut().filter(|earlier| earlier.target == target) {
                earlier.ends = earlier.ends.min(begins);
            }
            let ends = begins + Duration::from_millis(random.u64(lasts));
            faults.push(Fault { target, kind, begins, ends, begun: false, ended: false });
        }
        Self(faults)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn advance(&mut self, stage: &mut Stage, now: Duration) {
        for Fault { target, kind, begins, ends, begun, ended } in &mut self.0 {
            if *begins <= now && !std::mem::replace(begun, true) {
                println!("{begins:6.1?} to {ends:6.1?}: {kind:?} {target:?}");
                begin(stage, *target, *kind);
            }
            if *ends <= now && !std::mem::replace(ended, true) {
                end(stage, *target, *kind);
            }
        }
    }
}

fn process(stage: &mut Stage, target: Target) -> &mut Process {
    let process = match target {
        Target::Operator(number) => &mut stage.replicas[number].operator.process,
        Target::Agent(number) => &mut stage.agents[number].process,
        Target::Edge(number) => &mut stage.edges[number].edge.process,
        Target::Consul => &mut stage.consul.process,
        _ => unreachable!("{target:?} has no process of its own here"),
    };
    assert!(process.is_running(), "{target:?} has ended by itself");
    process
}

fn set_link(stage: &Stage, target: Target, state: State) {
    match target {
        Target::Operator(number) => stage.replicas[number].api_link.set(state),
        Target::Edge(number) => stage.edges[number].set_uplink(state),
        Target::Agent(number) if state == State::Up => stage.agents[number].machine.restore_uplink(),
        Target::Agent(number) => stage.agents[number].machine.drop_uplink(),
        _ => unreachable!("{target:?} has no link"),
    }
}

fn begin(stage: &mut Stage, target: Target, kind: FaultKind) {
    match (kind, target) {
        (FaultKind::Kill, Target::ApiServer) => stage.cluster.plane.kill_api_server(),
        (_, Target::ZoneHost) => stage.zone_host.set_failing(true),
        (FaultKind::Throttle, _) => api_proxy(stage, target).fail(|_| (fastrand::u8(..5) > 0).then_some(429)),
        (FaultKind::FullDisk, _) => assert!(fs::write(filler(stage, target), vec![1; 17 << 20]).is_err()),
        (FaultKind::Flood, _) => flood(stage),
        (FaultKind::Kill | FaultKind::Reboot, _) => process(stage, target).kill(),
        (FaultKind::Freeze, _) => process(stage, target).signal(Signal::STOP),
        (FaultKind::Cut, _) => set_link(stage, target, State::Cut),
        (FaultKind::Silence, _) => set_link(stage, target, State::Silent),
        (FaultKind::Compact, _) => compact(stage),
    }
}

fn end(stage: &mut Stage, target: Target, kind: FaultKind) {
    match (kind, target) {
        (FaultKind::Compact, _) | (_, Target::Etcd) => {}
        (FaultKind::Throttle, _) => api_proxy(stage, target).fail(|_| None),
        (FaultKind::FullDisk, _) => fs::remove_file(filler(stage, target)).unwrap(),
        // If the API server is down just now, the bindings stay, and must do no harm either.
        (_, Target::Tenant) => _ = stage.cluster.request("DELETE", &noisy_bindings(), &Value::Null),
        (FaultKind::Freeze, _) => process(stage, target).signal(Signal::CONT),
        (FaultKind::Cut | FaultKind::Silence, _) => set_link(stage, target, State::Up),
        (_, Target::ApiServer) => stage.cluster.restart_api_server(),
        (_, Target::Operator(number)) => stage.replicas[number].operator.relaunch(),
        (_, Target::Edge(number)) => stage.edges[number].edge.restart(),
        (_, Target::ZoneHost) => stage.zone_host.set_failing(false),
        (_, Target::Consul) => stage.consul.start_again(),
        (_, Target::Agent(number)) => {
            if kind == FaultKind::Reboot {
                stage.agents[number].machine.reboot();
                stage.boots[number] += 1;
            }
            stage.agents[number].relaunch();
        }
    }
}

fn api_proxy(stage: &Stage, target: Target) -> &ApiProxy {
    let Target::Operator(number) = target else { unreachable!("{target:?} has no proxy") };
    &stage.replicas[number].api_proxy
}

/// The file that takes all the free space on the target's disk.
fn filler(stage: &Stage, target: Target) -> PathBuf {
    match target {
        Target::Agent(number) => stage.agents[number].disk.state_dir.join("filler"),
        Target::Edge(number) => stage.edges[number].edge.state_dir.join("filler"),
        _ => unreachable!("{target:?} has no disk"),
    }
}

fn noisy_bindings() -> String {
    format!("{API}/namespaces/{NOISY_NAMESPACE}/dnsbindings")
}

/// The names are in the default zone, which the model does not cover.
fn flood(stage: &Stage) {
    let targets: Vec<_> = (1..=50).map(|host| format!("198.51.100.{host}")).collect();
    for group in 0..10 {
        let names: Vec<_> = (0..250).map(|each| format!("noise-{group}-{each}.moorline.internal")).collect();
        let (metadata, spec) =
            (json!({"name": format!("noise-{group}")}), json!({"names": names, "source": {"targets": targets}}));
        let binding =
            json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsBinding", "metadata": metadata, "spec": spec});
        if let Err((400 | 422, message)) = stage.cluster.request("POST", &noisy_bindings(), &binding) {
            panic!("the noisy binding is invalid: {message}");
        }
    }
}

/// Compacts all of etcd's history.
fn compact(stage: &Stage) {
    let call = |path, body: Value| http(stage.cluster.plane.etcd_address, path, "Accept: */*", &body.to_string());
    // The write makes a revision that nobody has compacted yet.
    let written = call("POST /v3/kv/put", json!({"key": "Y2hhb3M="})).unwrap();
    let written: Value = serde_json::from_str(&written).unwrap();
    call("POST /v3/kv/compaction", json!({"revision": written["header"]["revision"]})).unwrap();
}
