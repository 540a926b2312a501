//! Tells secondaries that a zone has a new serial (RFC 1996).
//!
//! Every replica sends NOTIFY, because the replica that a secondary then queries may be the last to see the serial.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, OpCode, Query, ResponseCode},
    rr::{self, RData, RecordType},
};
use parking_lot::Mutex;
use tokio::{net::UdpSocket, sync::Notify};
use tokio_util::task::AbortOnDropHandle;

use super::{Serials, Zones};
use crate::dns::{address::ServerAddress, model::ProviderConfig, name::Name};

const ATTEMPTS: u32 = 5;
/// How long to wait for each reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(2);

/// How long to wait before a secondary that has refused is tried again.
const REFUSAL_RETRY: Duration = Duration::from_secs(5);

/// The secondaries that refuse this replica's NOTIFY, by zone and address.
#[derive(Default)]
pub struct Refusals {
    codes: Mutex<BTreeMap<(Name, String), ResponseCode>>,
    pub changed: Notify,
}

impl Refusals {
    fn set(&self, zone: &Name, secondary: &ServerAddress, code: ResponseCode) {
        let (key, mut codes) = ((zone.clone(), secondary.to_string()), self.codes.lock());
        let previous = if code == ResponseCode::NoError { codes.remove(&key) } else { codes.insert(key, code) };
        if previous.unwrap_or(ResponseCode::NoError) == code {
            return;
        }
        if code != ResponseCode::NoError {
            tracing::warn!(%secondary, %zone, %code, "the secondary refuses NOTIFY; allow this replica's address there");
        }
        self.changed.notify_one();
    }

    /// A message about the first of the provider's secondaries that refuses.
    pub fn describe(&self, provider: &ProviderConfig) -> Option<String> {
        let codes = self.codes.lock();
        let ((zone, secondary), code) = codes.iter().find(|((zone, secondary), _)| {
            provider.zones.contains(zone) && provider.secondaries.iter().any(|listed| listed.to_string() == *secondary)
        })?;
        Some(format!(
            "{secondary} answers \"{code}\" to NOTIFY for {zone}, so changes reach it only with its next refresh. Make it \
             a secondary of the zone, and add the addresses of the operator's pods to its allow-notify."
        ))
    }
}

struct Announcement {
    serial: u32,
    secondaries: Vec<ServerAddress>,
    _task: AbortOnDropHandle<()>,
}

/// The last announcement of each zone.
#[derive(Default)]
pub struct Notifier(HashMap<Name, Announcement>);

impl Notifier {
    /// Notifies the secondaries of each zone whose serial or secondaries have changed since the last call.
    pub fn announce(&mut self, zones: &Zones, serials: &Arc<Serials>, refusals: &Arc<Refusals>) {
        self.0.retain(|apex, last| {
            zones
                .containing(apex)
                .is_some_and(|zone| zone.serial == last.serial && zone.provider.secondaries == last.secondaries)
        });
        for zone in zones.iter().filter(|zone| !zone.provider.secondaries.is_empty()) {
            self.0.entry(zone.apex.clone()).or_insert_with(|| {
                let secondaries = zone.provider.secondaries.clone();
                let notify_one = |secondary: &ServerAddress| {
                    notify(secondary.clone(), zone.apex.clone(), serials.clone(), refusals.clone())
                };
                let all = futures::future::join_all(secondaries.iter().map(notify_one));
                let task = AbortOnDropHandle::new(tokio::spawn(async { drop(all.await) }));
                Announcement { serial: zone.serial, secondaries, _task: task }
            });
        }
    }
}

async fn notify(secondary: ServerAddress, zone: Name, serials: Arc<Serials>, refusals: Arc<Refusals>) {
    loop {
        let Some(code) = send_notify(&secondary, &zone).await else {
            refusals.set(&zone, &secondary, ResponseCode::NoError);
            let remedy = "check builtin.notify, or wait for its next refresh";
            return tracing::warn!(%secondary, %zone, "the secondary does not answer NOTIFY; {remedy}");
        };
        refusals.set(&zone, &secondary, code);
        // If etcd was restored while no replica ran, only the secondaries know the highest serial.
        if let Ok(Some(serial)) = tokio::time::timeout(REPLY_DEADLINE, query_serial(&secondary, &zone)).await {
            serials.raise(&zone, serial);
        }
        if code == ResponseCode::NoError {
            return;
        }
        tokio::time::sleep(REFUSAL_RETRY).await;
    }
}

/// `None` if no attempt gets a reply.
async fn send_notify(secondary: &ServerAddress, zone: &Name) -> Option<ResponseCode> {
    for _ in 0..ATTEMPTS {
        let deadline = tokio::time::Instant::now() + REPLY_DEADLINE;
        if let Ok(Ok(reply)) = tokio::time::timeout_at(deadline, exchange(secondary, zone, OpCode::Notify)).await
            && let Ok(reply) = Message::from_vec(&reply)
        {
            return Some(reply.response_code);
        }
        tokio::time::sleep_until(deadline).await;
    }
    None
}

async fn query_serial(secondary: &ServerAddress, zone: &Name) -> Option<u32> {
    let answer = Message::from_vec(&exchange(secondary, zone, OpCode::Query).await.ok()?).ok()?;
    match &answer.answers.first()?.data {
        RData::SOA(soa) if answer.authoritative => Some(soa.serial),
        _ => None,
    }
}

/// Sends a NOTIFY or a query for the zone's SOA over UDP, and returns the reply.
async fn exchange(secondary: &ServerAddress, zone: &Name, op_code: OpCode) -> io::Result<Vec<u8>> {
    let mut message = Message::new(fastrand::u16(..), MessageType::Query, op_code);
    message.metadata.authoritative = op_code == OpCode::Notify;
    let apex = rr::Name::from_ascii(format!("{zone}.")).map_err(io::Error::other)?;
    message.add_query(Query::query(apex, RecordType::SOA));
    let mut addresses = tokio::net::lookup_host((&*secondary.host, secondary.port)).await?;
    let address = addresses.next().ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
    socket.send(&message.to_vec().map_err(io::Error::other)?).await?;
    let mut answer = vec![0; 512];
    let length = socket.recv(&mut answer).await?;
    answer.truncate(length);
    if !answer.starts_with(&message.id.to_be_bytes()) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(answer)
}
