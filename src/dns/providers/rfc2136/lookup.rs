//! Reads one name with queries, which needs no right to transfer the zone.

use std::{mem, slice};

use hickory_proto::{
    op::ResponseCode,
    rr::{Record, RecordType},
};

use super::{
    Rfc2136,
    records::{self, DNAME, text_name, wire_type},
};
use crate::dns::{
    name::{self, Name},
    providers::{
        Error,
        registry::{NameRecords, RecordData, ZoneData, marker},
    },
    records::Type,
};

impl Rfc2136 {
    pub(super) async fn read_name(&mut self, name: &Name) -> Result<NameRecords, Error> {
        let [place, delegation_place] = marker::places(name);
        let Some(zone) = self.zone_of(name).filter(|_| place.len() <= name::MAX_BYTES) else {
            return Ok(NameRecords::default());
        };
        if self.is_out_of_reach(&zone).await? {
            tracing::warn!(%name, %zone, "the server refuses a zone that has left the spec; any records stay there");
            return Ok(NameRecords::default());
        }
        let mut zone_data = ZoneData::new(slice::from_ref(&zone));
        self.look_up(&zone, &place, Type::Txt, &mut zone_data).await?;
        let seen = self.registry.held(name, &zone_data);
        if seen.hidden.is_some() {
            return Ok(seen);
        }
        // A marker that lists single values does not say their types, which may have been allowed earlier.
        let lists_values = seen.markers(name).unwrap_or_default().iter().any(|marker| !marker.values.is_empty());
        let is_delegated = seen.set(name, Type::Ns).is_some();
        for type_ in Type::ALL.into_iter().filter(|type_| *type_ != Type::Ns && !is_delegated) {
            if type_.is_whole_set() || type_ == Type::Txt || lists_values || self.allowed_types.contains(&type_) {
                self.look_up(&zone, name, type_, &mut zone_data).await?;
            }
        }
        let may_be_delegation = (is_delegated || self.allowed_types.contains(&Type::Ns)) && *name != zone;
        if may_be_delegation && delegation_place.len() <= name::MAX_BYTES {
            self.look_up(&zone, &delegation_place, Type::Txt, &mut zone_data).await?;
        }
        for place in self.registry.external_dns_marker_names(name, &self.registry.held(name, &zone_data)) {
            if name::is_in(&place, &zone) {
                self.look_up(&zone, &place, Type::Txt, &mut zone_data).await?;
            }
        }
        self.without_wildcard_answers(&zone, name, self.registry.held(name, &zone_data)).await
    }

    /// Keeps the sets that really exist at their names. A name that has a marker below it exists, so no wildcard
    /// answers for it.
    async fn without_wildcard_answers(
        &mut self,
        zone: &Name,
        name: &Name,
        mut held: NameRecords,
    ) -> Result<NameRecords, Error> {
        let is_marked = held.set(&marker::place(name), Type::Txt).is_some() && held.markers(name).is_ok();
        for set in mem::take(&mut held.sets) {
            let is_certain =
                set.type_ == Type::Ns || (is_marked && name::is_in(&set.name, name) && !name.is_wildcard());
            if is_certain || self.exists(zone, &set.name, wire_type(set.type_)).await? {
                held.sets.push(set);
            }
        }
        Ok(held)
    }

    /// Adds one record set to `zone_data`, or the delegation or DNAME that the server gives in its place.
    async fn look_up(&mut self, zone: &Name, name: &str, type_: Type, zone_data: &mut ZoneData) -> Result<(), Error> {
        let answer = self.query(zone, name, wire_type(type_)).await?;
        let is_asked = |record: &&Record| record.record_type() == wire_type(type_) && text_name(&record.name) == name;
        let is_dname = |record: &&Record| u16::from(record.record_type()) == DNAME;
        for record in answer.answers.iter().filter(|record| is_asked(record) || is_dname(record)) {
            records::read(record, zone_data);
        }
        // If a CNAME was followed, the rest of the answer describes its target and not this name.
        if !answer.answers.is_empty() {
            return Ok(());
        }
        let mut is_referral = false;
        for record in &answer.authorities {
            let owner = text_name(&record.name);
            if owner.len() <= zone.len() || !name::is_in(name, &owner) {
                continue;
            }
            match record.record_type() {
                RecordType::NS => records::read(record, zone_data),
                // The server has the child zone too, and answers from that.
                RecordType::SOA => zone_data.add(&owner, Type::Ns, 0, RecordData::Raw("(a zone of its own)".into())),
                _ => continue,
            }
            is_referral = true;
        }
        match answer.code {
            ResponseCode::NoError | ResponseCode::NXDomain if answer.is_authoritative || is_referral => Ok(()),
            ResponseCode::NoError | ResponseCode::NXDomain | ResponseCode::Refused => Err(Error::rejected(format!(
                "{} does not answer for this name. Check that it holds the zone {zone}, and lets the key query it.",
                self.client.config.server
            ))),
            code => Err(self.error_for(zone, code)),
        }
    }
}
