//! Answers one query from the zones, without I/O.

use std::net::IpAddr;

use super::{
    transfer::Transfer,
    wire::{self, ANY, AXFR, CLASS_IN, IXFR, MAX_TCP_BYTES, NS, Query, Rcode, Reply, SOA, Section},
    zones::{Lookup, Zone, Zones},
};
use crate::dns::records::{Type, Value};

const MAX_CNAME_CHAIN: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub enum Outcome {
    /// The packet is not a query, and gets no reply.
    Ignored,
    /// The reply has been written to the output buffer.
    Answered(Rcode),
    /// The caller must send the messages of this zone transfer.
    Transfer(Transfer),
}

/// `zones` is `None` until the caches have synced.
pub fn answer(
    zones: Option<&Zones>,
    packet: &[u8],
    client: IpAddr,
    transport: Transport,
    out: &mut Vec<u8>,
) -> Outcome {
    if !wire::is_query(packet) {
        return Outcome::Ignored;
    }
    let Some(query) = Query::parse(packet) else {
        wire::bare_reply(packet, Rcode::FormErr, out);
        return Outcome::Answered(Rcode::FormErr);
    };
    let mut reply = Reply::to(&query, out);
    let rcode = match zones.map(|zones| (zones, zones.containing(query.name()))) {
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
    let limit = if transport == Transport::Udp { query.udp_limit() } else { MAX_TCP_BYTES };
    Outcome::Answered(reply.finish(rcode, limit))
}

/// Writes the records for the query, following CNAMEs for as long as they stay in the server's zones.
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
            Lookup::NoRecords => return negative_answer(zone, Rcode::NoError, reply),
            Lookup::NoName => return negative_answer(zone, Rcode::NxDomain, reply),
        };
        if let [alias @ Value::Host(target)] = &records.values[..] {
            reply.value(name, records.ttl, alias);
            let wants_cname_itself = query.type_ == Type::Cname as u16 || query.type_ == ANY;
            let is_loop = chain.contains(&&**target);
            if wants_cname_itself || is_loop {
                break;
            }
            let Some(next) = zones.containing(target) else { break };
            (name, zone) = (target, next);
            continue;
        }
        // A single record set is a valid answer to ANY (RFC 8482).
        let Some((_, values)) = records.sets().find(|(type_, _)| *type_ as u16 == query.type_ || query.type_ == ANY)
        else {
            return negative_answer(zone, Rcode::NoError, reply);
        };
        // Many clients use only the first address, so each answer starts at a random one.
        let (before, after) = values.split_at(fastrand::usize(..values.len()));
        after.iter().chain(before).for_each(|value| reply.value(name, records.ttl, value));
        break;
    }
    Rcode::NoError
}

/// A negative answer carries the SOA, which tells resolvers how long to cache it.
fn negative_answer(zone: &Zone, rcode: Rcode, reply: &mut Reply) -> Rcode {
    reply.soa(Section::Authority, &zone.apex, &zone.nameservers, zone.serial);
    rcode
}
