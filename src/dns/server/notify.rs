//! Tells secondaries that a zone has a new serial (RFC 1996).
//!
//! Every replica sends NOTIFY, because the replica that a secondary then queries may be the last to see the serial.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, OpCode, Query},
    rr::{self, RData, RecordType},
};
use tokio::net::UdpSocket;
use tokio_util::task::AbortOnDropHandle;

use super::{Serials, Zones};
use crate::dns::{address::ServerAddress, name::Name};

const ATTEMPTS: u32 = 5;
/// How long to wait for each reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(2);

/// For each zone, the last serial that was announced and the task that announces it.
#[derive(Default)]
pub struct Notifier(HashMap<Name, (u32, AbortOnDropHandle<()>)>);

impl Notifier {
    /// Notifies the secondaries of each zone whose serial has changed since the last call.
    pub fn announce(&mut self, zones: &Zones, serials: &Arc<Serials>) {
        self.0.retain(|apex, (serial, _)| zones.containing(apex).is_some_and(|zone| zone.serial == *serial));
        for zone in zones.iter().filter(|zone| !zone.provider.secondaries.is_empty()) {
            self.0.entry(zone.apex.clone()).or_insert_with(|| {
                let notify_one =
                    |secondary: &ServerAddress| notify(secondary.clone(), zone.apex.clone(), serials.clone());
                let all = futures::future::join_all(zone.provider.secondaries.iter().map(notify_one));
                (zone.serial, AbortOnDropHandle::new(tokio::spawn(async { drop(all.await) })))
            });
        }
    }
}

async fn notify(secondary: ServerAddress, zone: Name, serials: Arc<Serials>) {
    for _ in 0..ATTEMPTS {
        let deadline = tokio::time::Instant::now() + REPLY_DEADLINE;
        if let Ok(Ok(_)) = tokio::time::timeout_at(deadline, exchange(&secondary, &zone, OpCode::Notify)).await {
            // If etcd was restored while no replica ran, only the secondaries know the highest serial.
            if let Ok(Some(serial)) = tokio::time::timeout(REPLY_DEADLINE, query_serial(&secondary, &zone)).await {
                serials.raise(&zone, serial);
            }
            return;
        }
        tokio::time::sleep_until(deadline).await;
    }
    tracing::warn!(
    %secondary, %zone,
    "the secondary does not answer NOTIFY; check builtin.notify, or wait for its next refresh"
    );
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
