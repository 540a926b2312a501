//! The built-in server's copy of its zones, indexed for lookups.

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
        model::{Model, ProviderConfig, RecordKey},
        name::{Name, ancestors},
        records::Records,
    },
};

#[derive(Default)]
pub struct Zones(HashMap<Name, Zone>);

pub struct Zone {
    pub apex: Name,
    pub provider: Arc<ProviderConfig>,
    pub nameservers: Vec<Name>,
    /// The leader chooses the serial, and writes it to the DnsProvider's status with a digest of the records.
    pub serial: u32,
    /// The digest of the records that `serial` was chosen for. Empty if that is unknown.
    serial_digest: String,
    /// The sum of one hash for each name, so that a change to one name updates it in constant time.
    hash_sum: u64,
    names: HashMap<Name, Arc<Records>>,
    /// How many names each parent has directly below it. Such a parent, and every name above it, exists even without
    /// records. The keys are reversed, so that one range search tells whether any name is below a given name.
    parents: BTreeMap<Vec<u8>, u32>,
}

pub enum Lookup<'a> {
    Found(&'a Records),
    /// The name exists but has no records, as with the apex or the parent of another name.
    NoRecords,
    NoName,
}

impl Zones {
    pub fn iter(&self) -> impl Iterator<Item = &Zone> {
        self.0.values()
    }

    /// The longest zone that contains `name`.
    pub fn containing(&self, name: &str) -> Option<&Zone> {
        ancestors(name).find_map(|apex| self.0.get(apex))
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
            for (name, candidates) in model.candidates.at_provider(&provider.name) {
                zones.set(&provider.name, name, candidates.desired.as_ref().map(|desired| &desired.records));
            }
        }
        zones
    }

    /// Copies the current records of these names from the model.
    pub fn update(&mut self, model: &Model, keys: &[RecordKey]) {
        for key in keys {
            self.set(&key.provider, &key.name, model.desired(key).map(|desired| &desired.records));
        }
    }

    fn set(&mut self, provider: &str, name: &Name, records: Option<&Arc<Records>>) {
        let apex = ancestors(name).find(|apex| self.0.contains_key(*apex));
        if let Some(zone) = apex.and_then(|apex| self.0.get_mut(apex))
            && *zone.provider.name == *provider
        {
            zone.set(name, records.filter(|records| !records.values.is_empty()));
        }
    }

    /// Takes the serials from a DnsProvider's status, but never lets a serial decrease.
    pub fn set_serials(&mut self, provider: &str, statuses: &[ZoneStatus], serials: &Serials) {
        for status in statuses {
            if let Some(zone) = self.0.get_mut(&*status.name)
                && *zone.provider.name == *provider
            {
                zone.serial = serials.raise(&zone.apex, status.serial);
                zone.serial_digest = if zone.serial == status.serial { status.digest.clone() } else { String::new() };
            }
        }
    }
}

fn reversed(name: &str) -> Vec<u8> {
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
    fn new(apex: &Name, provider: &Arc<ProviderConfig>) -> Self {
        let mut nameservers = provider.nameservers.clone();
        if nameservers.is_empty() {
            nameservers.push(Name::parse(&format!("ns.{apex}")).unwrap_or_else(|_| apex.clone()));
        }
        let hash_sum = nameservers.iter().fold(0, |hash_sum: u64, host| hash_sum.rotate_left(1) ^ stable_hash(&**host));
        Self {
            apex: apex.clone(),
            provider: provider.clone(),
            nameservers,
            serial: 1,
            serial_digest: String::new(),
            hash_sum,
            names: HashMap::new(),
            parents: BTreeMap::new(),
        }
    }

    fn set(&mut self, name: &Name, records: Option<&Arc<Records>>) {
        let old = match records {
            Some(records) => self.names.insert(name.clone(), records.clone()),
            None => self.names.remove(name),
        };
        let hashed = |records: Option<&Arc<Records>>| records.map_or(0, |records| hash(name, records));
        self.hash_sum = self.hash_sum.wrapping_sub(hashed(old.as_ref())).wrapping_add(hashed(records));
        if old.is_some() == records.is_some() {
            return;
        }
        if let Some(parent) = ancestors(name).nth(1)
            && parent.len() > self.apex.len()
        {
            let parent = reversed(parent);
            let count = self.parents.remove(&parent).unwrap_or(0);
            let count = count.saturating_add_signed(if old.is_some() { -1 } else { 1 });
            if count > 0 {
                self.parents.insert(parent, count);
            }
        }
    }

    fn has_names_below(&self, name: &str) -> bool {
        let start = reversed(name);
        let mut later = self.parents.range::<Vec<u8>, _>(&start..);
        later.next().is_some_and(|(parent, _)| parent.starts_with(&start))
    }

    /// A wildcard answers only if it is directly below the closest ancestor that exists (RFC 4592).
    pub fn lookup(&self, name: &str) -> Lookup<'_> {
        if let Some(found) = self.lookup_exact(name) {
            return found;
        }
        let closest = ancestors(name).skip(1).find(|ancestor| self.lookup_exact(ancestor).is_some());
        closest.and_then(|ancestor| self.lookup_exact(&format!("*.{ancestor}"))).unwrap_or(Lookup::NoName)
    }

    fn lookup_exact(&self, name: &str) -> Option<Lookup<'_>> {
        match self.names.get(name) {
            Some(records) => Some(Lookup::Found(records)),
            None => (name == &*self.apex || self.has_names_below(name)).then_some(Lookup::NoRecords),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = (&Name, &Arc<Records>)> {
        self.names.iter()
    }

    pub fn digest(&self) -> String {
        format!("{:016x}", self.hash_sum)
    }

    /// The leader raises a serial by at least two. If this replica's records are not the ones that the serial was
    /// chosen for, a transfer gets the number in between, so that the secondary transfers again later.
    pub fn transfer_serial(&self) -> u32 {
        if self.digest() == self.serial_digest { self.serial } else { self.serial.wrapping_sub(1) }
    }

    pub fn may_transfer(&self, client: IpAddr) -> bool {
        let mut allowed = self.provider.spec.builtin.iter().flat_map(|builtin| &builtin.allow_transfer);
        allowed.any(|text| text.parse() == Ok(client) || text.parse().is_ok_and(|net: IpNet| net.contains(&client)))
    }
}
