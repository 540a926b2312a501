//! The built-in server's copy of its zones, shaped for look-ups.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;

use super::Serials;
use crate::{
    api::ZoneStatus,
    dns::{
        hash::stable_hash,
        model::{Model, Provider, RecordKey},
        name::{Name, lineage},
        records::Records,
    },
};

#[derive(Default)]
pub struct Zones(HashMap<Name, Zone>);

pub struct Zone {
    pub apex: Name,
    pub provider: Arc<Provider>,
    pub nameservers: Vec<Name>,
    /// The leader chooses it and writes it into the provider's status, with the digest that it stands for.
    pub serial: u32,
    serial_digest: String,
    /// The sum of a hash of each name's records.
    sum: u64,
    names: HashMap<Name, Arc<Records>>,
    /// How many names each parent has directly below it. Such a parent exists even with no records, and so do
    /// its own parents. The keys are written backwards, so that one search finds anything below a name.
    parents: BTreeMap<Vec<u8>, u32>,
}

pub enum Lookup<'a> {
    Found(&'a Records),
    NoRecords,
    NoName,
}

impl Zones {
    pub fn iter(&self) -> impl Iterator<Item = &Zone> {
        self.0.values()
    }

    pub fn holding(&self, name: &str) -> Option<&Zone> {
        lineage(name).find_map(|apex| self.0.get(apex))
    }

    pub fn build(model: &Model) -> Self {
        let mut zones = Self::default();
        for provider in model.providers.iter() {
            let is_served = |apex: &&Name| model.providers.serving(apex).is_some_and(|best| best.name == provider.name);
            for apex in provider.zones.iter().filter(is_served) {
                zones.0.insert(apex.clone(), Zone::new(apex, provider));
            }
        }
        for provider in model.providers.iter().filter(|provider| provider.is_builtin()) {
            for (name, contest) in model.candidates.at_provider(&provider.name) {
                zones.set(&provider.name, name, contest.desired.as_ref().map(|wanted| &wanted.records));
            }
        }
        zones
    }

    pub fn update(&mut self, model: &Model, slots: &[RecordKey]) {
        for slot in slots {
            self.set(&slot.provider, &slot.name, model.desired(slot).map(|wanted| &wanted.records));
        }
    }

    fn set(&mut self, provider: &str, name: &Name, records: Option<&Arc<Records>>) {
        let apex = lineage(name).find(|apex| self.0.contains_key(*apex));
        if let Some(zone) = apex.and_then(|apex| self.0.get_mut(apex)).filter(|zone| *zone.provider.name == *provider) {
            zone.set(name, records.filter(|records| !records.values.is_empty()));
        }
    }

    /// Takes the serials from a provider's status, unless that has gone back in time.
    pub fn number(&mut self, provider: &str, statuses: &[ZoneStatus], serials: &Serials) {
        for status in statuses {
            if let Some(zone) = self.0.get_mut(&*status.name).filter(|zone| *zone.provider.name == *provider) {
                zone.serial = serials.raise(&zone.apex, status.serial);
                zone.serial_digest = if zone.serial == status.serial { status.digest.clone() } else { String::new() };
            }
        }
    }
}

fn backwards(name: &str) -> Vec<u8> {
    name.bytes().rev().chain([b'.']).collect()
}

fn hash(name: &Name, records: &Records) -> u64 {
    let mut text = format!("{name} {}", records.ttl);
    for value in &records.values {
        let _ = write!(text, " {value}");
    }
    stable_hash(text)
}

impl Zone {
    fn new(apex: &Name, provider: &Arc<Provider>) -> Self {
        let mut nameservers = provider.nameservers.clone();
        if nameservers.is_empty() {
            nameservers.push(Name::parse(&format!("ns.{apex}")).unwrap_or_else(|_| apex.clone()));
        }
        let sum = nameservers.iter().fold(0, |sum: u64, host| sum.rotate_left(1) ^ stable_hash(&**host));
        let (names, parents, serial_digest) = Default::default();
        Self {
            apex: apex.clone(),
            provider: provider.clone(),
            nameservers,
            serial: 1,
            serial_digest,
            sum,
            names,
            parents,
        }
    }

    fn set(&mut self, name: &Name, records: Option<&Arc<Records>>) {
        let old = match records {
            Some(records) => self.names.insert(name.clone(), records.clone()),
            None => self.names.remove(name),
        };
        let hashed = |records: Option<&Arc<Records>>| records.map_or(0, |records| hash(name, records));
        self.sum = self.sum.wrapping_sub(hashed(old.as_ref())).wrapping_add(hashed(records));
        if old.is_some() == records.is_some() {
            return;
        }
        if let Some(parent) = lineage(name).nth(1).filter(|parent| parent.len() > self.apex.len()).map(backwards) {
            let count = self.parents.remove(&parent).unwrap_or(0);
            let count = count.saturating_add_signed(if old.is_some() { -1 } else { 1 });
            if count > 0 {
                self.parents.insert(parent, count);
            }
        }
    }

    fn has_names_below(&self, name: &str) -> bool {
        let start = backwards(name);
        let mut later = self.parents.range::<Vec<u8>, _>(&start..);
        later.next().is_some_and(|(parent, _)| parent.starts_with(&start))
    }

    /// Follows RFC 4592: a wildcard answers only below the closest name that exists.
    pub fn lookup(&self, name: &str) -> Lookup<'_> {
        let exact = |name: &str| match self.names.get(name) {
            Some(records) => Some(Lookup::Found(records)),
            None => (name == &*self.apex || self.has_names_below(name)).then_some(Lookup::NoRecords),
        };
        let wildcard = || exact(&format!("*.{}", lineage(name).skip(1).find(|parent| exact(parent).is_some())?));
        exact(name).or_else(wildcard).unwrap_or(Lookup::NoName)
    }

    pub fn names(&self) -> impl Iterator<Item = (&Name, &Arc<Records>)> {
        self.names.iter()
    }

    pub fn digest(&self) -> String {
        format!("{:016x}", self.sum)
    }

    /// Serials grow by at least two. A replica whose records are not those that the serial stands for
    /// gives a transfer the number in between, so that the secondary comes back for the real one.
    pub fn transfer_serial(&self) -> u32 {
        if self.digest() == self.serial_digest { self.serial } else { self.serial.wrapping_sub(1) }
    }

    pub fn may_transfer(&self, client: IpAddr) -> bool {
        let mut allowed = self.provider.spec.builtin.iter().flat_map(|builtin| &builtin.allow_transfer);
        allowed.any(|text| text.parse() == Ok(client) || text.parse().is_ok_and(|net: IpNet| net.contains(&client)))
    }
}
