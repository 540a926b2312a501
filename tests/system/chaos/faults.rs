//! The faults, and when each begins and ends.

use std::{fs, net::Ipv4Addr, path::PathBuf, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::API,
    link::State,
    process::{Process, Signal},
    servers::http,
};

use super::{
    scenario::Scenario,
    site,
    stage::{EDGES, MACHINES, NOISY_NAMESPACE, Stage},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Operator(usize),
    Agent(usize),
    Edge(usize),
    ApiServer,
    Etcd,
    ZoneHost,
    Consul,
    Tenant,
    Site,
    /// With the number of the machine behind it.
    Router(usize),
}

impl Target {
    /// Moorline's own, in the order of an upgrade.
    pub fn processes() -> impl Iterator<Item = Self> {
        (0..2).map(Self::Operator).chain((0..MACHINES.len()).map(Self::Agent)).chain((0..EDGES.len()).map(Self::Edge))
    }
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
    /// The router takes the public address with this last byte, and forgets its flows.
    Rebind(u8),
    /// The target's wall clock jumps by this many seconds, and later jumps back.
    ClockJump(i64),
    Upgrade,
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
fn one_of_each(random: &mut Rng, scenario: Scenario) -> Vec<(Target, FaultKind)> {
    use FaultKind::*;
    let mut faults = vec![
        (Target::ApiServer, Kill),
        (Target::Etcd, Compact),
        (Target::ZoneHost, Kill),
        (Target::Consul, Kill),
        (Target::Tenant, Flood),
        (Target::Site, Silence),
    ];
    faults.extend([Kill, Freeze, Cut, Silence, Throttle].map(|kind| (Target::Operator(random.usize(..2)), kind)));
    faults.extend(
        [Kill, Freeze, Silence, Reboot, FullDisk].map(|kind| (Target::Agent(random.usize(..MACHINES.len())), kind)),
    );
    faults.extend([Kill, Freeze, Cut, Silence, FullDisk].map(|kind| (Target::Edge(random.usize(..EDGES.len())), kind)));
    if scenario.has_nat {
        faults.extend([1, 2].map(|number| (Target::Router(number), Rebind(180 + 20 * number as u8 + random.u8(..20)))));
        // Only this machine can relay.
        faults.push((Target::Agent(0), Freeze));
    }
    if scenario.has_clock_jumps {
        let mut jump = || ClockJump([600, 7200, 40 * 86_400][random.usize(..3)] * if random.bool() { 1 } else { -1 });
        faults.extend(Target::processes().map(|target| (target, jump())));
    }
    random.shuffle(&mut faults);
    faults
}

impl Schedule {
    /// Every kind comes once in each 30 seconds. Faults overlap, but a target has one at a time, apart from its clock.
    pub fn draw(random: &mut Rng, length: Duration, scenario: Scenario) -> Self {
        let mut drawn: Vec<_> =
            (0..length.as_secs().div_ceil(30)).flat_map(|_| one_of_each(random, scenario)).collect();
        let spacing = drawn.len() / Target::processes().count();
        for (number, target) in Target::processes().enumerate().filter(|_| scenario.upgrades) {
            drawn.insert(number * spacing + 1, (target, FaultKind::Upgrade));
        }
        let (gap, mut faults) = (length / (drawn.len() as u32 + 1), Vec::<Fault>::new());
        for (number, (target, kind)) in (0..).zip(drawn) {
            let begins = gap * number + gap.mul_f64(random.f64());
            let lasts = match target {
                _ if kind == FaultKind::Upgrade => 0..1,
                // Short, because no change can be made meanwhile.
                Target::ApiServer => 0..1_000,
                // Long enough to lose the lease.
                Target::Operator(_) if random.bool() => 16_000..22_000,
                _ => 500..8_000,
            };
            let is_jump = |kind| matches!(kind, FaultKind::ClockJump(_));
            let is_replaced = |earlier: &&mut Fault| earlier.target == target && is_jump(earlier.kind) == is_jump(kind);
            for earlier in faults.iter_mut().filter(is_replaced) {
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
        Target::Agent(number) => {
            let machine = stage.routers.get(&number).map_or(&stage.agents[number].machine, |router| &router.machine);
            if state == State::Up { machine.restore_uplink() } else { machine.drop_uplink() }
        }
        Target::Site => site::set_split(state != State::Up),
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
        (FaultKind::Rebind(host), _) => {
            let Target::Router(number) = target else { unreachable!("{target:?} is not a router") };
            stage.routers[&number].move_to(Ipv4Addr::new(192, 0, 2, host));
        }
        (FaultKind::ClockJump(seconds), _) => stage.clocks[&target].set_offset(seconds),
        (FaultKind::Upgrade, _) => stage.binaries[&target].upgrade(),
        (FaultKind::Kill | FaultKind::Reboot, _) => process(stage, target).kill(),
        (FaultKind::Freeze, _) => process(stage, target).signal(Signal::STOP),
        (FaultKind::Cut, _) => set_link(stage, target, State::Cut),
        (FaultKind::Silence, _) => set_link(stage, target, State::Silent),
        (FaultKind::Compact, _) => compact(stage),
    }
}

fn end(stage: &mut Stage, target: Target, kind: FaultKind) {
    match (kind, target) {
        (_, Target::Etcd | Target::Router(_)) => {}
        (FaultKind::ClockJump(_), _) => stage.clocks[&target].set_offset(0),
        (FaultKind::Throttle, _) => api_proxy(stage, target).fail(|_| None),
        (FaultKind::FullDisk, _) => fs::remove_file(filler(stage, target)).unwrap(),
        // If the API server is down just now, the bindings stay, and must do no harm either.
        (_, Target::Tenant) => _ = stage.cluster.request("DELETE", &noisy_bindings(), &Value::Null),
        (FaultKind::Freeze, _) => process(stage, target).signal(Signal::CONT),
        (FaultKind::Cut | FaultKind::Silence, _) => set_link(stage, target, State::Up),
        (_, Target::ApiServer) => stage.cluster.restart_api_server(),
        (_, Target::ZoneHost) => stage.zone_host.set_failing(false),
        (_, Target::Consul) => stage.consul.start_again(),
        (FaultKind::Reboot, Target::Agent(number)) => {
            stage.agents[number].machine.reboot();
            stage.boots[number] += 1;
            stage.restart(target);
        }
        _ => stage.restart(target),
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
