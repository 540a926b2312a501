//! The faults, and when each begins and ends.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use support::{
    link::State,
    process::{Process, Signal},
    servers::http,
};

use super::stage::{EDGES, MACHINES, Stage};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Operator(usize),
    Agent(usize),
    Edge(usize),
    ApiServer,
    Etcd,
    Bind,
    Consul,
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
    let mut faults =
        vec![(Target::ApiServer, Kill), (Target::Etcd, Compact), (Target::Bind, Kill), (Target::Consul, Kill)];
    faults.extend([Kill, Freeze, Cut, Silence].map(|kind| (Target::Operator(random.usize(..2)), kind)));
    faults.extend([Kill, Freeze, Silence, Reboot].map(|kind| (Target::Agent(random.usize(..MACHINES.len())), kind)));
    faults.extend([Kill, Freeze, Cut, Silence].map(|kind| (Target::Edge(random.usize(..EDGES.len())), kind)));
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
        Target::Bind => &mut stage.bind.process,
        Target::Consul => &mut stage.consul.process,
        Target::ApiServer | Target::Etcd => unreachable!("the control plane keeps its own processes"),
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
        (FaultKind::Freeze, _) => process(stage, target).signal(Signal::CONT),
        (FaultKind::Cut | FaultKind::Silence, _) => set_link(stage, target, State::Up),
        (_, Target::ApiServer) => stage.cluster.restart_api_server(),
        (_, Target::Operator(number)) => stage.replicas[number].operator.relaunch(),
        (_, Target::Edge(number)) => stage.edges[number].edge.restart(),
        (_, Target::Bind) => stage.bind.start_again(),
        (_, Target::Consul) => stage.consul.start_again(),
        (_, Target::Agent(number)) => {
            if kind == FaultKind::Reboot {
                stage.agents[number].machine.reboot();
            }
            stage.agents[number].relaunch();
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
