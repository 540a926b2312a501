//! Pings the peers that may be on this node's link, without waiting for traffic.
//!
//! A node does that when it has a new address, since its neighbours' copies of its lease stay out of date while the
//! uplink is down. With `directRouting` it also does so at each start, to learn who gets a plain route.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{Engine, Output};
use crate::{agent::wireguard::paths::PathKind, wellknown::wireguard::NodeId};

const PER_TICK: usize = 20;
/// The seconds before each further round. After a power cut, a neighbour may take minutes to boot.
const PAUSES: [u64; 6] = [2, 5, 15, 30, 60, 120];

#[derive(Default)]
pub struct Greetings {
    due: VecDeque<NodeId>,
    rounds: usize,
    next_round: Option<Instant>,
}

impl<O: Output> Engine<O> {
    pub(super) fn start_greetings(&mut self) {
        self.greetings = Greetings { next_round: Some(self.now), ..Greetings::default() };
    }

    pub(super) fn greet_neighbours(&mut self) {
        if self.greetings.due.is_empty() && self.greetings.next_round.is_some_and(|time| time <= self.now) {
            let due = self.directory.iter().map(|(id, _)| *id).filter(|id| self.needs_greeting(id)).collect();
            let rounds = self.greetings.rounds;
            let next_round = PAUSES.get(rounds).map(|pause| self.now + Duration::from_secs(*pause));
            self.greetings = Greetings { due, rounds: rounds + 1, next_round };
            self.findings.has_moved &= next_round.is_some();
        }
        for _ in 0..PER_TICK {
            let Some(id) = self.greetings.due.pop_front() else { return };
            self.greet(id);
        }
    }

    fn needs_greeting(&self, id: &NodeId) -> bool {
        let is_on_link = |address: SocketAddr| self.is_on_link(address.ip());
        let has_answered =
            self.contacts.get(id).is_some_and(|contact| contact.paths.iter().any(|path| path.answered_at.is_some()));
        !has_answered
            && self.directory.get(id).is_some_and(|entry| entry.speaks_probes() && entry.addresses().any(is_on_link))
    }

    fn greet(&mut self, id: NodeId) {
        let now = self.now;
        let is_saved = self.directory.get(&id).is_some_and(|entry| self.findings.neighbours.contains(&entry.key()));
        let Some(contact) = self.contact(id) else { return };
        if is_saved {
            // The machine may have moved to a site with the same addresses, which only a full search shows.
            return contact.paths.want(0, false, now);
        }
        let on_link: Vec<_> =
            contact.paths.iter().filter(|path| path.kind == PathKind::Lan).map(|path| path.via).collect();
        let pings: Vec<_> = on_link.into_iter().filter_map(|via| contact.paths.check(via, now)).collect();
        self.send_pings(id, pings);
    }
}
