//! Decides whose word counts for each neighbour's pods: the neighbour's own, its silence, or the cloud's.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::protocol::Report;
use crate::edge::node::{objects::Members, overrides::PodStates};

/// A neighbour that has not been heard for this long counts as dead. Its daemon restarts in less.
pub const SILENCE: Duration = Duration::from_secs(6);

/// The neighbours that have been heard at least once, by name. The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct Neighbours(BTreeMap<String, Neighbour>);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Neighbour {
    /// Its last report.
    pods: PodStates,
    verdict: Verdict,
    /// The run and the serial of that report.
    #[serde(skip)]
    position: (u64, u64),
    /// `None` if it has not been heard since the daemon started.
    #[serde(skip)]
    last_heard: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Verdict {
    Live,
    Dead,
    /// It is silent, but the cloud is reachable and calls it Ready.
    LeftToCloud,
}

impl Neighbours {
    /// Records a message. Returns whether [`Self::judge`] has something new to consider.
    pub fn hear(&mut self, name: &str, report: Option<&Report>, now: Instant) -> bool {
        let known = self.0.get_mut(name);
        let is_newer = |report: &&Report| {
            known.as_ref().is_none_or(|known| known.position.0 != report.run || known.position.1 < report.serial)
        };
        match (report.filter(is_newer), known) {
            (Some(report), _) => {
                let (pods, position) = (report.pod_states(), (report.run, report.serial));
                self.0.insert(name.into(), Neighbour { pods, verdict: Verdict::Live, position, last_heard: Some(now) });
                true
            }
            (None, Some(known)) => {
                known.last_heard = Some(now);
                known.verdict != Verdict::Live
            }
            (None, None) => false,
        }
    }

    /// Updates the verdicts. Returns whether a live neighbour has just fallen silent.
    pub fn judge(&mut self, members: &Members, is_cloud_reachable: bool, started: Instant, now: Instant) -> bool {
        // A node that has withdrawn its announcement no longer speaks, and its silence means nothing.
        self.0.retain(|name, _| members.get(name).is_some_and(|member| member.link.is_some()));
        let mut has_lost_one = false;
        for (name, neighbour) in &mut self.0 {
            let is_recent = now.duration_since(neighbour.last_heard.unwrap_or(started)) < SILENCE;
            let verdict = match neighbour.last_heard {
                Some(_) if is_recent => Verdict::Live,
                // Just after its own start, this node goes on from what it knew.
                None if is_recent => neighbour.verdict,
                _ if is_cloud_reachable && members.get(name).is_some_and(|member| member.ready) => Verdict::LeftToCloud,
                _ => Verdict::Dead,
            };
            has_lost_one |= neighbour.verdict == Verdict::Live && verdict != Verdict::Live;
            neighbour.verdict = verdict;
        }
        has_lost_one
    }

    pub fn last_heard(&self, name: &str) -> Option<Instant> {
        self.0.get(name)?.last_heard
    }

    /// The pods of each neighbour for which the cloud's word does not count. A dead neighbour has none.
    pub fn words(&self) -> BTreeMap<String, PodStates> {
        let word = |neighbour: &Neighbour| match neighbour.verdict {
            Verdict::Live => Some(neighbour.pods.clone()),
            Verdict::Dead => Some(PodStates::new()),
            Verdict::LeftToCloud => None,
        };
        self.0.iter().filter_map(|(name, neighbour)| Some((name.clone(), word(neighbour)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        edge::{node::overrides::PodState, site::Member},
        wellknown::site::Announcement,
    };

    fn members(ready: bool) -> Members {
        [("b".into(), Member { ready, link: Some(Announcement::new("key".into(), 1)), ..Member::default() })].into()
    }

    fn report(run: u64, serial: u64, pods: u8) -> Report {
        let state = |pod| (format!("{pod}"), PodState { addresses: vec![[10, 0, 0, pod].into()], ready: true });
        Report::new(run, serial, &(0..pods).map(state).collect())
    }

    /// `None` if the cloud's word counts.
    fn pods_of_b(neighbours: &Neighbours) -> Option<usize> {
        neighbours.words().get("b").map(BTreeMap::len)
    }

    #[test]
    fn silence_counts_only_after_a_word_and_not_against_a_reachable_cloud() {
        for (was_heard, seconds, is_cloud_reachable, is_ready, expected) in [
            (true, 5, true, false, Some(1)),
            (true, 5, false, true, Some(1)),
            (true, 6, false, true, Some(0)),
            (true, 6, true, false, Some(0)),
            (true, 6, true, true, None),
            (false, 60, false, true, None),
        ] {
            let (mut neighbours, start) = (Neighbours::default(), Instant::now());
            neighbours.hear("b", was_heard.then(|| report(1, 1, 1)).as_ref(), start);
            neighbours.judge(&members(is_ready), is_cloud_reachable, start, start + Duration::from_secs(seconds));
            assert_eq!(pods_of_b(&neighbours), expected, "{was_heard} {seconds} {is_cloud_reachable} {is_ready}");
        }
    }

    #[test]
    fn an_overtaken_report_is_ignored_but_a_new_run_is_not() {
        let mut neighbours = Neighbours::default();
        for (run, serial, pods, expected) in [(7, 2, 2, 2), (7, 1, 1, 2), (3, 1, 4, 4)] {
            neighbours.hear("b", Some(&report(run, serial, pods)), Instant::now());
            assert_eq!(pods_of_b(&neighbours), Some(expected));
        }
    }

    #[test]
    fn a_restart_goes_on_from_the_stored_verdicts() {
        for (verdict, at_first) in [("Live", Some(1)), ("Dead", Some(0)), ("LeftToCloud", None)] {
            let stored = format!(
                r#"{{"b":{{"pods":{{"u":{{"addresses":["10.0.0.1"],"ready":true}}}},"verdict":"{verdict}"}}}}"#
            );
            let (mut neighbours, start): (Neighbours, _) = (serde_json::from_str(&stored).unwrap(), Instant::now());
            assert_eq!(serde_json::to_string(&neighbours).unwrap(), stored);
            neighbours.judge(&members(true), false, start, start + SILENCE / 2);
            assert_eq!(pods_of_b(&neighbours), at_first);
            neighbours.judge(&members(true), false, start, start + SILENCE);
            assert_eq!(pods_of_b(&neighbours), Some(0));
        }
    }
}
