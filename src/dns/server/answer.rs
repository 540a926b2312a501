//! What the built-in server says to one query.

use std::{net::IpAddr, sync::Arc};

use super::{
    wire::{self, ANY, AXFR, CLASS_IN, IXFR, NS, Query, Rcode, Reply, SOA, Section},
    zones::{Lookup, Zone, Zones},
};
use crate::dns::{
    name::Name,
    records::{Records, Type, Value},
};

const MAX_CNAME_CHAIN: usize = 8;
const TCP_BYTES: usize = 65_535;
const TRANSFER_MESSAGE_BYTES: usize = 16_384;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub enum Outcome {
    Ignored,
    /// The answer is in the buffer.
    Answered(Rcode),
    Transfer(Transfer),
}

/// `zones` is `None` until the caches are whole.
pub fn answer(
    zones: Option<&Zones>,
    packet: &[u8],
    client: IpAddr,
    transport: Transport,
    out: &mut Vec<u8>,
) -> Outcome {
    if !wire::deserves_answer(packet) {
        return Outcome::Ignored;
    }
    let Some(query) = Query::parse(packet) else {
        wire::bare_reply(packet, Rcode::FormErr, out);
        return Outcome::Answered(Rcode::FormErr);
    };
    let mut reply = Reply::to(&query, out);
    let rcode = match zones.map(|zones| (zones, zones.holding(query.name()))) {
        _ if query.edns.is_some_and(|edns| edns.version > 0) => Rcode::BadVers,
        _ if !query.is_standard() => Rcode::NotImp,
        _ if query.class != CLASS_IN => Rcode::Refused,
        None => Rcode::ServFail,
        Some((_, None)) => Rcode::Refused,
        Some((_, Some(zone))) if matches!(query.type_, AXFR | IXFR) => {
            if query.name() != &*zone.apex || !zone.may_transfer(client) {
                Rcode::Refused
            } else if transport == Transport::Tcp {
                return Outcome::Transfer(Transfer::of(zone));
            } else {
                // The SOA alone tells the secondary to ask again over TCP (RFC 1995).
                reply.soa(Section::Answer, &zone.apex, &zone.nameservers, zone.serial);
                Rcode::NoError
            }
        }
        Some((zones, Some(zone))) => resolve(zones, zone, &query, &mut reply),
    };
    Outcome::Answered(reply.finish(rcode, if transport == Transport::Udp { query.udp_limit() } else { TCP_BYTES }))
}

/// Follows CNAMEs for as long as they stay in our zones.
fn resolve<'a>(zones: &'a Zones, mut zone: &'a Zone, query: &'a Query, reply: &mut Reply) -> Rcode {
    let (mut name, mut chain) = (query.name(), [""; MAX_CNAME_CHAIN]);
    for step in 0..MAX_CNAME_CHAIN {
        chain[step] = name;
        if name == &*zone.apex && matches!(query.type_, NS | SOA | ANY) {
            match query.type_ {
                NS => reply.nameservers(name, &zone.nameservers),
                _ => reply.soa(Section::Answer, name, &zone.nameservers, zone.serial),
            }
            break;
        }
        let records = match zone.lookup(name) {
            Lookup::Found(records) => records,
            Lookup::NoRecords => return deny(zone, Rcode::NoError, reply),
            Lookup::NoName => return deny(zone, Rcode::NxDomain, reply),
        };
        if let [alias @ Value::Host(target)] = &records.values[..] {
            reply.value(name, records.ttl, alias);
            let follows = query.type_ != Type::Cname as u16 && query.type_ != ANY && !chain.contains(&&**target);
            let Some(next) = zones.holding(target).filter(|_| follows) else { break };
            (name, zone) = (target, next);
            continue;
        }
        // One set is a whole answer to ANY (RFC 8482).
        let Some((_, values)) = records.sets().find(|(type_, _)| *type_ as u16 == query.type_ || query.type_ == ANY)
        else {
            return deny(zone, Rcode::NoError, reply);
        };
        // Many clients take the first address, so each answer starts at another.
        let (before, after) = values.split_at(fastrand::usize(..values.len()));
        after.iter().chain(before).for_each(|value| reply.value(name, records.ttl, value));
        break;
    }
    Rcode::NoError
}

fn deny(zone: &Zone, rcode: Rcode, reply: &mut Reply) -> Rcode {
    reply.soa(Section::Authority, &zone.apex, &zone.nameservers, zone.serial);
    rcode
}

/// A zone at one moment, so that a slow secondary holds no lock.
pub struct Transfer {
    apex: Name,
    nameservers: Vec<Name>,
    serial: u32,
    names: Vec<(Name, Arc<Records>)>,
}

impl Transfer {
    fn of(zone: &Zone) -> Self {
        let names = zone.names().map(|(name, records)| (name.clone(), records.clone())).collect();
        Self { apex: zone.apex.clone(), nameservers: zone.nameservers.clone(), serial: zone.transfer_serial(), names }
    }

    /// The whole zone, which is also a valid answer to IXFR.
    pub fn messages<'a>(&'a self, packet: &'a [u8]) -> impl Iterator<Item = Vec<u8>> + Send + 'a {
        let each =
            |(name, records): &'a (Name, Arc<Records>)| records.values.iter().map(move |v| (name, records.ttl, v));
        let (mut values, mut begun, mut ended) = (self.names.iter().flat_map(each), false, false);
        std::iter::from_fn(move || {
            let (query, mut out) = (Query::parse(packet).filter(|_| !ended)?, Vec::new());
            let mut reply = Reply::to(&query, &mut out);
            if !std::mem::replace(&mut begun, true) {
                reply.soa(Section::Answer, &self.apex, &self.nameservers, self.serial);
                reply.nameservers(&self.apex, &self.nameservers);
            }
            while !ended && reply.bytes() < TRANSFER_MESSAGE_BYTES {
                match values.next() {
                    Some((name, ttl, value)) => reply.value(name, ttl, value),
                    None => {
                        reply.soa(Section::Answer, &self.apex, &self.nameservers, self.serial);
                        ended = true;
                    }
                }
            }
            reply.finish(Rcode::NoError, TCP_BYTES);
            Some(out)
        })
    }
}
