//! Publishes to one hosted zone in Amazon Route 53, through the AWS SDK.

mod alias;
mod client;
mod config;
mod error;
mod hosted_zones;
mod records;
#[cfg(test)]
mod tests;

use std::slice;

use aws_sdk_route53::{
    Client,
    error::{ProvideErrorMetadata, SdkError},
};
use config::Config;
use error::Call;

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup,
    http::{HttpClient, TlsFiles},
    rate_limit::RateLimit,
    registry::{NameRecords, Registry, Wanted, ZoneData, plain_name},
};
use crate::{
    api::{Route53Provider, reasons::dns::DnsReason},
    dns::{name::Name, records::ProviderError},
};

const SETS_PER_PAGE: i32 = 300;
/// The page size for reading one name, which rarely has this many record sets.
const SETS_PER_NAME: i32 = 10;

#[derive(Clone)]
pub struct Route53 {
    client: Client,
    zone_id: String,
    zones: Vec<Name>,
    prefers_alias: bool,
    registry: Registry,
    requests: RateLimit,
    changes: RateLimit,
}

impl Route53 {
    pub async fn new(spec: &Route53Provider, setup: &Setup<'_>) -> Result<Self, ProviderError> {
        let config = Config::parse(spec, &setup.secrets)?;
        let client = client::connect(&config, HttpClient::new(&TlsFiles::default())?).await;
        Ok(Self {
            client,
            zone_id: config.zone_id,
            zones: setup.provider.zones.clone(),
            prefers_alias: spec.prefer_alias,
            registry: Registry::new(setup),
            // An account has 10 requests a second with a burst of 50, and 100 changes with a burst of 1,500.
            requests: RateLimit::new(8, 40),
            changes: RateLimit::new(90, 1400),
        })
    }

    /// Explains a failed call. If AWS has refused the credentials, the next call fetches them again.
    fn handle_error<E>(&mut self, error: &SdkError<E>, call: Call) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let error = error::explain(error, call, &self.zone_id);
        if matches!(&error, Error::Down(error) if error.reason == DnsReason::Unauthorized) {
            self.client = client::without_cached_credentials(&self.client);
        }
        error
    }

    fn zone_data(&self) -> ZoneData {
        ZoneData::new(self.registry.apex.as_ref().map_or(&self.zones, slice::from_ref))
    }

    /// Reads the record sets at the name `only`, or all of them, page by page.
    async fn read_sets(&mut self, only: Option<&str>, zone_data: &mut ZoneData) -> Result<(), Error> {
        let is_wanted = |name: &str| only.is_none_or(|only| plain_name(name) == only);
        let mut start = (only.map(records::escaped_name), None, None);
        loop {
            let (name, type_, identifier) = start.clone();
            let request = self.client.list_resource_record_sets().hosted_zone_id(&self.zone_id);
            let request = request
                .set_start_record_name(name)
                .set_start_record_type(type_)
                .set_start_record_identifier(identifier)
                .max_items(if only.is_some() { SETS_PER_NAME } else { SETS_PER_PAGE });
            self.requests.take(1).await;
            let page = request.send().await.map_err(|error| self.handle_error(&error, Call::Read))?;
            for set in page.resource_record_sets.iter().filter(|set| is_wanted(set.name())) {
                records::add_set(zone_data, set);
            }
            let is_past_name = only.is_some() && !page.next_record_name().is_some_and(is_wanted);
            if !page.is_truncated || is_past_name {
                return Ok(());
            }
            let next = (page.next_record_name, page.next_record_type, page.next_record_identifier);
            if next.0.is_none() || next == start {
                let message = "The list of records never ends. Check route53.endpoint.";
                return Err(Error::down(DnsReason::Unreachable, message));
            }
            start = next;
        }
    }
}

impl Provider for Route53 {
    type Held = NameRecords;

    const IS_METERED: bool = true;

    fn reader(&self) -> Self {
        self.clone()
    }

    async fn check(&mut self) -> Result<(), Error> {
        let request = self.client.get_hosted_zone().id(&self.zone_id);
        self.requests.take(1).await;
        let response = request.send().await.map_err(|error| self.handle_error(&error, Call::Read))?;
        let apex = plain_name(response.hosted_zone().map_or("", |zone| zone.name()));
        self.registry.apex = Name::parse(&apex).ok();
        let Some(zone) = self.zones.iter().find(|zone| !zone.is_in(&apex)) else { return Ok(()) };
        let (id, remedy) = (&self.zone_id, "Fix zones or hostedZoneID.");
        let message = format!("The hosted zone {id} is {apex}, which does not contain {zone}. {remedy}");
        Err(Error::down(DnsReason::ZoneRefused, message))
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<NameRecords>, Error> {
        let mut zone_data = self.zone_data();
        self.read_sets(None, &mut zone_data).await?;
        Ok(self.registry.select(wanted.iter(), &zone_data))
    }

    async fn get(&mut self, name: &Name) -> Result<NameRecords, Error> {
        let mut zone_data = self.zone_data();
        while let Some(next) = self.registry.names_to_read(name, &zone_data).pop() {
            zone_data.at(&next);
            self.read_sets(Some(&next), &mut zone_data).await?;
        }
        Ok(self.registry.held(name, &zone_data))
    }

    fn plan(&self, name: &Name, held: &NameRecords, wanted: Option<&DesiredRecords>) -> Planned<NameRecords> {
        let mut wanted = wanted.map(|desired| Wanted::new(name, desired));
        if let Some(wanted) = &mut wanted {
            self.make_alias(name, held, wanted)?;
        }
        self.registry.plan(name, held, wanted)
    }

    fn is_contended(change: &Change<NameRecords>) -> bool {
        change.is_shared()
    }

    fn describe(_: &Name, held: &NameRecords) -> Vec<String> {
        held.describe()
    }

    fn request_share(change: &Change<NameRecords>) -> f64 {
        records::request_share(change)
    }

    async fn apply(&mut self, changes: &mut [Change<NameRecords>]) -> Result<(), Error> {
        let batch = records::change_batch(changes).map_err(|error| Error::rejected(error.to_string()))?;
        self.changes.take(batch.changes.len().try_into().unwrap_or(u32::MAX)).await;
        self.requests.take(1).await;
        let request = self.client.change_resource_record_sets().hosted_zone_id(&self.zone_id).change_batch(batch);
        request.send().await.map(drop).map_err(|error| self.handle_error(&error, Call::Change))
    }
}
