//! Parses a query and writes its reply in the DNS wire format (RFC 1035), without allocating.
//!
//! hickory's codec is not used here. It compresses only the first 120 names of a message, so the largest answers that a
//! DnsBinding may ask for would not fit into one.

use std::net::IpAddr;

use crate::dns::{name::Name, records::Value};

pub const NS: u16 = 2;
pub const SOA: u16 = 6;
const OPT: u16 = 41;
pub const DS: u16 = 43;
pub const IXFR: u16 = 251;
pub const AXFR: u16 = 252;
pub const ANY: u16 = 255;
pub const CLASS_IN: u16 = 1;

pub const MAX_TCP_BYTES: usize = 65_535;
const HEADER_BYTES: usize = 12;
const OPT_BYTES: usize = 11;
const PLAIN_UDP_BYTES: usize = 512;
/// Small enough not to be fragmented on any common path.
const EDNS_UDP_BYTES: u16 = 1232;
/// This is also the TTL of negative answers. It is short so that resolvers soon see a new name.
const SOA_TTL: u32 = 5;
pub const NS_TTL: u32 = 300;
/// Refresh, retry and expiry, for secondaries.
const SOA_TIMERS: [u32; 3] = [60, 15, 604_800];

// The flags in the third byte of the header.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const AUTHORITATIVE: u8 = 0x04;
const TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;
/// A flag in the fourth byte of the header.
const CHECKING_DISABLED: u8 = 0x10;
/// Marks a name as a pointer to an earlier place in the message.
const POINTER: u16 = 0xc000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rcode {
    NoError = 0,
    FormErr = 1,
    ServFail = 2,
    NxDomain = 3,
    NotImp = 4,
    Refused = 5,
    BadVers = 16,
}

#[derive(Clone, Copy)]
pub struct Edns {
    /// The largest UDP reply that the client accepts.
    payload: u16,
    pub version: u8,
    dnssec_ok: bool,
}

pub struct Query<'a> {
    /// The header and the question, exactly as received.
    head: &'a [u8],
    name: [u8; 256],
    name_length: usize,
    pub type_: u16,
    pub class: u16,
    pub edns: Option<Edns>,
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Responses and packets without a whole header get no reply, so that two servers cannot be tricked into a loop.
pub fn is_query(packet: &[u8]) -> bool {
    packet.len() >= HEADER_BYTES && packet[2] & RESPONSE == 0
}

/// Answers a packet that [`Query::parse`] refuses, but that has passed [`is_query`].
pub fn reject(packet: &[u8], out: &mut Vec<u8>) -> Rcode {
    // Another opcode may need no question (RFC 8906, section 8.1.4).
    let rcode = if packet[2] & OPCODE == 0 { Rcode::FormErr } else { Rcode::NotImp };
    bare_reply(packet, rcode, out);
    // Without an OPT record, the client would conclude that the server lacks EDNS (RFC 6891, section 7).
    if has_opt_record(packet) == Some(true) {
        write_opt(rcode, false, out);
    }
    rcode
}

/// The offset that follows the name at `at`. A name ends with a zero byte or a two-byte pointer.
fn skip_name(packet: &[u8], mut at: usize) -> Option<usize> {
    while let length @ 1..=63 = *packet.get(at)? {
        at += usize::from(length) + 1;
    }
    Some(at + if *packet.get(at)? == 0 { 1 } else { 2 })
}

fn has_opt_record(packet: &[u8]) -> Option<bool> {
    let mut at = HEADER_BYTES;
    for _ in 0..u16_at(packet, 4)? {
        at = skip_name(packet, at)? + 4;
    }
    for _ in 0..record_count(packet)? {
        at = skip_name(packet, at)?;
        if u16_at(packet, at)? == OPT {
            return Some(true);
        }
        at += 10 + usize::from(u16_at(packet, at + 8)?);
    }
    Some(false)
}

fn record_count(packet: &[u8]) -> Option<usize> {
    [6, 8, 10].into_iter().map(|at| u16_at(packet, at).map(usize::from)).sum()
}

/// Appends the OPT record, which also carries the upper bits of the response code.
fn write_opt(rcode: Rcode, dnssec_ok: bool, out: &mut Vec<u8>) {
    out.push(0);
    out.extend([OPT, EDNS_UDP_BYTES].into_iter().flat_map(u16::to_be_bytes));
    out.extend([rcode as u8 >> 4, 0, u8::from(dnssec_ok) << 7, 0, 0, 0]);
    let count = u16_at(out, Section::Additional as usize).unwrap_or(0).wrapping_add(1);
    out[Section::Additional as usize..HEADER_BYTES].copy_from_slice(&count.to_be_bytes());
}

fn bare_reply(packet: &[u8], rcode: Rcode, out: &mut Vec<u8>) {
    out.clear();
    let flags = RESPONSE | packet[2] & (OPCODE | RECURSION_DESIRED);
    out.extend([packet[0], packet[1], flags, rcode as u8, 0, 0, 0, 0, 0, 0, 0, 0]);
}

impl<'a> Query<'a> {
    /// `None` if the packet is malformed, or does not have exactly one question.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        if u16_at(packet, 4)? != 1 {
            return None;
        }
        let (mut name, mut name_length, mut at) = ([0; 256], 0, HEADER_BYTES);
        while let length @ 1.. = usize::from(*packet.get(at)?) {
            if length > 63 || name_length + length + 1 > 254 {
                return None;
            }
            for (to, byte) in name[name_length..].iter_mut().zip(packet.get(at + 1..=at + length)?) {
                // A dot inside a label must not look like a separator.
                *to = if byte.is_ascii_graphic() && *byte != b'.' { byte.to_ascii_lowercase() } else { b'?' };
            }
            name[name_length + length] = b'.';
            name_length += length + 1;
            at += length + 1;
        }
        let (type_, class, head) = (u16_at(packet, at + 1)?, u16_at(packet, at + 3)?, packet.get(..at + 5)?);
        let edns = Self::find_edns(packet, head.len())?;
        Some(Self { head, name, name_length: name_length.saturating_sub(1), type_, class, edns })
    }

    /// Looks for the OPT record among the records that start at `at`. The outer `None` means a malformed packet.
    fn find_edns(packet: &[u8], mut at: usize) -> Option<Option<Edns>> {
        let mut edns = None;
        for _ in 0..record_count(packet)? {
            let is_root = *packet.get(at)? == 0;
            // Type, class, TTL and data length follow the name.
            at = skip_name(packet, at)?;
            let fixed = packet.get(at..at + 10)?;
            if u16_at(fixed, 0)? == OPT {
                let found = Edns { payload: u16_at(fixed, 2)?, version: fixed[5], dnssec_ok: fixed[6] & 0x80 != 0 };
                if !is_root || edns.replace(found).is_some() {
                    return None;
                }
            }
            at += 10 + usize::from(u16_at(fixed, 8)?);
        }
        (at <= packet.len()).then_some(edns)
    }

    /// The queried name, spelled like a [`Name`]. Unprintable bytes, and dots inside labels, are replaced by `?`.
    pub fn name(&self) -> &str {
        std::str::from_utf8(&self.name[..self.name_length]).unwrap_or_default()
    }

    /// Whether the opcode is QUERY.
    pub fn is_standard(&self) -> bool {
        self.head[2] & OPCODE == 0
    }

    pub fn wants_recursion(&self) -> bool {
        self.head[2] & RECURSION_DESIRED != 0
    }

    pub fn udp_limit(&self) -> usize {
        self.edns.map_or(0, |edns| usize::from(edns.payload.min(EDNS_UDP_BYTES))).max(PLAIN_UDP_BYTES)
    }
}

/// Each value is the offset in the header of the section's record count.
#[derive(Clone, Copy)]
pub enum Section {
    Answer = 6,
    Authority = 8,
    Additional = 10,
}

/// A reply being written. Records must be added in the order of their sections.
pub struct Reply<'a> {
    query: &'a Query<'a>,
    out: &'a mut Vec<u8>,
    /// The reply points to other servers, and so is not authoritative.
    pub is_referral: bool,
}

impl<'a> Reply<'a> {
    pub fn to(query: &'a Query<'a>, out: &'a mut Vec<u8>) -> Self {
        bare_reply(query.head, Rcode::NoError, out);
        // The reply repeats the one question.
        out[5] = 1;
        out.extend_from_slice(&query.head[HEADER_BYTES..]);
        Self { query, out, is_referral: false }
    }

    pub fn bytes(&self) -> usize {
        self.out.len()
    }

    /// Writes a name. Compression only ever points into the question, which is enough for these replies.
    fn name(&mut self, name: &str, compress: bool) {
        let (asked, mut rest) = (self.query.name(), name);
        while !rest.is_empty() {
            if compress
                && let Some(before) = asked.strip_suffix(rest)
                && (before.is_empty() || before.ends_with('.'))
            {
                return self.out.extend((POINTER | (HEADER_BYTES + before.len()) as u16).to_be_bytes());
            }
            let (label, after) = rest.split_once('.').unwrap_or((rest, ""));
            self.out.push(label.len() as u8);
            self.out.extend_from_slice(label.as_bytes());
            rest = after;
        }
        self.out.push(0);
    }

    fn record(&mut self, section: Section, owner: &str, type_: u16, ttl: u32, data: impl FnOnce(&mut Self)) {
        self.name(owner, true);
        self.out.extend(type_.to_be_bytes());
        self.out.extend(CLASS_IN.to_be_bytes());
        self.out.extend(ttl.to_be_bytes());
        self.out.extend([0, 0]);
        let start = self.out.len();
        data(self);
        // Fill in the length of the data, and count the record.
        self.set_u16(start - 2, (self.out.len() - start) as u16);
        self.set_u16(section as usize, u16_at(self.out, section as usize).unwrap_or(0).wrapping_add(1));
    }

    fn set_u16(&mut self, at: usize, number: u16) {
        self.out[at..at + 2].copy_from_slice(&number.to_be_bytes());
    }

    pub fn value(&mut self, section: Section, owner: &str, ttl: u32, value: &Value) {
        self.record(section, owner, value.type_() as u16, ttl, |reply| match value {
            Value::Address(IpAddr::V4(address)) => reply.out.extend(address.octets()),
            Value::Address(IpAddr::V6(address)) => reply.out.extend(address.octets()),
            Value::Host(host) => reply.name(host, true),
            Value::Data(data) => reply.out.extend_from_slice(&data.wire),
            Value::Srv { priority, weight, port, target } => {
                reply.out.extend([*priority, *weight, *port].into_iter().flat_map(u16::to_be_bytes));
                reply.name(target, false);
            }
        });
    }

    pub fn nameservers(&mut self, apex: &str, hosts: &[Name]) {
        for host in hosts {
            self.record(Section::Answer, apex, NS, NS_TTL, |reply| reply.name(host, true));
        }
    }

    pub fn soa(&mut self, section: Section, apex: &str, nameservers: &[Name], serial: u32) {
        self.record(section, apex, SOA, SOA_TTL, |reply| {
            reply.name(nameservers.first().map_or(apex, |host| host), true);
            if apex.len() + ".hostmaster".len() <= crate::dns::name::MAX_BYTES {
                reply.out.extend(b"\x0ahostmaster");
            }
            reply.name(apex, true);
            reply.out.extend([serial].into_iter().chain(SOA_TIMERS).chain([SOA_TTL]).flat_map(u32::to_be_bytes));
        });
    }

    /// Sets the flags and the response code. A reply over `limit` bytes loses its records and is marked as truncated.
    pub fn finish(self, rcode: Rcode, limit: usize) -> Rcode {
        if self.out.len() + self.query.edns.map_or(0, |_| OPT_BYTES) > limit {
            self.out.truncate(self.query.head.len());
            self.out[6..HEADER_BYTES].fill(0);
            self.out[2] |= TRUNCATED;
        }
        if matches!(rcode, Rcode::NoError | Rcode::NxDomain) && !self.is_referral {
            self.out[2] |= AUTHORITATIVE;
        }
        self.out[3] = self.query.head[3] & CHECKING_DISABLED | rcode as u8 & 0x0f;
        if let Some(edns) = self.query.edns {
            write_opt(rcode, edns.dnssec_ok, self.out);
        }
        rcode
    }
}
