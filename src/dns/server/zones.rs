//! The built-in server's copy of its zones, shaped for look-ups.

use std::{collections::HashMap, fmt::Write, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use crate::{
    api::ZoneStatus,
    dns::{
        hash::stable_hash,
        model::{Delta, Model, Provider},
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
    /// For each name that has others below it, how many. Such a name exists even with no records.
    below: HashMap<Box<str>, u32>,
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
            for (name, contest) in model.claims.at(&provider.name) {
                zones.set(&provider.name, name, contest.wanted.as_ref().map(|wanted| &wanted.records));
            }
        }
        zones
    }

    pub fn update(&mut self, model: &Model, delta: &Delta) {
        for slot in &delta.slots {
            self.set(&slot.provider, &slot.name, model.wanted(slot).map(|wanted| &wanted.records));
        }
    }

    fn set(&mut self, provider: &str, name: &Name, records: Option<&Arc<Records>>) {
        let apex = lineage(name).find(|apex| self.0.contains_key(*apex));
        if let Some(zone) = apex.and_then(|apex| self.0.get_mut(apex)).filter(|zone| *zone.provider.name == *provider) {
            zone.set(name, records.filter(|records| !records.values.is_empty()));
        }
    }

    /// Takes the serials from a provider's status.
    pub fn number(&mut self, provider: &str, statuses: &[ZoneStatus]) {
        for status in statuses {
            if let Some(zone) = self.0.get_mut(&*status.name).filter(|zone| *zone.provider.name == *provider) {
                (zone.serial, zone.serial_digest) = (status.serial, status.digest.clone());
            }
        }
    }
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
        let (names, below, serial_digest) = Default::default();
        Self {
            apex: apex.clone(),
            provider: provider.clone(),
            nameservers,
            serial: 1,
            serial_digest,
            sum,
            names,
            below,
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
        for parent in lineage(name).skip(1).take_while(|parent| parent.len() > self.apex.len()) {
            let count = self.below.entry(parent.into()).or_default();
            *count = count.saturating_add_signed(if old.is_some() { -1 } else { 1 });
            if *count == 0 {
                self.below.remove(parent);
            }
        }
    }

    /// Follows RFC 4592: a wildcard answers only below the closest name that exists.
    pub fn lookup(&self, name: &str) -> Lookup<'_> {
        let exact = |name: &str| match self.names.get(name) {
            Some(records) => Some(Lookup::Found(records)),
            None => (name == &*self.apex || self.below.contains_key(name)).then_some(Lookup::NoRecords),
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
