//! What the engine does as time passes: keeps its relays, checks paths, renews sessions and forgets idle peers.

use std::time::Duration;

use super::{Contact, Engine, HubState, MAX_PENDING_TUNNELS, Output, budget::Budget};
use crate::{
    agent::wireguard::{
        metrics::DropReason,
        paths::{PathKind, Policy, Via, WANTED_FOR},
        tunnel::Tunnel,
    },
    wellknown::wireguard::NodeId,
};

/// Longer than the 180 s for which WireGuard accepts a session, so that no peer still uses one that is dropped here.
const IDLE_TIMEOUT: Duration = Duration::from_secs(200);
/// Linux forgets a UDP flow after 30 s, and many routers do the same.
const KEEPALIVE: Duration = Duration::from_secs(25);
/// Until its first relay hears from it, a node whose router has a new address cannot be reached.
const FIRST_RELAY_KEEPALIVE: Duration = Duration::from_secs(10);
const SPARE_RELAY_RETRY: Duration = Duration::from_secs(60);
/// How many relays a node keeps in touch with. A search asks only these at first.
const WORKING_RELAYS: usize = 2;
const NARROW_ROUNDS: u32 = 2;

impl<O: Output> Engine<O> {
    pub const TICK: Duration = Duration::from_millis(200);

    pub fn tick(&mut self) {
        self.budget = Budget::default();
        self.identity.limiter.try_reset_count();
        self.nat.expire(self.now);
        self.choose_relays();
        self.greet_neighbours();
        for id in self.contacts.keys().copied().collect::<Vec<_>>() {
            if self.contacts.get(&id).is_some_and(|contact| self.now - contact.active_at >= IDLE_TIMEOUT) {
                self.contacts.remove(&id);
            } else {
                self.tick_tunnel(id);
                self.maintain(id);
            }
        }
        let tunnels = self.contacts.values().filter_map(|contact| contact.tunnel.as_ref());
        self.pending_tunnels = tunnels.clone().filter(|tunnel| !tunnel.has_session()).count();
        self.waiting_packets = tunnels.map(|tunnel| tunnel.waiting_packets()).sum();
        let (contacts, indexes) = (&self.contacts, &self.identity.indexes);
        self.by_index.retain(|index, _| indexes.in_use(*index));
        self.by_address.retain(|address, sender| {
            contacts.get(&sender.id).is_some_and(|contact| contact.paths.get(Via::Direct(*address)).is_some())
        });
    }

    /// Goes down the node's list of relays until enough work.
    fn choose_relays(&mut self) {
        self.relays.clear();
        // Even a node that others reach needs one, in case the router that forwards its port gets a new address.
        let enough = if self.findings.is_reachable { 1 } else { WORKING_RELAYS };
        for id in self.directory.relays_of(self.identity.id) {
            if self.working_relays().count() >= enough {
                break;
            }
            if self.contact(id).is_some() {
                self.relays.push(id);
            }
        }
    }

    pub(super) fn working_relays(&self) -> impl Iterator<Item = &NodeId> {
        let is_reached = |contact: &Contact| contact.paths.current().is_some_and(|path| path.via.is_direct());
        self.relays.iter().filter(move |id| self.contacts.get(id).is_some_and(is_reached))
    }

    /// Whether other nodes could not reach this one without the hub.
    pub fn relies_on_hub(&self) -> bool {
        let uses_hub = |contact: &Contact| contact.paths.current().is_some_and(|path| path.via == Via::Hub);
        let is_behind_nat = self.nat.seen_by_hub.is_some_and(|address| !self.local.addresses.contains(&address));
        let has_no_other_relay = is_behind_nat && !self.findings.is_reachable && self.working_relays().next().is_none();
        has_no_other_relay || self.contacts.values().any(uses_hub)
    }

    fn tick_tunnel(&mut self, id: NodeId) {
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        let is_crowded = self.pending_tunnels >= MAX_PENDING_TUNNELS / 2;
        let timeout = |tunnel: &Tunnel| if is_crowded && !tunnel.has_session() { WANTED_FOR } else { IDLE_TIMEOUT };
        contact.tunnel.take_if(|tunnel| self.now - tunnel.used_at >= timeout(tunnel));
        let Some(tunnel) = &mut contact.tunnel else { return };
        if contact.keys.is_none() {
            tunnel.keep_alive(contact.paths.was_wanted_within(IDLE_TIMEOUT, self.now));
        }
        self.metrics.count_drops(DropReason::NoPath, tunnel.expire_waiting(self.now));
        match (tunnel.noise.update_timers(), contact.paths.current()) {
            (Ok(Some(message)), Some(path)) => {
                let via = path.via;
                self.send_wireguard(id, via, message);
            }
            // WireGuard has given up on the handshake. The next packet starts afresh.
            (Err(_), _) => tunnel.noise.reset(),
            _ => {}
        }
    }

    /// Chooses the path to a peer, and sends the pings and packets that are due.
    pub(super) fn maintain(&mut self, id: NodeId) {
        let is_first_relay = !self.findings.is_reachable && self.working_relays().next() == Some(&id);
        let position = self.relays.iter().position(|relay| *relay == id);
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        let policy = Policy {
            keepalive: match position {
                Some(_) if is_first_relay => Some(FIRST_RELAY_KEEPALIVE),
                Some(_) => Some(KEEPALIVE),
                None => contact.tunnel.is_some().then_some(KEEPALIVE),
            },
            retry: position.map(|position| if position == 0 { FIRST_RELAY_KEEPALIVE } else { SPARE_RELAY_RETRY }),
            relays_carry_traffic: self.local.relay,
        };
        let pings = contact.paths.plan(policy, self.now, |round| {
            let count = if round < NARROW_ROUNDS { WORKING_RELAYS } else { usize::MAX };
            let nodes = self.directory.relays_of(id).into_iter().take(count).map(Via::Node);
            nodes.chain(matches!(self.hub, HubState::Connected(_)).then_some(Via::Hub)).collect()
        });
        self.send_pings(id, pings);
        self.flush_waiting(id);
        self.note_path(id);
    }

    fn note_path(&mut self, id: NodeId) {
        let (Some(contact), Some(entry)) = (self.contacts.get_mut(&id), self.directory.get(&id)) else { return };
        let current = contact.paths.current();
        if self.local.direct_routing && contact.keys.is_some() {
            let has_given_up_on_lan = |now| {
                contact
                    .paths
                    .iter()
                    .all(|path| path.kind != PathKind::Lan || (!path.is_working() && path.is_in_doubt(now)))
            };
            match current.map(|path| path.kind) {
                Some(PathKind::Lan) => _ = self.findings.neighbours.insert(entry.key()),
                Some(_) if has_given_up_on_lan(self.now) => _ = self.findings.neighbours.remove(&entry.key()),
                _ => {}
            }
        }
        let via = current.map(|path| path.via);
        if contact.tunnel.is_some() && std::mem::replace(&mut contact.logged, via) != via {
            self.log_path(id);
        }
    }
}
