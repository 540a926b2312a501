//! Chooses the path to one peer, and decides which pings to send. It does no I/O, and is given the time.
//!
//! Traffic uses only a path that a pong has proven. That path is checked while traffic flows. When it is relayed, in
//! doubt or missing, a *search* pings the other paths in rounds that grow further apart.

mod path;

use std::time::{Duration, Instant};

pub use path::{Path, PathKind, Ping, Purpose, Via};

const MAX_PATHS: usize = 32;
/// While traffic flows, the path is pinged this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(400);
/// Traffic counts as flowing for this long after a packet.
const FLOWING: Duration = Duration::from_millis(300);
/// A packet waits this long for a path, and a search goes on for this long after a packet.
pub const WANTED_FOR: Duration = Duration::from_secs(10);
/// After this long without traffic, the next packet starts a search afresh.
const SEARCH_REMEMBERED_FOR: Duration = Duration::from_secs(60);
const FIRST_ROUND_INTERVAL: Duration = Duration::from_millis(200);
/// More packets than this between two rounds are real traffic. The agents' own probes send fewer.
const BUSY_PACKETS: u32 = 8;
/// The rounds after which a peer with no path is taken to be down.
const URGENT_ROUNDS: u32 = 20;
/// An address that the peer has once had, and that has never worked, is tried for this long.
const CANDIDATE_LIFETIME: Duration = Duration::from_secs(180);

/// What the rest of the agent expects of the paths to a peer.
#[derive(Clone, Copy, Default)]
pub struct Policy {
    /// How often to ping an idle path, so that NAT routers keep it open.
    pub keepalive: Option<Duration>,
    /// How often to look for a direct path even with no traffic. It is set for this node's relays.
    pub retry: Option<Duration>,
    /// Otherwise relays carry only the probes by which a direct path is found.
    pub relays_carry_traffic: bool,
}

#[derive(Default)]
pub struct Paths {
    all: Vec<Path>,
    current: Option<Via>,
    /// The peer answers no probes, so its one address is used unproven.
    is_fixed: bool,
    /// When pod traffic last wanted a path.
    wanted_at: Option<Instant>,
    /// When the path last carried anything, relayed packets included.
    used_at: Option<Instant>,
    large_sent_at: Option<Instant>,
    packets_since_round: u32,
    rounds: u32,
    last_round: Option<Instant>,
    was_in_doubt: bool,
    last_punch: Option<Instant>,
    last_ping_back: Option<Instant>,
}

fn is_within(time: Option<Instant>, span: Duration, now: Instant) -> bool {
    time.is_some_and(|time| now - time < span)
}

impl Paths {
    /// Replaces all paths with one that needs no proof.
    pub fn fix(&mut self, via: Via, kind: PathKind, now: Instant) {
        if self.current != Some(via) {
            let mut path = Path::new(via, kind, now);
            (path.working_since, path.fits_largest) = (Some(now), true);
            (self.all, self.current, self.is_fixed) = (vec![path], Some(via), true);
        }
    }

    pub fn current(&self) -> Option<&Path> {
        self.get(self.current?)
    }

    pub fn get(&self, via: Via) -> Option<&Path> {
        self.all.iter().find(|path| path.via == via)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        self.all.iter()
    }

    /// Whether pod traffic has found no path although the first rounds are over.
    pub fn has_failed(&self) -> bool {
        self.current.is_none() && self.rounds > 4
    }

    /// Adds a path to try, unless it is known. `None` if there is no room.
    pub fn learn(&mut self, via: Via, kind: PathKind, now: Instant) -> Option<&mut Path> {
        if self.get(via).is_none() {
            if self.all.len() >= MAX_PATHS {
                let spare = self.all.iter().enumerate().filter(|(_, path)| !path.is_announced && !path.is_working());
                let (oldest, _) = spare.min_by_key(|(_, path)| path.heard_at)?;
                self.all.remove(oldest);
            }
            self.all.push(Path::new(via, kind, now));
        }
        self.all.iter_mut().find(|path| path.via == via)
    }

    pub fn forget_announcements(&mut self) {
        self.all.iter_mut().for_each(|path| path.is_announced = false);
    }

    /// Pod traffic needs a path of any kind.
    pub fn want(&mut self, packets: u32, has_large: bool, now: Instant) {
        if !is_within(self.wanted_at, WANTED_FOR, now) {
            // A peer that is down gets one round for each of the agent's own probes, and not a whole search.
            if !is_within(self.wanted_at, SEARCH_REMEMBERED_FOR, now) {
                self.restart_search();
            } else if self.current.is_none() {
                self.last_round = None;
            }
        }
        (self.wanted_at, self.used_at) = (Some(now), Some(now));
        self.packets_since_round = self.packets_since_round.saturating_add(packets);
        if has_large {
            self.large_sent_at = Some(now);
        }
    }

    pub fn was_wanted_within(&self, span: Duration, now: Instant) -> bool {
        is_within(self.wanted_at, span, now)
    }

    /// Something needs a direct path: a packet that is relayed through or to the peer.
    pub fn want_direct(&mut self, now: Instant) {
        self.used_at = Some(now);
    }

    /// Something has changed that may have opened a path.
    pub fn restart_search(&mut self) {
        (self.rounds, self.last_round) = (0, None);
    }

    /// Something authentic has come from the peer on `via`. Returns a ping, unless the path is known to work.
    pub fn on_heard(&mut self, via: Via, kind: PathKind, now: Instant) -> Option<Ping> {
        let may_ping = !is_within(self.last_ping_back, FIRST_ROUND_INTERVAL / 4, now);
        let path = self.learn(via, kind, now)?;
        path.heard_at = now;
        let is_new = path.pinged_at.is_none();
        let ping = (!path.is_working() && (may_ping || is_new)).then(|| path.ping(Purpose::Check, now))?;
        self.last_ping_back = Some(now);
        Some(ping)
    }

    /// Returns whether the pong answers a ping. `kind` is what the path has turned out to be.
    pub fn on_pong(&mut self, via: Via, kind: PathKind, token: u64, now: Instant) -> bool {
        let Some(path) = self.all.iter_mut().find(|path| path.via == via) else { return false };
        let is_answer = path.on_pong(token, now);
        if is_answer {
            path.kind = kind;
        }
        is_answer
    }

    /// Pings every direct path that does not work. Two NAT routers let packets through once both sides have done so.
    pub fn punch(&mut self, now: Instant) -> Vec<Ping> {
        if is_within(self.last_punch, FIRST_ROUND_INTERVAL / 2, now) {
            return Vec::new();
        }
        self.last_punch = Some(now);
        let closed = self.all.iter_mut().filter(|path| path.via.is_direct() && !path.is_working());
        closed.map(|path| path.ping(Purpose::Check, now)).collect()
    }

    /// Pings `via` now, if it is a known path.
    pub fn check(&mut self, via: Via, now: Instant) -> Option<Ping> {
        let path = self.all.iter_mut().find(|path| path.via == via)?;
        (!self.is_fixed && !is_within(path.pinged_at, FIRST_ROUND_INTERVAL, now))
            .then(|| path.ping(Purpose::Check, now))
    }

    /// Repeats a search's ping through a relay that has only now been reached.
    pub fn resume(&mut self, via: Via, now: Instant) -> Option<Ping> {
        let could_help = self.current().is_none_or(|path| path.via == Via::Hub || path.is_in_doubt(now));
        let path = self.all.iter_mut().find(|path| path.via == via && path.waiting.is_some())?;
        (could_help && is_within(self.wanted_at, WANTED_FOR, now)).then(|| path.ping(Purpose::Search, now))
    }

    /// Chooses the current path, and returns the pings that are due. `relays` gives the relays for a round's number.
    pub fn plan(&mut self, policy: Policy, now: Instant, relays: impl FnOnce(u32) -> Vec<Via>) -> Vec<Ping> {
        if self.is_fixed {
            return Vec::new();
        }
        self.all.iter_mut().for_each(|path| path.expire(now));
        self.all.retain(|path| path.is_announced || now - path.heard_at < CANDIDATE_LIFETIME);
        let before = self.current().map(|path| path.kind);
        self.current = self.choose(policy, now);
        let is_in_doubt = self.current().is_some_and(|path| path.is_in_doubt(now));
        let is_worse = before.is_some_and(|before| self.current().is_none_or(|path| path.kind > before));
        if is_worse || (is_in_doubt && !self.was_in_doubt) {
            self.restart_search();
        }
        self.was_in_doubt = is_in_doubt;

        let mut pings = Vec::new();
        if self.search_interval(policy, now).is_some_and(|interval| !is_within(self.last_round, interval, now)) {
            pings = self.search(now, relays);
        }
        pings.extend(self.check_current(policy, now));
        pings
    }

    fn choose(&self, policy: Policy, now: Instant) -> Option<Via> {
        let is_usable = |path: &&Path| path.is_working() && (policy.relays_carry_traffic || path.via.is_direct());
        let usable = self.all.iter().filter(is_usable);
        let Some(current) = self.current().filter(is_usable) else {
            return usable
                .min_by_key(|path| (path.is_in_doubt(now), path.kind, path.working_since))
                .map(|path| path.via);
        };
        let replaces_current = |path: &&Path| match current.waiting {
            Some((_, since)) if current.is_in_doubt(now) => path.answered_at >= Some(since),
            _ => path.kind < current.kind,
        };
        let others = usable.filter(|path| path.via != current.via && !path.is_in_doubt(now));
        let best = others.filter(replaces_current).min_by_key(|path| (path.kind, path.working_since));
        Some(best.unwrap_or(current).via)
    }

    /// The time between two rounds. `None` if there is no reason to search.
    fn search_interval(&self, policy: Policy, now: Instant) -> Option<Duration> {
        let backoff =
            |limit: Duration| (FIRST_ROUND_INTERVAL * (1 << self.rounds.saturating_sub(1).min(10))).min(limit);
        let is_busy = self.packets_since_round > BUSY_PACKETS;
        let seconds = |busy, quiet| Duration::from_secs(if is_busy { busy } else { quiet });
        let is_wanted = is_within(self.wanted_at, WANTED_FOR, now);
        match self.current().filter(|path| !path.is_in_doubt(now)) {
            None if is_wanted && self.rounds < URGENT_ROUNDS => Some(backoff(CHECK_INTERVAL)),
            None if is_wanted => Some(seconds(2, 10)),
            Some(current) if is_wanted && self.may_improve_on(current) => Some(backoff(seconds(15, 60))),
            Some(current) if current.via.is_direct() => None,
            _ if self.used_at > self.last_round && is_within(self.used_at, 2 * CHECK_INTERVAL, now) => {
                Some(backoff(CHECK_INTERVAL))
            }
            _ => policy.retry.map(backoff),
        }
    }

    fn may_improve_on(&self, current: &Path) -> bool {
        !current.via.is_direct() || self.all.iter().any(|path| path.kind < current.kind)
    }

    fn search(&mut self, now: Instant, relays: impl FnOnce(u32) -> Vec<Via>) -> Vec<Ping> {
        let settled = self.current().filter(|path| !path.is_in_doubt(now)).map(|path| (path.via, path.kind));
        let is_wanted = is_within(self.wanted_at, WANTED_FOR, now);
        if is_wanted && settled.is_none_or(|(via, _)| via == Via::Hub) {
            for via in relays(self.rounds) {
                self.learn(via, if via == Via::Hub { PathKind::HubRelay } else { PathKind::NodeRelay }, now);
            }
        }
        (self.rounds, self.last_round, self.packets_since_round) = (self.rounds.saturating_add(1), Some(now), 0);
        let is_worth_a_ping = |path: &Path| match settled {
            _ if !is_wanted => path.via.is_direct(),
            // The current relay carries the candidates.
            Some((via, kind)) => path.kind < kind || (path.via == via && !via.is_direct()),
            None => true,
        };
        let ping =
            |path: &mut Path| path.ping(if path.via.is_direct() { Purpose::Check } else { Purpose::Search }, now);
        self.all.iter_mut().filter(|path| is_worth_a_ping(path)).map(ping).collect()
    }

    fn check_current(&mut self, policy: Policy, now: Instant) -> Vec<Ping> {
        let Some(path) = self.all.iter_mut().find(|path| Some(path.via) == self.current) else { return Vec::new() };
        let is_due = if path.waiting.is_some() {
            !is_within(path.pinged_at, RETRY_INTERVAL + path.round_trip.unwrap_or_default(), now)
        } else if is_within(self.used_at, FLOWING, now) {
            !is_within(path.answered_at, CHECK_INTERVAL, now)
        } else {
            policy.keepalive.is_some_and(|interval| !is_within(path.answered_at, interval, now))
        };
        let mut pings = Vec::from_iter(is_due.then(|| path.ping(Purpose::Check, now)));
        if is_within(self.large_sent_at, WANTED_FOR, now) {
            pings.extend(path.size_ping_if_due(now));
        }
        pings
    }
}
