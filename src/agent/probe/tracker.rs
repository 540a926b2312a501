//! Chooses the peers of each round of probes, and turns their answers into a report.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::plan::{ProbePlan, Target};
use crate::{
    agent::family::Family,
    wellknown::agent_report::{PeerProblem, PeerReport},
};

/// A peer is reported only after this many failed rounds in a row. One lost packet or a restarting agent is normal.
const ROUNDS_TO_FAIL: u8 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Reachability {
    Healthy,
    /// The peer's kernel answers, but no agent does.
    KernelOnly,
    Unreachable(Family),
}

#[derive(Default)]
struct ProbedPeer {
    token: u64,
    /// The families that have not answered in this round.
    unanswered: Vec<Family>,
    has_agent_answered: bool,
    lost_rounds: u8,
    rounds_without_agent: u8,
    /// `None` until the first rounds have given a result.
    reachability: Option<Reachability>,
}

impl ProbedPeer {
    /// False while the peer has failed some rounds, but not yet enough to be reported.
    fn is_steady(&self) -> bool {
        let is_undecided = |failed_rounds: u8| (1..ROUNDS_TO_FAIL).contains(&failed_rounds);
        !is_undecided(self.lost_rounds) && !is_undecided(self.rounds_without_agent)
    }

    fn is_healthy(&self) -> bool {
        self.reachability == Some(Reachability::Healthy) && self.is_steady()
    }

    fn end_round(&mut self) {
        if let Some(family) = self.unanswered.first() {
            self.lost_rounds = self.lost_rounds.saturating_add(1);
            self.rounds_without_agent = 0;
            if self.lost_rounds >= ROUNDS_TO_FAIL {
                self.reachability = Some(Reachability::Unreachable(*family));
            }
        } else if self.has_agent_answered {
            (self.lost_rounds, self.rounds_without_agent) = (0, 0);
            self.reachability = Some(Reachability::Healthy);
        } else {
            self.lost_rounds = 0;
            self.rounds_without_agent = self.rounds_without_agent.saturating_add(1);
            if self.rounds_without_agent >= ROUNDS_TO_FAIL {
                self.reachability = Some(Reachability::KernelOnly);
            }
        }
    }
}

#[derive(Default)]
pub struct Tracker(BTreeMap<Arc<str>, ProbedPeer>);

impl Tracker {
    /// On each side, the peers up to the first healthy peer, whose agent probes the peers beyond it.
    fn sample<'a>(&self, plan: &'a ProbePlan) -> BTreeMap<&'a Arc<str>, &'a Target> {
        let mut sample = BTreeMap::new();
        for side in &plan.sides {
            for target in side {
                sample.insert(&target.name, target);
                if self.0.get(&target.name).is_some_and(ProbedPeer::is_healthy) {
                    break;
                }
            }
        }
        sample
    }

    /// Returns the addresses to probe, each with its token.
    pub fn begin_round(&mut self, plan: &ProbePlan) -> Vec<(IpAddr, u64)> {
        let sample = self.sample(plan);
        self.0.retain(|name, _| sample.contains_key(name));
        let mut probes = Vec::new();
        for Target { name, addresses } in sample.into_values() {
            // The token stays the same, so an answer that takes longer than a round counts in the next one.
            let new = || ProbedPeer { token: fastrand::u64(..), ..ProbedPeer::default() };
            let probed = self.0.entry(name.clone()).or_insert_with(new);
            probed.unanswered = addresses.iter().copied().map(Family::of).collect();
            probed.has_agent_answered = false;
            probes.extend(addresses.iter().map(|address| (*address, probed.token)));
        }
        probes
    }

    pub fn record_answer(&mut self, token: u64, family: Family, is_from_agent: bool) {
        if let Some(probed) = self.0.values_mut().find(|probed| probed.token == token) {
            probed.unanswered.retain(|awaited| *awaited != family);
            probed.has_agent_answered |= is_from_agent;
        }
    }

    pub fn has_every_answer(&self) -> bool {
        self.0.values().all(|probed| probed.unanswered.is_empty() && probed.has_agent_answered)
    }

    /// Returns the report, and whether it is final. If it is not, the next round should follow at once.
    pub fn end_round(&mut self, plan: &ProbePlan) -> (PeerReport, bool) {
        self.0.values_mut().for_each(ProbedPeer::end_round);
        let (mut report, mut is_final) = (PeerReport { skipped: plan.skipped.clone(), ..PeerReport::default() }, true);
        for name in self.sample(plan).into_keys() {
            let probed = self.0.get(name);
            is_final &= probed.is_some_and(ProbedPeer::is_steady);
            match probed.and_then(|probed| probed.reachability) {
                Some(Reachability::Healthy) => (report.reaches_any, report.watched) = (true, true),
                Some(Reachability::KernelOnly) => {
                    report.reaches_any = true;
                    report.kernel_only.push(name.clone());
                }
                Some(Reachability::Unreachable(family)) => {
                    report.unreachable.push(PeerProblem { name: name.clone(), detail: family.to_string() });
                }
                None => {}
            }
        }
        (report, is_final)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Peers 1 to 4 are on one side, and 5 to 8 on the other.
    fn plan() -> ProbePlan {
        let target =
            |number: u8| Target { name: number.to_string().into(), addresses: vec![[10, 0, 0, number].into()] };
        ProbePlan { sides: [(1..5).map(target).collect(), (5..9).map(target).collect()], ..ProbePlan::default() }
    }

    /// Returns the peers that were probed, and the report if it is final.
    fn round(tracker: &mut Tracker, lost: &[u8], without_agent: &[u8]) -> (Vec<u8>, Option<PeerReport>) {
        let mut probed = Vec::new();
        for (address, token) in tracker.begin_round(&plan()) {
            let IpAddr::V4(address) = address else { panic!() };
            let number = address.octets()[3];
            probed.push(number);
            if !lost.contains(&number) {
                tracker.record_answer(token, Family::V4, !without_agent.contains(&number));
            }
        }
        let (report, is_final) = tracker.end_round(&plan());
        (probed, is_final.then_some(report))
    }

    fn healthy() -> Option<PeerReport> {
        Some(PeerReport { reaches_any: true, watched: true, ..PeerReport::default() })
    }

    #[test]
    fn two_peers_are_probed_at_rest() {
        let mut tracker = Tracker::default();
        assert_eq!(round(&mut tracker, &[], &[]).1, healthy());
        assert_eq!(round(&mut tracker, &[], &[]), (vec![1, 5], healthy()));
    }

    #[test]
    fn a_few_losses_are_not_reported() {
        let mut tracker = Tracker::default();
        round(&mut tracker, &[], &[]);
        for _ in 1..ROUNDS_TO_FAIL {
            assert_eq!(round(&mut tracker, &[1], &[5]).1, None);
        }
        assert_eq!(round(&mut tracker, &[], &[]).1, healthy());
    }

    #[test]
    fn the_sample_extends_past_failing_peers() {
        let mut tracker = Tracker::default();
        round(&mut tracker, &[], &[]);
        let mut rounds = (0..=ROUNDS_TO_FAIL).map(|_| round(&mut tracker, &[1], &[2]));
        let (probed, report) = rounds.find(|(_, report)| report.is_some()).unwrap();
        let report = report.unwrap();
        assert_eq!(probed, [1, 2, 3, 5]);
        assert_eq!(report.names().map(|name| &**name).collect::<Vec<_>>(), ["1", "2"]);
        assert_eq!((report.unreachable.len(), report.watched), (1, true));
    }
}
