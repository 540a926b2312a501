//! Sends pings, answers them, and learns from the answers.

use std::net::SocketAddr;

use super::{Engine, Output, Sender, receive::Arrival};
use crate::{
    agent::wireguard::{
        datagram::WIREGUARD_OVERHEAD,
        metrics::DropReason,
        paths::{PathKind, Ping, Purpose, Via},
        probe::{Probe, ProbeKeys, decode_address, encode_address},
    },
    wellknown::wireguard::NodeId,
};

impl<O: Output> Engine<O> {
    pub(super) fn send_pings(&mut self, id: NodeId, pings: impl IntoIterator<Item = Ping>) {
        for Ping { via, token, purpose } in pings {
            let Some(contact) = self.contacts.get(&id) else { return };
            let is_to_announced = contact.paths.get(via).is_some_and(|path| path.is_announced);
            let needs_handshake =
                contact.tunnel.as_ref().is_some_and(|tunnel| tunnel.attempts > 1 && !tunnel.has_session());
            let mut ping = Probe { token, is_to_announced, needs_handshake, ..self.probe(via) };
            match purpose {
                Purpose::Check => {}
                Purpose::Search => ping.candidates = self.own_candidates(),
                Purpose::Size => ping = ping.padded(self.local.pod_mtu + WIREGUARD_OVERHEAD),
            }
            self.send_probe(id, via, &ping);
        }
    }

    /// The fields that every probe has.
    fn probe(&self, via: Via) -> Probe {
        Probe { is_on_link: self.kind_of(via) == PathKind::Lan, nat: self.nat_kind().into(), ..Probe::default() }
    }

    fn own_candidates(&self) -> Vec<Vec<u8>> {
        self.nat.candidates(&self.local.addresses, self.local.port).into_iter().map(encode_address).collect()
    }

    fn send_probe(&mut self, id: NodeId, via: Via, probe: &Probe) {
        let Some(hop) = self.hop(id, via) else {
            // The relay itself has to be found first. Its pong then has this peer's search go on.
            if let Via::Node(relay) = via {
                self.search_for_relay(relay);
            }
            return;
        };
        let keys = self.contacts.get(&id).and_then(|contact| contact.keys.as_ref());
        if let Some(datagram) = keys.and_then(|keys| keys.seal(self.identity.id, probe)) {
            hop.send(&mut self.output, &datagram);
        }
    }

    fn search_for_relay(&mut self, relay: NodeId) {
        let pings = self.contacts.get_mut(&relay).map(|contact| contact.paths.punch(self.now));
        self.send_pings(relay, pings.unwrap_or_default());
    }

    pub(super) fn receive_probe(&mut self, id: NodeId, sealed: &[u8], arrival: Arrival) {
        let is_usable = match arrival.via {
            Via::Direct(remote) => self.may_send_to(remote),
            Via::Node(relay) => relay != id && arrival.claimed == Some(id),
            Via::Hub => arrival.claimed == Some(id),
        };
        let Some(probe) = is_usable.then(|| self.open_probe(id, sealed, arrival)).flatten() else {
            return self.metrics.count_drops(DropReason::NotAuthenticated, 1);
        };
        let Some(contact) = self.contact(id) else { return };
        contact.nat = probe.nat();
        if probe.is_pong {
            self.on_pong(id, &probe, arrival);
        } else {
            self.on_ping(id, &probe, arrival);
        }
    }

    /// Makes a contact only for a probe that turns out to be authentic.
    fn open_probe(&mut self, id: NodeId, sealed: &[u8], arrival: Arrival) -> Option<Probe> {
        if let Some(contact) = self.contacts.get(&id) {
            return contact.keys.as_ref()?.open(sealed);
        }
        let key = self.directory.get(&id).filter(|entry| entry.speaks_probes())?.key();
        let keys = self.budget.spend(arrival.share()).then(|| ProbeKeys::new(&self.identity.key, &key))??;
        let probe = keys.open(sealed)?;
        self.add_contact(id, Some(keys));
        Some(probe)
    }

    fn on_ping(&mut self, id: NodeId, ping: &Probe, Arrival { via, local, .. }: Arrival) {
        let mut pong = Probe { is_pong: true, token: ping.token, ..self.probe(via) };
        if let Via::Direct(remote) = via {
            // A ping can be replayed from any address, so it takes no address away from another peer.
            let sender = self.by_address.entry(remote).or_insert(Sender { id, local });
            if sender.id == id {
                sender.local = local;
            }
            pong.observed = encode_address(remote);
            self.findings.is_reachable |= ping.is_to_announced && self.came_unasked_through_nat(id, remote);
        }
        let kind = self.kind_of(via);
        let ping_back = self.contacts.get_mut(&id).and_then(|contact| contact.paths.on_heard(via, kind, self.now));
        // The ping goes first. A relay has then proven its client by the time that the client uses it.
        self.send_pings(id, ping_back);
        if !ping.candidates.is_empty() {
            self.try_candidates(id, ping);
            pong.candidates = self.own_candidates();
        }
        self.send_probe(id, via, &pong);
        if ping.needs_handshake {
            self.initiate(id, Some(via));
        }
    }

    fn came_unasked_through_nat(&self, id: NodeId, remote: SocketAddr) -> bool {
        let path = self.contacts.get(&id).and_then(|contact| contact.paths.get(Via::Direct(remote)));
        let is_own_address =
            self.directory.get(&id).is_none_or(|entry| entry.announced.data.addresses.contains(&remote.ip()));
        // An IPv6 host sends from temporary addresses, and a neighbour may have a new one from DHCP.
        let is_translated = remote.is_ipv4() && !is_own_address && !self.is_on_link(remote.ip());
        // A firewall may still be open for a peer that this node talked to before it restarted.
        let was_reached =
            self.directory.get(&id).is_some_and(|entry| self.peer_addresses.get(&entry.key()) == Some(&remote));
        is_translated && !was_reached && path.is_none_or(|path| path.pinged_at.is_none())
    }

    fn try_candidates(&mut self, id: NodeId, probe: &Probe) {
        let usable = probe.candidate_addresses().filter(|address| self.may_send_to(*address));
        let candidates: Vec<_> = usable.map(Via::Direct).map(|via| (via, self.kind_of(via))).collect();
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        for (via, kind) in candidates {
            if let Some(path) = contact.paths.learn(via, kind, self.now).filter(|path| !path.is_working()) {
                path.heard_at = self.now;
            }
        }
        let pings = contact.paths.punch(self.now);
        self.send_pings(id, pings);
    }

    fn on_pong(&mut self, id: NodeId, pong: &Probe, Arrival { via, local, .. }: Arrival) {
        let kind = match self.kind_of(via) {
            // The address on this node's link is that of a router, behind which the peer is.
            PathKind::Lan if !pong.is_on_link => PathKind::Direct,
            kind => kind,
        };
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        let had_direct = contact.paths.current().is_some_and(|path| path.via.is_direct());
        if !contact.paths.on_pong(via, kind, pong.token, self.now) {
            return;
        }
        if let Via::Direct(remote) = via {
            self.by_address.insert(remote, Sender { id, local });
            self.on_direct_pong(id, remote);
        }
        if kind == PathKind::Direct
            && let Some(observed) = decode_address(&pong.observed)
            && self.nat.observe(id, observed, &self.local.addresses, self.now)
        {
            self.restart_searches(|kind| kind > PathKind::Direct);
        }
        if !pong.candidates.is_empty() {
            self.try_candidates(id, pong);
        }
        self.maintain(id);
        if via.is_direct() && !had_direct {
            self.resume_searches_through(id);
        }
    }

    fn on_direct_pong(&mut self, id: NodeId, remote: SocketAddr) {
        let (Some(contact), Some(entry)) = (self.contacts.get_mut(&id), self.directory.get(&id)) else { return };
        match contact.paths.current().map(|path| path.via) {
            // The peer may have moved. But anyone who passes probes along can make an address work, so the current
            // path stays until it fails to answer.
            Some(current @ Via::Direct(other)) if other != remote => {
                let ping = contact.paths.check(current, self.now);
                self.send_pings(id, ping);
            }
            _ if entry.addresses().any(|announced| announced == remote) => _ = self.peer_addresses.remove(&entry.key()),
            _ => _ = self.peer_addresses.insert(entry.key(), remote),
        }
    }

    /// Sends at once the pings that could not be sent while the relay was not reached.
    fn resume_searches_through(&mut self, relay: NodeId) {
        if !self.directory.is_relay(relay) {
            return;
        }
        let (via, now) = (Via::Node(relay), self.now);
        let searching = self.contacts.iter_mut().filter(|(_, contact)| contact.tunnel.is_some());
        let pings: Vec<_> =
            searching.filter_map(|(id, contact)| Some((*id, contact.paths.resume(via, now)?))).collect();
        pings.into_iter().for_each(|(id, ping)| self.send_pings(id, [ping]));
    }
}
