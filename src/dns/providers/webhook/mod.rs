//! Publishes through one of external-dns's webhook providers, with no external-dns running.
//!
//! The protocol has neither transactions nor conditions. So each batch is checked against a fresh listing, sent in
//! [stages](registry::stages), and read back.

mod client;
mod config;
mod records;

use std::{collections::HashMap, sync::Arc, time::Duration};

use client::{Changes, Client};
use records::{Snapshot, endpoint_for, parse_target};
use tokio::time::Instant;

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup,
    registry::{self, NameRecords, RecordSet, Registry, Wanted},
};
use crate::{
    api::{WebhookProvider, reasons::dns::DnsReason},
    dns::{
        endpoint::Endpoint,
        name::Name,
        records::{ProviderError, Type},
    },
};

/// The protocol can only list all records, so one listing serves all reads for this long.
const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(1);
/// A server has about 15 seconds for a call, and many make one request to their DNS service for each set.
const MAX_NAMES_PER_BATCH: f64 = 25.0;

#[derive(Clone)]
pub struct Webhook {
    client: Client,
    zones: Vec<Name>,
    registry: Registry,
    snapshot: Option<(Instant, Arc<Snapshot>)>,
    /// The TTL that the server was seen to store in place of another, without announcing it.
    stored_ttls: HashMap<u32, u32>,
}

#[derive(Clone)]
pub struct Held {
    records: NameRecords,
    /// In a planned change: the new sets, as the server has said that it would store them.
    adjusted: Vec<Endpoint>,
}

impl From<NameRecords> for Held {
    fn from(records: NameRecords) -> Self {
        Self { records, adjusted: Vec::new() }
    }
}

impl Webhook {
    pub fn new(spec: &WebhookProvider, setup: &Setup) -> Result<Self, ProviderError> {
        let (client, zones) = (Client::new(&spec.url)?, setup.provider.zones.clone());
        Ok(Self { client, zones, registry: Registry::new(setup), snapshot: None, stored_ttls: HashMap::new() })
    }

    async fn snapshot(&mut self) -> Result<Arc<Snapshot>, Error> {
        if let Some((taken, snapshot)) = &self.snapshot
            && taken.elapsed() < SNAPSHOT_LIFETIME
        {
            return Ok(snapshot.clone());
        }
        let snapshot = Arc::new(Snapshot::new(&self.zones, self.client.records().await?));
        self.snapshot = Some((Instant::now(), snapshot.clone()));
        Ok(snapshot)
    }

    /// Sends each stage of all changes in one call.
    async fn send(&self, changes: &[Change<Held>], snapshot: &Snapshot) -> Result<(), Error> {
        let mut calls: [Changes; 4] = Default::default();
        for Change { name, old, new, .. } in changes {
            let stages = registry::stages(name, &old.records, &new.records);
            for ((from, to), call) in [&old.records].into_iter().chain(&stages).zip(&stages).zip(&mut calls) {
                snapshot.add_changes(from, to, &new.adjusted, call);
            }
        }
        let changes_text = |change: &Change<Held>| {
            let [old, new] = [&change.old, &change.new].map(|held| held.records.set(&change.name, Type::Txt));
            old.is_some() && old != new
        };
        if snapshot.strips_quotes.is_none() && changes.iter().any(changes_text) {
            // The first stage writes only markers. The next try can tell from them how to spell a stranger's value.
            self.client.apply(&calls[0]).await?;
            return Err(Error::rejected("The webhook does not list the marker. Check that it supports TXT records."));
        }
        for call in calls.iter().filter(|call| **call != Changes::default()) {
            self.client.apply(call).await?;
        }
        Ok(())
    }
}

/// Whether the server has the sets of `expected`, whatever their TTLs, and none of the others that the change touches.
fn has_values(snapshot: &Snapshot, change: &Change<Held>, expected: &NameRecords) -> bool {
    change.old.records.sets.iter().chain(&change.new.records.sets).all(|RecordSet { name, type_, .. }| {
        let listed = snapshot.zone_data.set(name, *type_);
        listed.map(|set| &set.data) == expected.set(name, *type_).map(|set| &set.data)
    })
}

impl Provider for Webhook {
    type Held = Held;

    const IS_METERED: bool = true;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        self.snapshot = None;
        let filter = self.client.negotiate().await?;
        let Some(zone) = self.zones.iter().find(|zone| !filter.overlaps(zone)) else { return Ok(()) };
        let message = format!("The webhook does not manage {zone}. Fix zones, or the webhook's domain filter.");
        Err(Error::down(DnsReason::ZoneRefused, message))
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<Held>, Error> {
        let snapshot = Snapshot::new(&self.zones, self.client.records().await?);
        Ok(self.registry.select(wanted.iter(), &snapshot.zone_data).map(Held::from))
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        let snapshot = self.snapshot().await?;
        Ok(self.registry.held(name, &snapshot.zone_data).into())
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let planned = self.registry.plan(name, &held.records, wanted.map(|desired| Wanted::new(name, desired)))?;
        Ok(planned.map(|(verb, records)| (verb, records.into())))
    }

    async fn adjust(&mut self, change: &mut Change<Held>) -> Result<bool, Error> {
        let Change { name, old, new, .. } = change;
        let is_changed = |set: &RecordSet| set.name == **name && !old.records.sets.contains(set);
        if !new.records.sets.iter().any(is_changed) {
            return Ok(true);
        }
        let snapshot = self.snapshot().await?;
        let asked = new.records.sets.iter().filter(|set| is_changed(set)).map(|set| snapshot.to_endpoint(set));
        new.adjusted = self.client.adjust(&asked.collect()).await?;
        for set in new.records.sets.iter_mut().filter(|set| is_changed(set)) {
            let has_same_values = |endpoint: &&Endpoint| {
                let mut data: Vec<_> = endpoint.targets.iter().map(|target| parse_target(set.type_, target)).collect();
                data.sort();
                data == set.data
            };
            let Some(adjusted) = endpoint_for(set, &new.adjusted).filter(has_same_values) else {
                let type_ = set.type_.as_str();
                let message =
                    format!("The webhook would drop or alter the {type_} records. Check that it supports them.");
                return Err(Error::rejected(message));
            };
            set.ttl = adjusted.record_ttl.try_into().unwrap_or(set.ttl);
            if let Some(old) = old.records.set(name, set.type_)
                && old.data == set.data
                && self.stored_ttls.get(&set.ttl) == Some(&old.ttl)
            {
                set.ttl = old.ttl;
            }
        }
        Ok(!new.records.has_same_sets(&old.records))
    }

    fn describe(_: &Name, held: &Held) -> Vec<String> {
        held.records.describe()
    }

    fn request_share(_: &Change<Held>) -> f64 {
        1.0 / MAX_NAMES_PER_BATCH
    }

    async fn apply(&mut self, changes: &mut [Change<Held>]) -> Result<(), Error> {
        let before = self.snapshot().await?;
        let is_as_read = |change: &Change<Held>| {
            let now = self.registry.held(&change.name, &before.zone_data);
            has_values(&before, change, &change.old.records)
                && now.at(&change.name).count() == change.old.records.at(&change.name).count()
        };
        if !changes.iter().all(is_as_read) {
            return Err(Error::rejected("Someone else keeps changing the records of this name. Find and stop them."));
        }
        self.snapshot = None;
        let sent = self.send(changes, &before).await;
        let after = self.snapshot().await?;
        sent?;
        // A server silently skips a name outside its domain filter, and a type that it does not know.
        if !changes.iter().all(|change| has_values(&after, change, &change.new.records)) {
            let message = "The webhook accepted the change, but does not list the records as they should be. Check \
                           its log, its domain filter, and that it supports their type.";
            return Err(Error::rejected(message));
        }
        for Change { name, new, .. } in changes {
            new.adjusted = Vec::new();
            for set in new.records.at(name) {
                let listed = after.zone_data.set(name, set.type_);
                self.stored_ttls
                    .extend(listed.filter(|listed| listed.ttl != set.ttl).map(|listed| (set.ttl, listed.ttl)));
            }
        }
        Ok(())
    }
}
