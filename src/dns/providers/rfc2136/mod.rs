//! Dynamic updates (RFC 2136), signed with TSIG (RFC 8945).

mod client;
mod records;

use std::collections::HashMap;

use client::Client;
use hickory_proto::{
    op::{Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, Record, RecordType},
};
use records::{text_name, whole_set, wire_name, wire_type};

use super::{
    Change, Error, Planned, Provider, Setup, Survey, invalid,
    registry::{Held, Listing, Ownership, marker},
};
use crate::{
    api::{Rfc2136Provider, reasons::dns::DnsReason},
    dns::{
        address::ServerAddress,
        model::DesiredRecords,
        name,
        name::Name,
        records::{ProviderError, Type},
    },
};

/// Leaves room for the header and the signature in 65,535 bytes.
const MAX_UPDATE_BYTES: usize = 64_000;
const MAX_TRANSFER_RECORDS: usize = 500_000;

pub struct Rfc2136 {
    client: Client,
    zones: Vec<Name>,
    /// Those taken out of the spec, from which our records are still to be removed.
    former_zones: Vec<Name>,
    ownership: Ownership,
}

impl Rfc2136 {
    pub fn new(spec: &Rfc2136Provider, setup: &Setup) -> Result<Self, ProviderError> {
        let server = ServerAddress::parse(&spec.server).map_err(invalid)?;
        let signer = spec.tsig.as_ref().map(|tsig| client::signer(tsig, &setup.secrets)).transpose()?;
        let (zones, former_zones) = (setup.provider.zones.clone(), setup.provider.former_zones.clone());
        Ok(Self { client: Client::new(server, signer), zones, former_zones, ownership: Ownership::new(setup) })
    }

    fn zone_of(&self, name: &Name) -> Option<Name> {
        name.zone_among(&self.zones).or_else(|| name.zone_among(&self.former_zones)).cloned()
    }

    fn refusal(&self, zone: &Name, code: ResponseCode) -> Error {
        let (reason, cause) = match code {
            ResponseCode::NotAuth | ResponseCode::NotZone => {
                (DnsReason::ZoneRefused, format!("is not a primary for the zone {zone}. Mend zones, or rfc2136.server"))
            }
            ResponseCode::Refused => (
                DnsReason::ZoneRefused,
                format!("refuses this in the zone {zone}. Let the key update it, as with update-policy"),
            ),
            ResponseCode::ServFail => (
                DnsReason::ProviderError,
                "failed (SERVFAIL). See its log; BIND takes 100 records a set, so maxAddresses may be too high".into(),
            ),
            code => (DnsReason::ProviderError, format!("answered \"{code}\" for the zone {zone}. See its log")),
        };
        Error::Rejected(ProviderError::new(reason, format!("{} {cause}.", self.client.server)))
    }

    /// Returns whether the prerequisites held.
    async fn update(
        &mut self,
        zone: &Name,
        fill: impl FnOnce(&mut Message) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let mut update = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Update);
        update.add_query(Query::query(wire_name(zone)?, RecordType::SOA));
        fill(&mut update)?;
        match self.client.exchange(update).await?.response_code {
            ResponseCode::NoError => Ok(true),
            ResponseCode::NXDomain | ResponseCode::YXDomain | ResponseCode::NXRRSet | ResponseCode::YXRRSet => {
                Ok(false)
            }
            code => Err(self.refusal(zone, code)),
        }
    }

    /// Asks with an update that changes nothing, since no wildcard answers for that.
    async fn exists(&mut self, zone: &Name, name: &str, type_: RecordType) -> Result<bool, Error> {
        let prerequisite = whole_set(name, type_, DNSClass::ANY)?;
        self.update(zone, |update| {
            update.answers.push(prerequisite);
            Ok(())
        })
        .await
    }

    async fn ask(&mut self, name: &str, type_: RecordType) -> Result<Message, Error> {
        let mut query = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
        query.add_query(Query::query(wire_name(name)?, type_));
        self.client.exchange(query).await
    }

    async fn look_up(&mut self, zone: &Name, name: &str, type_: Type, listing: &mut Listing) -> Result<(), Error> {
        let answer = self.ask(name, wire_type(type_)).await?;
        let is_asked = |record: &&Record| record.record_type() == wire_type(type_) && text_name(&record.name) == name;
        answer.answers.iter().filter(is_asked).for_each(|record| records::read(record, listing));
        match answer.response_code {
            // The code is about where a CNAME leads.
            _ if !answer.answers.is_empty() => Ok(()),
            ResponseCode::NoError | ResponseCode::NXDomain if answer.authoritative => Ok(()),
            ResponseCode::NoError | ResponseCode::NXDomain | ResponseCode::Refused => Err(Error::rejected(format!(
                "{} does not answer for this name. Check that it holds the zone {zone}, has not delegated the name, \
                 and lets the key query it.",
                self.client.server
            ))),
            code => Err(self.refusal(zone, code)),
        }
    }

    async fn transfer(&mut self, zone: &Name) -> Result<Listing, Error> {
        let (mut listing, mut soas, mut count) = (Listing::default(), 0, 0);
        let mut message = self.ask(zone, RecordType::AXFR).await?;
        loop {
            count += message.answers.len();
            if message.response_code != ResponseCode::NoError || message.answers.is_empty() {
                return Err(Error::rejected(format!("It refuses to transfer {zone}. Let the key do so.")));
            }
            if count > MAX_TRANSFER_RECORDS {
                return Err(Error::rejected(format!("{zone} has over {MAX_TRANSFER_RECORDS} records.")));
            }
            soas += message.answers.iter().filter(|record| record.record_type() == RecordType::SOA).count();
            message.answers.iter().for_each(|record| records::read(record, &mut listing));
            if soas > 1 {
                return Ok(listing);
            }
            // A fast server never makes this wait, and changes are sent from the same task.
            tokio::task::yield_now().await;
            message = self.client.more().await?;
        }
    }

    async fn check_zone(&mut self, zone: &Name) -> Result<(), Error> {
        self.exists(zone, zone, RecordType::SOA).await.map(drop)
    }
}

impl Provider for Rfc2136 {
    type Held = Held;

    fn reader(&self) -> Self {
        let (zones, former_zones) = (self.zones.clone(), self.former_zones.clone());
        Self { client: self.client.another(), zones, former_zones, ownership: self.ownership.clone() }
    }

    /// One zone that works is enough. The survey tells of the others.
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

    async fn list(&mut self, wanted: &[Name]) -> Result<Survey<Held>, Error> {
        let (mut held, mut remarks) = (HashMap::new(), Vec::new());
        for zone in self.zones.clone() {
            if let Err(Error::Rejected(fault)) = self.check_zone(&zone).await {
                remarks.push(fault.message);
                continue;
            }
            match self.transfer(&zone).await {
                Ok(listing) => {
                    let here = wanted.iter().filter(|name| name.zone_among(&self.zones) == Some(&zone));
                    held.extend(self.ownership.surveyed(here, &listing));
                }
                // Only transfers may be failing, as behind a firewall that cuts them. If so, changes must go on.
                Err(error) => {
                    self.client.hang_up();
                    if matches!(error, Error::Down(_)) {
                        self.check_zone(&zone).await?;
                    }
                    remarks.push(format!("Leftovers in {zone} are not found: {}", error.into_fault().message));
                }
            }
        }
        Ok(Survey { held, remark: remarks.join(" ") })
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        let (mut listing, place) = (Listing::default(), marker::place(name));
        let Some(zone) = self.zone_of(name).filter(|_| place.len() <= name::MAX_BYTES) else {
            return Ok(Held::default());
        };
        self.look_up(&zone, &place, Type::Txt, &mut listing).await?;
        for type_ in Type::PUBLISHED.into_iter().chain([Type::Txt]) {
            self.look_up(&zone, name, type_, &mut listing).await?;
        }
        for place in self.ownership.other_places(name, &self.ownership.held(name, &listing)) {
            if name::is_in(&place, &zone) {
                self.look_up(&zone, &place, Type::Txt, &mut listing).await?;
            }
        }
        let seen = self.ownership.held(name, &listing);
        let mut held = Held::default();
        for set in &seen.sets {
            if seen.is_marked(name, set) || self.exists(&zone, &set.name, wire_type(set.type_)).await? {
                held.sets.push(set.clone());
            }
        }
        Ok(held)
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        self.ownership.plan(name, held, wanted)
    }

    fn describe(_: &Name, held: &Held) -> Vec<String> {
        held.describe()
    }

    fn load(change: &Change<Held>) -> f64 {
        records::size(change) as f64 / MAX_UPDATE_BYTES as f64
    }

    async fn apply(&mut self, changes: &[Change<Held>]) -> Result<(), Error> {
        if changes.iter().any(|change| records::size(change) > MAX_UPDATE_BYTES) {
            return Err(Error::rejected("Its records do not fit into one DNS message. Lower maxAddresses."));
        }
        let mut by_zone = HashMap::<_, Vec<_>>::new();
        changes.iter().for_each(|change| by_zone.entry(self.zone_of(&change.name)).or_default().push(change));
        for (zone, changes) in by_zone {
            let zone = zone.ok_or_else(|| Error::rejected("It lies in none of the provider's zones. Add its zone."))?;
            if !self
                .update(&zone, |update| changes.iter().try_for_each(|change| records::write(change, update)))
                .await?
            {
                let message =
                    "The server has records at this name that are not Moorline's. Remove them, or choose another name.";
                return Err(Error::Rejected(ProviderError::new(DnsReason::Conflict, message)));
            }
        }
        Ok(())
    }
}
