//! Publishes to one zone at Cloudflare.

mod client;
mod config;
mod records;

use std::slice;

use client::{Client, Envelope};
use config::Config;
use http::Method;
use records::{Edit, Held, Read, Record, can_be_proxied};
use serde::{Deserialize, Serialize};

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup,
    http::url_encoded,
    registry::{self, Registry, Wanted},
};
use crate::{
    api::{CloudflareProvider, reasons::dns::DnsReason},
    dns::{endpoint::or_empty, name::Name, records::ProviderError},
};

/// The limit of the free plan.
const MAX_EDITS_PER_BATCH: usize = 200;
const RECORDS_PER_PAGE: u32 = 5000;
const MAX_PAGES: u32 = 1000;
/// Only the Enterprise plan takes a shorter TTL.
const MIN_TTL: u32 = 60;
const MAX_TTL: u32 = 86_400;
/// The TTL of a proxied record, which Cloudflare chooses itself.
const AUTOMATIC_TTL: u32 = 1;

#[derive(Clone)]
pub struct Cloudflare {
    client: Client,
    zones: Vec<Name>,
    proxied: bool,
    registry: Registry,
}

#[derive(Default, Serialize)]
struct Batch<'a> {
    deletes: Vec<Reference<'a>>,
    puts: Vec<&'a Record>,
    posts: Vec<&'a Record>,
}

#[derive(Serialize)]
struct Reference<'a> {
    id: &'a str,
}

#[derive(Deserialize)]
struct BatchResult {
    #[serde(default, deserialize_with = "or_empty")]
    posts: Vec<Record>,
}

impl Cloudflare {
    pub fn new(spec: &CloudflareProvider, setup: &Setup) -> Result<Self, ProviderError> {
        Ok(Self {
            client: Client::new(Config::parse(spec, &setup.secrets)?)?,
            zones: setup.provider.zones.clone(),
            proxied: spec.proxied,
            registry: Registry::new(setup),
        })
    }

    fn new_read(&self) -> Read {
        Read::new(self.registry.apex.as_ref().map_or(&self.zones, slice::from_ref))
    }

    /// Reads the records at the name `only`, or all of them, page by page.
    async fn read_records(&self, only: Option<&str>, read: &mut Read) -> Result<(), Error> {
        let filter = only.map(|name| format!("&name={}", url_encoded(name))).unwrap_or_default();
        for page in 1..=MAX_PAGES {
            let path = format!("/dns_records?per_page={RECORDS_PER_PAGE}&page={page}{filter}");
            let Envelope::<Vec<Record>> { result, result_info } =
                self.client.call(Method::GET, &path, Vec::new()).await?;
            result.into_iter().for_each(|record| read.add(record));
            if result_info.is_none_or(|info| page >= info.total_pages) {
                return Ok(());
            }
        }
        Err(Error::down(DnsReason::Unreachable, "The list of records never ends. Check cloudflare.endpoint."))
    }

    /// Sends one transaction, and returns the IDs of the new records in order.
    async fn send(&self, edits: impl Iterator<Item = &Edit>) -> Result<std::vec::IntoIter<String>, Error> {
        let mut batch = Batch::default();
        for edit in edits {
            match edit {
                Edit::Delete(id) => batch.deletes.push(Reference { id }),
                Edit::Put(_, record) => batch.puts.push(record),
                Edit::Post(_, record) => batch.posts.push(record),
            }
        }
        let body = serde_json::to_vec(&batch).map_err(|error| Error::rejected(error.to_string()))?;
        let response = self.client.call::<BatchResult>(Method::POST, "/dns_records/batch", body).await?;
        Ok(response.result.posts.into_iter().map(|record| record.id).collect::<Vec<_>>().into_iter())
    }

    /// For a change that does not fit into one transaction.
    async fn apply_in_stages(&self, change: &mut Change<Held>) -> Result<(), Error> {
        let mut held = change.old.clone();
        for stage in registry::stages(&change.name, &change.old.records, &change.new.records) {
            for edits in held.edits_to(&stage).chunks(MAX_EDITS_PER_BATCH) {
                let mut posted_ids = self.send(edits.iter()).await?;
                edits.iter().for_each(|edit| held.note(edit, &mut posted_ids));
            }
            held.records = stage;
        }
        change.new = held;
        Ok(())
    }
}

impl Provider for Cloudflare {
    type Held = Held;

    const IS_METERED: bool = true;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Zone {
            name: String,
            status: String,
        }
        let Zone { name, status } = self.client.call(Method::GET, "", Vec::new()).await?.result;
        self.registry.apex = Name::parse(&name).ok();
        let is_outside = |zone: &&Name| !self.registry.apex.as_ref().is_some_and(|apex| zone.is_in(apex));
        let message = match self.zones.iter().find(is_outside) {
            Some(zone) => {
                format!("The Cloudflare zone is {name:?}, which does not contain {zone}. Fix zones or zoneID.")
            }
            // A pending zone answers at its name servers already, and must be filled before it is delegated to them.
            None if ["moved", "deleted", "deactivated"].contains(&&*status) => {
                format!("Cloudflare no longer serves the zone, whose status is {status}. Point it at Cloudflare again.")
            }
            None => return Ok(()),
        };
        Err(Error::down(DnsReason::ZoneRefused, message))
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<Held>, Error> {
        let mut read = self.new_read();
        self.read_records(None, &mut read).await?;
        Ok(self.registry.select(wanted.iter(), &read.zone_data).map(|records| read.with_ids(records)))
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        let mut read = self.new_read();
        while let Some(next) = self.registry.names_to_read(name, &read.zone_data).pop() {
            read.zone_data.at(&next);
            self.read_records(Some(&next), &mut read).await?;
        }
        Ok(read.with_ids(self.registry.held(name, &read.zone_data)))
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let wanted = wanted.map(|desired| {
            let mut wanted =
                Wanted { flattens_cname: self.registry.apex.as_ref() == Some(name), ..Wanted::new(name, desired) };
            for set in &mut wanted.sets {
                set.proxied =
                    can_be_proxied(set.type_) && desired.records.options.cloudflare_proxied.unwrap_or(self.proxied);
                set.ttl = if set.proxied { AUTOMATIC_TTL } else { set.ttl.clamp(MIN_TTL, MAX_TTL) };
            }
            wanted
        });
        let planned = self.registry.plan(name, &held.records, wanted)?;
        Ok(planned.map(|(verb, records)| (verb, Held { records, ids: held.ids.clone() })))
    }

    fn describe(_: &Name, held: &Held) -> Vec<String> {
        held.records.describe()
    }

    fn request_share(change: &Change<Held>) -> f64 {
        // The limit is lowered a little, so that rounding cannot push the sum of the shares past it.
        change.old.edits_to(&change.new.records).len() as f64 / (MAX_EDITS_PER_BATCH - 1) as f64
    }

    async fn apply(&mut self, changes: &mut [Change<Held>]) -> Result<(), Error> {
        let edits: Vec<_> = changes.iter().map(|change| change.old.edits_to(&change.new.records)).collect();
        if let [change] = changes
            && edits[0].len() > MAX_EDITS_PER_BATCH
        {
            return self.apply_in_stages(change).await;
        }
        let mut posted_ids = self.send(edits.iter().flatten()).await?;
        for (change, edits) in changes.iter_mut().zip(&edits) {
            edits.iter().for_each(|edit| change.new.note(edit, &mut posted_ids));
        }
        Ok(())
    }
}
