//! Faults at random while the cluster churns. docs/testing.md says how to run it.
//!
//! ```text
//! churn ──▶ API server ──▶ 2 operators ──▶ 3 DNS providers ─┐   throughout: invariants
//!               │               └────────▶ 2 edge processes ┼─▶ at the end: observed = model
//!               └────────────────────────▶ 3 agents ────────┘
//! ```
//!
//! The seed fixes the changes and the faults, but not how they fall between the processes' own steps.

mod binary;
mod churn;
mod clock;
mod faults;
mod invariants;
mod model;
mod observed;
mod restore;
mod scenario;
mod site;
mod stage;
mod status;
mod takeover;
mod traffic;
mod zone_host;

use std::{
    collections::BTreeSet,
    env,
    time::{Duration, Instant},
};

use churn::{Churn, NODES};
use faults::Schedule;
use invariants::Invariants;
use model::Model;
use scenario::{Backend, Finale, Scenario};
use stage::Stage;
use support::{link::State, programs, wait};
use traffic::Traffic;

use crate::{
    lab::{self, Capture},
    network::agent,
};

const TIME_TO_SETTLE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(250);

/// What one place holds, a line for each thing.
type Facts = BTreeSet<String>;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Prints the seed last, below the logs of a failure.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {0} failed; run it again with CHAOS_SEEDS={0} scripts/chaos.sh", self.0);
        }
    }
}

#[test]
fn the_system_converges_after_random_faults() {
    lab::run(|lab| {
        let chosen = setting("CHAOS_SEED");
        let seed = Seed(chosen.unwrap_or(1));
        let scenario = Scenario::of(seed.0);
        let needed = [&["consul", "bridge", "tcpdump", "faketime"], scenario.zone_host.programs()].concat();
        if !agent::can_run() || !programs::needs(&needed) || !binary::can_run(scenario) {
            return;
        }
        println!("seed {}: {scenario:?}", seed.0);
        let length = Duration::from_secs(setting("CHAOS_SECONDS").unwrap_or(30));
        let mut random = fastrand::Rng::with_seed(seed.0);
        let (mut churn, mut schedule) = (Churn::new(random.fork()), Schedule::draw(&mut random, length, scenario));

        let mut stage = Stage::start(lab, scenario);
        let capture = (scenario.backend == Backend::Wireguard).then(|| Capture::start(stage.cluster.plane.folder()));
        let mut traffic = Traffic::new(lab, &stage);
        churn.populate(&stage);
        let invariants = Invariants::watch(&stage);
        settle(&stage, &invariants);

        // The clock stands still while a server starts, which on a busy machine would leave no time for churn.
        let mut churned = Duration::ZERO;
        while churned < length {
            schedule.advance(&mut stage, churned);
            let started = Instant::now();
            churn.step(&stage);
            traffic.send(&stage);
            churned += started.elapsed();
            invariants.assert_unbroken();
        }
        schedule.advance(&mut stage, Duration::MAX);
        let settled = settle(&stage, &invariants);
        println!(
            "seed {}: settled {settled:.1?} after {} faults and {} changes",
            seed.0,
            schedule.len(),
            churn.accepted
        );

        assert_edge_copies_are_on_disk(&mut stage);
        match scenario.finale {
            Finale::Takeovers => {
                let times = takeover::measure(&mut stage);
                println!("seed {}: {times}", seed.0);
                // Under `make test` the machine is shared with other tests, so only a chosen seed has time limits.
                if chosen.is_some() {
                    times.assert_within_limits();
                }
            }
            Finale::EtcdRestore => {
                restore::restore_etcd(&mut stage, &mut churn, |stage| _ = settle(stage, &invariants))
            }
            Finale::DeletedCrds => restore::delete_and_restore_crds(&stage, &mut random),
            Finale::SilentBreakage => {
                churn.leave_only_healthy_nodes(&stage);
                status::assert_matches_the_model(&stage);
                status::assert_shows_a_silent_breakage(&stage);
            }
        }
        settle(&stage, &invariants);
        // Without new changes, an operator that did nothing any more would pass.
        (0..50).for_each(|_| churn.step(&stage));
        churn.leave_only_healthy_nodes(&stage);
        settle(&stage, &invariants);
        traffic.assert_flows(&stage);
        if !scenario.upgrades {
            site::assert_linked(&stage);
        }
        for site in &stage.edges {
            for tunnel in &stage.tunnels {
                wait::until_eq("the tunnel", || tunnel.who(site.node, site.kubelet_port), site.node);
            }
        }
        status::assert_matches_the_model(&stage);
        assert_eq!(capture.map(|capture| capture.clear_text()).unwrap_or_default(), [""; 0], "packets in clear");
        stage.assert_no_crash();
        println!("seed {}: {}", seed.0, invariants.finish());
    });
}

/// Waits until every place holds what the model says, and gives the time that it took.
#[track_caller]
fn settle(stage: &Stage, invariants: &Invariants) -> Duration {
    let started = Instant::now();
    loop {
        invariants.assert_unbroken();
        let differences = Model::read(stage).map_or_else(|error| vec![error], |model| compare(stage, &model));
        let taken = started.elapsed();
        assert!(taken <= TIME_TO_SETTLE, "not settled in {TIME_TO_SETTLE:?}:\n{}", differences.join("\n"));
        if differences.is_empty() {
            return taken;
        }
        std::thread::sleep(PAUSE);
    }
}

fn compare(stage: &Stage, model: &Model) -> Vec<String> {
    [model.nodes_left_out(), compare_outside(stage, model), compare_edges(stage, model)].concat()
}

/// The DNS servers and the machines' kernels.
fn compare_outside(stage: &Stage, model: &Model) -> Vec<String> {
    let mut found = Vec::new();
    for (number, replica) in stage.replicas.iter().enumerate() {
        let held = observed::zone(replica.operator.dns, stage::BUILT_IN_ZONE);
        found.extend(differences(&format!("operator {number}'s DNS"), held, &model.built_in_zone()));
    }
    found.extend(differences("the external zone", stage.zone_host.reader()(), &model.external_zone()));
    found.extend(differences("Consul", observed::catalog(stage.consul.http), &model.catalog()));
    for machine in stage.agents.iter().map(|agent| &agent.machine) {
        let place = format!("{}'s kernel", machine.name);
        found.extend(differences(&place, observed::routes(machine, stage.scenario), &model.routes(&machine.name)));
    }
    found
}

fn compare_edges(stage: &Stage, model: &Model) -> Vec<String> {
    let each = |site: &stage::EdgeSite| {
        differences(&format!("{}'s copy", site.node), observed::copy(&site.edge), &model.copy(site.node))
    };
    stage.edges.iter().flat_map(each).collect()
}

fn differences(place: &str, held: Result<Facts, String>, wanted: &Facts) -> Vec<String> {
    match held {
        Err(error) => vec![format!("{place} cannot be read: {error}")],
        Ok(held) => {
            let missing = wanted.difference(&held).map(|fact| format!("{place} lacks {fact}"));
            missing.chain(held.difference(wanted).map(|fact| format!("{place} should not have {fact}"))).collect()
        }
    }
}

/// A local API that is online could be passing on the API server's answers.
fn assert_edge_copies_are_on_disk(stage: &mut Stage) {
    let model = Model::read(stage).unwrap();
    for site in &mut stage.edges {
        site.set_uplink(State::Cut);
        site.edge.restart();
    }
    // The agents and the operator still write to the Nodes, so a copy may have a later version than the model.
    let without_node_details = |facts: Facts| -> Facts {
        let shorten =
            |fact: String| if fact.starts_with(NODES) { fact.split(' ').next().unwrap().into() } else { fact };
        facts.into_iter().map(shorten).collect()
    };
    let compare = |site: &stage::EdgeSite| {
        let held = observed::copy(&site.edge).map(without_node_details);
        differences(&format!("{}'s copy", site.node), held, &without_node_details(model.copy(site.node)))
    };
    let found: Vec<_> = stage.edges.iter().flat_map(compare).collect();
    assert!(found.is_empty(), "after a restart with no uplink:\n{}", found.join("\n"));
    stage.edges.iter().for_each(|site| site.set_uplink(State::Up));
}
