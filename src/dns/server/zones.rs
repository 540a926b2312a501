//! The built-in server's copy of its zones, indexed for lookups.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;

use super::{Serials, wire::NS_TTL};
use crate::{
    api::ZoneStatus,
    dns::{
        hash::stable_hash,
        model::{Model, ProviderConfig, RecordKey},
        name::{Name, ancestors},
        records::{Records, Type, Value},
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
    /// The addresses of the default name server, for as long as no binding has its name.
    default_addresses: Option<Arc<Records>>,
    /// How many names have NS records.
    delegation_count: usize,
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

    /// The A and AAAA records of a host in one of the zones, each with its name and TTL.
    pub fn addresses_of<'a>(&'a self, host: &'a Name) -> impl Iterator<Item = (&'a Name, u32, &'a Value)> {
        let found = self
            .containing(host)
            .and_then(|zone| if let Lookup::Found(records) = zone.lookup(host) { Some(records) } else { None });
        let values = found
            .into_iter()
            .flat_map(move |records| records.values.iter().map(move |value| (host, records.ttl, value)));
        values.filter(|(_, _, value)| value.address().is_some())
    }

    fn parent_of(&self, zone: &Zone) -> Option<&Zone> {
        self.containing(ancestors(&zone.apex).nth(1)?)
    }

    /// The records of the name servers that are within the child zones that they serve.
    pub fn glue_for<'a>(&'a self, parent: &'a Zone) -> impl Iterator<Item = (&'a Name, &'a Arc<Records>)> {
        let children = self.iter().filter(|zone| self.parent_of(zone).is_some_and(|found| found.apex == parent.apex));
        children.flat_map(|child| child.nameservers.iter().filter_map(|host| child.names.get_key_value(host)))
    }

    /// `own_addresses` are those of the server itself.
    pub fn build(model: &Model, own_addresses: &[Value]) -> Self {
        let mut zones = Self::default();
        for provider in model.providers.iter() {
            let is_served = |apex: &&Name| model.providers.serving(apex).is_some_and(|best| best.name == provider.name);
            for apex in provider.zones.iter().filter(is_served) {
                zones.0.insert(apex.clone(), Zone::new(apex, provider, own_addresses));
            }
        }
        zones.delegate_to_children();
        for provider in model.providers.iter().filter(|provider| provider.is_builtin()) {
            for (name, candidates) in model.candidates.at_provider(&provider.name) {
                zones.set(&provider.name, name, candidates.desired.as_ref().map(|desired| &desired.records));
            }
        }
        zones
    }

    /// A zone must have NS records for each zone within it. Otherwise its secondaries would deny the child's names.
    fn delegate_to_children(&mut self) {
        let delegation = |child: &Zone| {
            let hosts = child.nameservers.iter().filter_map(|host| Value::parse(Type::Ns, host).ok());
            Some((
                self.parent_of(child)?.apex.clone(),
                child.apex.clone(),
                Arc::new(Records::new(NS_TTL, hosts.collect())),
            ))
        };
        for (parent, child, records) in self.iter().filter_map(delegation).collect::<Vec<_>>() {
            if let Some(parent) = self.0.get_mut(&parent) {
                parent.set(&child, Some(&records));
            }
        }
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
        // NS and PTR records are written like a CNAME, and the type must change the digest too.
        let type_ = if let Value::Data(data) = value { data.type_.as_str() } else { "" };
        let _ = write!(text, " {type_}{value}");
    }
    stable_hash(text)
}

impl Zone {
    fn new(apex: &Name, provider: &Arc<ProviderConfig>, own_addresses: &[Value]) -> Self {
        let mut nameservers = provider.nameservers.clone();
        if nameservers.is_empty() {
            nameservers.push(Name::parse(&format!("ns.{apex}")).unwrap_or_else(|_| apex.clone()));
        }
        let hash_sum = nameservers.iter().fold(0, |hash_sum: u64, host| hash_sum.rotate_left(1) ^ stable_hash(&**host));
        let has_default_addresses = provider.nameservers.is_empty() && !own_addresses.is_empty();
        let mut zone = Self {
            default_addresses: has_default_addresses.then(|| Arc::new(Records::new(NS_TTL, own_addresses.into()))),
            delegation_count: 0,
            apex: apex.clone(),
            provider: provider.clone(),
            nameservers,
            serial: 1,
            serial_digest: String::new(),
            hash_sum,
            names: HashMap::new(),
            parents: BTreeMap::new(),
        };
        zone.set(&zone.nameservers[0].clone(), None);
        zone
    }

    fn set(&mut self, name: &Name, records: Option<&Arc<Records>>) {
        let default = self.default_addresses.clone().filter(|_| *name == self.nameservers[0]);
        let records = records.or(default.as_ref());
        let old = match records {
            Some(records) => self.names.insert(name.clone(), records.clone()),
            None => self.names.remove(name),
        };
        let delegations = |records: Option<&Arc<Records>>| usize::from(records.is_some_and(|r| r.is_delegation()));
        self.delegation_count = self.delegation_count + delegations(records) - delegations(old.as_ref());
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

    /// The highest name at or above `name` that has NS records, with those records.
    pub fn delegation<'a>(&'a self, name: &'a str) -> Option<(&'a str, &'a Records)> {
        if self.delegation_count == 0 {
            return None;
        }
        let with_records = ancestors(name).filter_map(|cut| Some((cut, &**self.names.get(cut)?)));
        with_records.filter(|(_, records)| records.is_delegation()).last()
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
