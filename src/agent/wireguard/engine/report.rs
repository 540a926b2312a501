//! Says how each peer is reached and why: for `moorline status`, the metrics and the log.

use std::{collections::BTreeMap, time::Duration};

use super::{Contact, Engine, Output};
use crate::{
    agent::wireguard::{
        metrics::PathReason,
        nat::NatKind,
        paths::{PathKind, Via},
    },
    wellknown::{
        path_report::{MAX_PEERS, PathReport, PeerPath},
        wireguard::NodeId,
    },
};

/// By this time after the start, a relay that can answer has answered.
const RELAYS_TRIED: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum HubState {
    NotConfigured,
    /// With the hub's URL.
    Connected(String),
    /// With the cause.
    Unreachable(String),
}

impl<O: Output> Engine<O> {
    pub(super) fn nat_kind(&self) -> NatKind {
        let has_no_relay =
            !self.findings.is_reachable && !self.relays.is_empty() && self.working_relays().next().is_none();
        match self.nat.kind() {
            NatKind::Unknown if has_no_relay && self.now - self.started >= RELAYS_TRIED => NatKind::NoUdp,
            kind => kind,
        }
    }

    fn reason(&self, id: NodeId, contact: &Contact) -> PathReason {
        if contact.keys.is_none() {
            return match (contact.tunnel.as_ref().is_some_and(|tunnel| tunnel.has_session()), contact.paths.current()) {
                (true, Some(path)) if path.kind == PathKind::Lan => PathReason::SameLink,
                (true, _) => PathReason::PlainWireGuard,
                (false, _) => PathReason::NoHandshake,
            };
        }
        let either_is = |kind| self.nat_kind() == kind || contact.nat == kind;
        let has_relay = || matches!(self.hub, HubState::Connected(_)) || !self.directory.relays_of(id).is_empty();
        match contact.paths.current() {
            Some(_) if contact.tunnel.as_ref().is_some_and(|tunnel| tunnel.attempts > 3 && !tunnel.has_session()) => {
                PathReason::NoHandshake
            }
            Some(path) if path.kind == PathKind::Lan => PathReason::SameLink,
            Some(path) if path.kind == PathKind::Direct && path.is_announced => PathReason::AnnouncedAddress,
            Some(path) if path.kind == PathKind::Direct => PathReason::ThroughNAT,
            Some(_) if either_is(NatKind::NoUdp) => PathReason::UDPBlocked,
            Some(_) if either_is(NatKind::Symmetric) => PathReason::SymmetricNAT,
            Some(_) => PathReason::NoDirectAnswer,
            None if !contact.paths.has_failed() => PathReason::Searching,
            None if !self.local.relay => PathReason::RelayDisabled,
            None if has_relay() => PathReason::NoAnswer,
            None => PathReason::NoRelay,
        }
    }

    fn describe(&self, id: NodeId, contact: &Contact) -> Option<PeerPath> {
        let (reason, path) = (self.reason(id, contact), contact.paths.current());
        let via = match path.map(|path| path.via) {
            Some(Via::Direct(address)) => address.to_string(),
            Some(Via::Node(relay)) => {
                self.directory.get(&relay).map(|entry| entry.name.to_string()).unwrap_or_default()
            }
            Some(Via::Hub) => "hub".into(),
            None => String::new(),
        };
        Some(PeerPath {
            name: self.directory.get(&id)?.name.clone(),
            path: reason.path().into(),
            via,
            reason: <&str>::from(reason).into(),
            message: reason.message().into(),
            round_trip_micros: path.and_then(|path| path.round_trip?.as_micros().try_into().ok()),
        })
    }

    /// The peers with which pod traffic has recently passed, or has tried to.
    fn in_use(&self) -> impl Iterator<Item = (NodeId, &Contact)> {
        self.contacts.iter().filter(|(_, contact)| contact.tunnel.is_some()).map(|(id, contact)| (*id, contact))
    }

    pub(super) fn log_path(&self, id: NodeId) {
        let described = self.contacts.get(&id).and_then(|contact| self.describe(id, contact));
        if let Some(PeerPath { name, path, via, reason, .. }) = described {
            tracing::info!(peer = %name, path, via, reason, "the path to a peer has changed");
        }
    }

    pub fn update_gauges(&self) {
        let mut counts = BTreeMap::new();
        for (id, contact) in self.in_use() {
            *counts.entry(self.reason(id, contact)).or_default() += 1;
        }
        self.metrics.set_paths(&counts);
    }

    pub fn report(&self) -> PathReport {
        let mut in_use: Vec<_> = self.in_use().collect();
        let name = |id: &NodeId| self.directory.get(id).map(|entry| entry.name.clone());
        in_use.sort_by_cached_key(|(id, contact)| (std::cmp::Reverse(self.reason(*id, contact)), name(id)));
        let public = self.nat.public_address().map(|address| address.to_string()).unwrap_or_default();
        let nat = match self.nat_kind() {
            _ if self.findings.is_reachable => {
                "Nodes behind NAT reach this node unasked, so it can be their relay.".into()
            }
            NatKind::Unknown => "No node outside its link has answered it, so it knows of no NAT.".into(),
            NatKind::None => "It is behind no NAT.".into(),
            NatKind::Translated => format!("It is behind NAT, at {public}."),
            NatKind::Symmetric => format!("It is behind a symmetric NAT, at {public}."),
            NatKind::NoUdp => {
                format!("No public node answers it on UDP port {}. A firewall may block that.", self.local.port)
            }
        };
        let hub = match &self.hub {
            _ if !self.local.relay => "Relaying is off.".into(),
            HubState::NotConfigured => "It uses no hub, since spec.edge.hubURLs is not set.".into(),
            HubState::Connected(url) => format!("It is connected to the hub at {url}."),
            HubState::Unreachable(cause) => format!("It is not connected to the hub: {cause}."),
        };
        PathReport {
            nat,
            relays: self.working_relays().filter_map(name).collect(),
            hub,
            peers: in_use.iter().take(MAX_PEERS).filter_map(|(id, contact)| self.describe(*id, contact)).collect(),
            unlisted: in_use.len().saturating_sub(MAX_PEERS),
            idle: self.directory.iter().count().saturating_sub(in_use.len()),
        }
    }
}
