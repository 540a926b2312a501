//! Sends dynamic updates (RFC 2136), signed with TSIG (RFC 8945), to a server such as BIND, Knot or PowerDNS.

mod client;
mod config;
mod lookup;
mod misplaced;
mod records;
mod response;

use std::{collections::HashMap, slice};

use client::Client;
use config::Config;
use hickory_proto::{
    op::{Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, RecordType},
};
use misplaced::Misplaced;
use records::{whole_set, wire_name};
use response::Response;

use super::{
    Change, DesiredRecords, Error, Listing, Planned, Provider, Setup,
    registry::{NameRecords, Registry, Wanted, ZoneData},
};
use crate::{
    api::{Rfc2136Provider, reasons::dns::DnsReason},
    dns::{
        name::Name,
        records::{ProviderError, Type},
    },
};

/// Leaves room for the header and the signature in 65,535 bytes.
const MAX_UPDATE_BYTES: usize = 64_000;
const MAX_TRANSFER_RECORDS: usize = 500_000;

pub struct Rfc2136 {
    client: Client,
    /// The DnsProvider's `allowedTypes`.
    allowed_types: Vec<Type>,
    zones: Vec<Name>,
    /// Zones that were removed from the spec. Our records in them must still be deleted.
    former_zones: Vec<Name>,
    /// The DnsProvider is being deleted.
    is_deleting: bool,
    registry: Registry,
}

impl Rfc2136 {
    pub fn new(spec: &Rfc2136Provider, setup: &Setup) -> Result<Self, ProviderError> {
        let client = Client::new(Config::parse(spec, &setup.secrets)?);
        let (zones, former_zones) = (setup.provider.zones.clone(), setup.provider.former_zones.clone());
        let allowed_types = Type::ALL.into_iter().filter(|type_| setup.provider.allows_type(*type_)).collect();
        Ok(Self {
            client,
            allowed_types,
            zones,
            former_zones,
            is_deleting: setup.provider.deleting,
            registry: Registry::new(setup),
        })
    }

    fn zone_of(&self, name: &Name) -> Option<Name> {
        name.zone_among(&self.zones).or_else(|| name.zone_among(&self.former_zones)).cloned()
    }

    fn error_for(&self, zone: &Name, code: ResponseCode) -> Error {
        let (reason, cause) = match code {
            ResponseCode::NotAuth | ResponseCode::NotZone => {
                (DnsReason::ZoneRefused, format!("is not a primary for the zone {zone}. Fix zones, or rfc2136.server"))
            }
            ResponseCode::Refused => (
                DnsReason::ZoneRefused,
                format!("refuses this in the zone {zone}. Let the key update it, as with update-policy"),
            ),
            ResponseCode::ServFail => (
                DnsReason::ProviderError,
                "failed (SERVFAIL). See its log; BIND allows 100 records in a set, so maxAddresses may be too high"
                    .into(),
            ),
            code => (DnsReason::ProviderError, format!("answered \"{code}\" for the zone {zone}. See its log")),
        };
        Error::Rejected(ProviderError::new(reason, format!("{} {cause}.", self.client.config.server)))
    }

    /// Sends a message about one zone. Knot answers that it does not know the key if that zone's ACL lacks it, which
    /// must not take the other zones down.
    async fn exchange(&mut self, zone: &Name, message: Message) -> Result<Response, Error> {
        let answer = self.client.exchange(message).await;
        if self.client.key_was_unknown {
            for other in self.zones.iter().filter(|other| *other != zone) {
                let answer = self.client.exchange(request(OpCode::Update, other, RecordType::SOA)?).await;
                if answer.is_ok_and(|answer| answer.code == ResponseCode::NoError) {
                    return Err(self.error_for(zone, ResponseCode::Refused));
                }
            }
        }
        answer
    }

    /// Sends an update that `fill` has completed. Returns whether its prerequisites were met.
    async fn update(
        &mut self,
        zone: &Name,
        fill: impl FnOnce(&mut Message) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let mut update = request(OpCode::Update, zone, RecordType::SOA)?;
        fill(&mut update)?;
        match self.exchange(zone, update).await?.code {
            ResponseCode::NoError => Ok(true),
            ResponseCode::NXDomain | ResponseCode::YXDomain | ResponseCode::NXRRSet | ResponseCode::YXRRSet => {
                Ok(false)
            }
            code => Err(self.error_for(zone, code)),
        }
    }

    /// Whether the record set exists. A query could be answered by a wildcard, so this sends an empty update with a
    /// prerequisite instead.
    async fn exists(&mut self, zone: &Name, name: &str, type_: RecordType) -> Result<bool, Error> {
        let prerequisite = whole_set(name, type_, DNSClass::ANY)?;
        self.update(zone, |update| {
            update.answers.push(prerequisite);
            Ok(())
        })
        .await
    }

    async fn query(&mut self, zone: &Name, name: &str, type_: RecordType) -> Result<Response, Error> {
        self.exchange(zone, request(OpCode::Query, name, type_)?).await
    }

    /// Reads a whole zone with AXFR.
    async fn transfer(&mut self, zone: &Name) -> Result<ZoneData, Error> {
        let (mut zone_data, mut soa_count, mut count) = (ZoneData::new(slice::from_ref(zone)), 0, 0);
        let mut message = self.query(zone, zone, RecordType::AXFR).await?;
        loop {
            count += message.answers.len();
            if message.code != ResponseCode::NoError || message.answers.is_empty() {
                return Err(Error::rejected(format!(
                    "The server refuses to transfer {zone}. Allow transfers for the key."
                )));
            }
            if count > MAX_TRANSFER_RECORDS {
                return Err(Error::rejected(format!("{zone} has over {MAX_TRANSFER_RECORDS} records.")));
            }
            soa_count += message.answers.iter().filter(|record| record.record_type() == RecordType::SOA).count();
            message.answers.iter().for_each(|record| records::read(record, &mut zone_data));
            // A transfer begins and ends with the SOA record.
            if soa_count > 1 {
                self.client.end_transfer()?;
                return Ok(zone_data);
            }
            // Changes are sent from the same task, and a fast server would never let this loop yield to them.
            tokio::task::yield_now().await;
            message = self.client.next_message().await?;
        }
    }

    /// Checks that the server accepts updates for the zone.
    async fn check_zone(&mut self, zone: &Name) -> Result<(), Error> {
        self.exists(zone, zone, RecordType::SOA).await.map(drop)
    }

    /// Whether the zone has left the spec, and the server no longer has it or lets us update it. Nothing can be
    /// deleted there, so its names must not hold up their bindings.
    async fn is_out_of_reach(&mut self, zone: &Name) -> Result<bool, Error> {
        if self.zones.contains(zone) {
            return Ok(false);
        }
        match self.check_zone(zone).await {
            Err(Error::Rejected(error)) if error.reason == DnsReason::ZoneRefused => Ok(true),
            checked => checked.map(|()| false),
        }
    }

    /// Transfers a zone of the spec. If that fails, `remarks` gets the reason.
    async fn read_zone(&mut self, zone: &Name, remarks: &mut Vec<String>) -> Result<Option<ZoneData>, Error> {
        if let Err(Error::Rejected(error)) = self.check_zone(zone).await {
            remarks.push(error.message);
            return Ok(None);
        }
        let error = match self.transfer(zone).await {
            Ok(zone_data) => return Ok(Some(zone_data)),
            Err(error) => error,
        };
        self.client.disconnect();
        // A firewall may block only transfers, so the provider is down only if updates fail too.
        if matches!(error, Error::Down(_)) {
            self.check_zone(zone).await?;
        }
        remarks.push(format!("Leftovers in {zone} are not found: {}", error.into_fault().message));
        Ok(None)
    }

    /// Transfers a former zone. If that fails, the bindings' statuses still give most of our names there.
    async fn read_former_zone(&mut self, zone: &Name, misplaced: &mut Misplaced) -> Result<Option<ZoneData>, Error> {
        let error = match self.is_out_of_reach(zone).await {
            Ok(true) => return Ok(None),
            Ok(false) => match self.transfer(zone).await {
                Ok(zone_data) => return Ok(Some(zone_data)),
                Err(error) => error,
            },
            Err(down @ Error::Down(_)) => return Err(down),
            Err(rejected) => rejected,
        };
        self.client.disconnect();
        let error = error.into_fault().message;
        tracing::warn!(%zone, error, "cannot look for leftovers in a zone that has left the spec");
        // Only a transfer can show that no name which has moved to a parent or a child is still there.
        if self.zones.iter().any(|listed| listed.is_in(zone) || zone.is_in(listed)) {
            misplaced.zones.insert(zone.clone());
        }
        Ok(None)
    }
}

fn request(operation: OpCode, name: &str, type_: RecordType) -> Result<Message, Error> {
    let mut message = Message::new(fastrand::u16(..), MessageType::Query, operation);
    message.add_query(Query::query(wire_name(name)?, type_));
    Ok(message)
}

/// BIND gives the same answer to a missing grant and to a name that fails its `check-names`.
fn explain_refusal(error: Error, changes: &[&Change<NameRecords>]) -> Error {
    let (Error::Rejected(ProviderError { reason: DnsReason::ZoneRefused, .. }), [change]) = (&error, changes) else {
        return error;
    };
    let is_host_label = |label: &str| !(label.contains('_') || label.starts_with('-') || label.ends_with('-'));
    let must_be_host_name = change.added().any(|set| set.type_.is_address() || set.type_ == Type::Mx);
    if !must_be_host_name || change.name.split('.').all(is_host_label) {
        return error;
    }
    let message = "The server refuses the name, probably because a host name may have no underscore, and no dash at \
                   the start or end of a label. Choose another name, or set check-names ignore for the zone in BIND.";
    Error::rejected(message)
}

impl Provider for Rfc2136 {
    type Held = NameRecords;

    fn reader(&self) -> Self {
        let (zones, former_zones) = (self.zones.clone(), self.former_zones.clone());
        let (client, allowed_types) = (Client::new(self.client.config.clone()), self.allowed_types.clone());
        Self {
            client,
            allowed_types,
            zones,
            former_zones,
            is_deleting: self.is_deleting,
            registry: self.registry.clone(),
        }
    }

    /// One working zone is enough. `list` reports the zones that fail.
    async fn check(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for zone in self.zones.clone() {
            outcome = self.check_zone(&zone).await;
            if !matches!(outcome, Err(Error::Rejected(_))) {
                break;
            }
        }
        outcome
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<NameRecords>, Error> {
        let (mut held, mut adoptable, mut remarks) = (HashMap::new(), Vec::new(), Vec::new());
        let mut misplaced = Misplaced::default();
        for zone in self.listing_order() {
            let is_in_spec = self.zones.contains(&zone);
            let zone_data = if is_in_spec {
                self.read_zone(&zone, &mut remarks).await?
            } else {
                self.read_former_zone(&zone, &mut misplaced).await?
            };
            let Some(zone_data) = zone_data else { continue };
            let listing = self.select(&zone, &zone_data, wanted, &mut misplaced);
            held.extend(listing.held);
            if is_in_spec {
                adoptable.extend(listing.adoptable);
            }
        }
        Ok(Listing { held, remark: remarks.join(" "), adoptable, zones_with_moved_names: misplaced.zones })
    }

    async fn get(&mut self, name: &Name) -> Result<NameRecords, Error> {
        self.read_name(name).await
    }

    fn plan(&self, name: &Name, held: &NameRecords, wanted: Option<&DesiredRecords>) -> Planned<NameRecords> {
        let planned = self.registry.plan(name, held, wanted.map(|desired| Wanted::new(name, desired)))?;
        Ok(self.with_removal(name, held, wanted.is_some(), planned))
    }

    fn is_contended(change: &Change<NameRecords>) -> bool {
        change.is_shared()
    }

    fn describe(_: &Name, held: &NameRecords) -> Vec<String> {
        held.describe()
    }

    fn request_share(change: &Change<NameRecords>) -> f64 {
        records::size(change) as f64 / MAX_UPDATE_BYTES as f64
    }

    async fn apply(&mut self, changes: &mut [Change<NameRecords>]) -> Result<(), Error> {
        if changes.iter().any(|change| records::size(change) > MAX_UPDATE_BYTES) {
            return Err(Error::rejected("The name's records do not fit into one DNS message. Lower maxAddresses."));
        }
        let mut by_zone = HashMap::<_, Vec<_>>::new();
        for change in changes.iter().filter(|change| !change.new.has_same_sets(&change.old)) {
            by_zone.entry(self.zone_of(&change.name)).or_default().push(change);
        }
        for (zone, changes) in by_zone {
            let zone =
                zone.ok_or_else(|| Error::rejected("The name is in none of the provider's zones. Add its zone."))?;
            let fill = |update: &mut Message| changes.iter().try_for_each(|change| records::write(change, update));
            let prerequisites_met = self.update(&zone, fill).await.map_err(|error| explain_refusal(error, &changes))?;
            if !prerequisites_met {
                let message =
                    "The server has records at this name that are not Moorline's. Remove them, or choose another name.";
                return Err(Error::Rejected(ProviderError::new(DnsReason::Conflict, message)));
            }
        }
        for change in &*changes {
            self.remove_misplaced(change).await?;
        }
        Ok(())
    }
}
