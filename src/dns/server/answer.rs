//! Answers one query from the zones, without I/O.

use std::net::IpAddr;

use super::{
    transfer::Transfer,
    upstream::{Question, Resolved},
    wire::{self, ANY, AXFR, CLASS_IN, DS, IXFR, MAX_TCP_BYTES, NS, Query, Rcode, Reply, SOA, Section},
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
    /// The reply has been written too, but ends in a CNAME that leads out of the zones, and the client wants
    /// recursion. The caller may resolve the question, and have [`complete`] write a better reply.
    Incomplete(Question),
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
    complete(zones, packet, client, transport, None, out)
}

/// Like [`answer`]. `resolved` is what an upstream resolver has said about the target of the last CNAME.
pub fn complete(
    zones: Option<&Zones>,
    packet: &[u8],
    client: IpAddr,
    transport: Transport,
    resolved: Option<&Resolved>,
    out: &mut Vec<u8>,
) -> Outcome {
    if !wire::is_query(packet) {
        return Outcome::Ignored;
    }
    let Some(query) = Query::parse(packet) else {
        return Outcome::Answered(wire::reject(packet, out));
    };
    let (mut reply, mut open_question) = (Reply::to(&query, out), None);
    let rcode = match zones.map(|zones| (zones, zones.containing(query.name()))) {
        _ if query.edns.is_some_and(|edns| edns.version > 0) => Rcode::BadVers,
        _ if !query.is_standard() => Rcode::NotImp,
        _ if query.class != CLASS_IN => Rcode::Refused,
        None => Rcode::ServFail,
        Some((_, None)) => Rcode::Refused,
        Some((zones, Some(zone))) if matches!(query.type_, AXFR | IXFR) => {
            if query.name() != &*zone.apex || !zone.may_transfer(client) {
                Rcode::Refused
            } else if transport == Transport::Tcp {
                return Outcome::Transfer(Transfer::of(zones, zone));
            } else {
                // The SOA alone tells the secondary to ask again over TCP (RFC 1995).
                reply.soa(Section::Answer, &zone.apex, &zone.nameservers, zone.serial);
                Rcode::NoError
            }
        }
        Some((zones, Some(zone))) => match (resolve(zones, zone, &query, &mut reply), resolved) {
            (End::Here(rcode), _) => rcode,
            (End::Outside(question), Some(Resolved { rcode, ttl, addresses })) => {
                addresses.iter().for_each(|address| reply.value(Section::Answer, &question.name, *ttl, address));
                *rcode
            }
            (End::Outside(question), None) => {
                open_question = Some(question);
                Rcode::NoError
            }
        },
    };
    let limit = if transport == Transport::Udp { query.udp_limit() } else { MAX_TCP_BYTES };
    let rcode = reply.finish(rcode, limit);
    open_question.map_or(Outcome::Answered(rcode), Outcome::Incomplete)
}

/// Where the search for an answer has ended.
enum End {
    Here(Rcode),
    Outside(Question),
}

/// Writes the records for the query, following CNAMEs for as long as they stay in the server's zones.
fn resolve<'a>(zones: &'a Zones, mut zone: &'a Zone, query: &'a Query, reply: &mut Reply) -> End {
    let (mut name, mut chain) = (query.name(), [""; MAX_CNAME_CHAIN]);
    for step in 0..MAX_CNAME_CHAIN {
        chain[step] = name;
        if name == &*zone.apex && matches!(query.type_, NS | SOA | ANY) {
            match query.type_ {
                NS => {
                    reply.nameservers(name, &zone.nameservers);
                    for (host, ttl, address) in zone.nameservers.iter().flat_map(|host| zones.addresses_of(host)) {
                        reply.value(Section::Additional, host, ttl, address);
                    }
                }
                _ => reply.soa(Section::Answer, name, &zone.nameservers, zone.serial),
            }
            break;
        }
        // A DS record belongs to the parent's side of a delegation.
        if let Some((cut, records)) = zone.delegation(name).filter(|(cut, _)| query.type_ != DS || *cut != name) {
            records.values.iter().for_each(|host| reply.value(Section::Authority, cut, records.ttl, host));
            reply.is_referral = step == 0;
            break;
        }
        let records = match zone.lookup(name) {
            Lookup::Found(records) => records,
            Lookup::NoRecords => return negative_answer(zone, Rcode::NoError, reply),
            Lookup::NoName => return negative_answer(zone, Rcode::NxDomain, reply),
        };
        if let [alias @ Value::Host(target)] = &records.values[..] {
            reply.value(Section::Answer, name, records.ttl, alias);
            let wants_cname_itself = query.type_ == Type::Cname as u16 || query.type_ == ANY;
            let is_loop = chain.contains(&&**target);
            if wants_cname_itself || is_loop {
                break;
            }
            let Some(next) = zones.containing(target) else {
                let asked = [Type::A, Type::Aaaa].into_iter().find(|type_| *type_ as u16 == query.type_);
                let Some(type_) = asked.filter(|_| query.wants_recursion()) else { break };
                return End::Outside(Question { name: target.clone(), type_ });
            };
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
        after.iter().chain(before).for_each(|value| reply.value(Section::Answer, name, records.ttl, value));
        break;
    }
    End::Here(Rcode::NoError)
}

/// A negative answer carries the SOA, which tells resolvers how long to cache it.
fn negative_answer(zone: &Zone, rcode: Rcode, reply: &mut Reply) -> End {
    reply.soa(Section::Authority, &zone.apex, &zone.nameservers, zone.serial);
    End::Here(rcode)
}
