//! Zone transfers to secondaries (AXFR, RFC 5936).

use std::sync::Arc;

use super::{
    wire::{MAX_TCP_BYTES, Query, Rcode, Reply, Section},
    zones::{Zone, Zones},
};
use crate::dns::{name::Name, records::Records};

/// A message is sent once it has reached this size.
const MESSAGE_BYTES: usize = 16_384;

/// A snapshot of a zone, so that a slow secondary holds no lock.
pub struct Transfer {
    apex: Name,
    nameservers: Vec<Name>,
    serial: u32,
    names: Vec<(Name, Arc<Records>)>,
}

impl Transfer {
    pub(super) fn of(zones: &Zones, zone: &Zone) -> Self {
        let names =
            zone.names().chain(zones.glue_for(zone)).map(|(name, records)| (name.clone(), records.clone())).collect();
        Self { apex: zone.apex.clone(), nameservers: zone.nameservers.clone(), serial: zone.transfer_serial(), names }
    }

    /// The replies to the query in `packet`: every record, between two copies of the SOA. This also answers an IXFR.
    pub fn messages<'a>(&'a self, packet: &'a [u8]) -> impl Iterator<Item = Vec<u8>> + Send + 'a {
        let values_of =
            |(name, records): &'a (Name, Arc<Records>)| records.values.iter().map(move |v| (name, records.ttl, v));
        let mut values = self.names.iter().flat_map(values_of);
        let (mut is_first, mut is_done) = (true, false);
        std::iter::from_fn(move || {
            if is_done {
                return None;
            }
            let (query, mut out) = (Query::parse(packet)?, Vec::new());
            let mut reply = Reply::to(&query, &mut out);
            if is_first {
                reply.soa(Section::Answer, &self.apex, &self.nameservers, self.serial);
                reply.nameservers(&self.apex, &self.nameservers);
                is_first = false;
            }
            while reply.bytes() < MESSAGE_BYTES {
                let Some((name, ttl, value)) = values.next() else {
                    reply.soa(Section::Answer, &self.apex, &self.nameservers, self.serial);
                    is_done = true;
                    break;
                };
                reply.value(Section::Answer, name, ttl, value);
            }
            reply.finish(Rcode::NoError, MAX_TCP_BYTES);
            Some(out)
        })
    }
}
