//! Tells secondaries that a zone has a new serial (RFC 1996).
//!
//! Every replica does so, since the one that a secondary asks may be the last to learn of the serial.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, OpCode, Query},
    rr::{self, RecordType},
};
use tokio::net::UdpSocket;
use tokio_util::task::AbortOnDropHandle;

use super::Zones;
use crate::dns::{address::ServerAddress, name::Name};

const ATTEMPTS: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(2);

/// For each zone, the last serial that was announced.
#[derive(Default)]
pub struct Notifier(HashMap<Name, (u32, AbortOnDropHandle<()>)>);

impl Notifier {
    pub fn announce(&mut self, zones: &Zones) {
        self.0.retain(|apex, (serial, _)| zones.holding(apex).is_some_and(|zone| zone.serial == *serial));
        for zone in zones.iter().filter(|zone| !zone.provider.secondaries.is_empty()) {
            self.0.entry(zone.apex.clone()).or_insert_with(|| {
                let told = zone.provider.secondaries.iter().map(|secondary| tell(secondary.clone(), zone.apex.clone()));
                let all = futures::future::join_all(told.collect::<Vec<_>>());
                (zone.serial, AbortOnDropHandle::new(tokio::spawn(async { drop(all.await) })))
            });
        }
    }
}

async fn tell(secondary: ServerAddress, zone: Name) {
    for _ in 0..ATTEMPTS {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        if let Ok(Ok(())) = tokio::time::timeout_at(deadline, exchange(&secondary, &zone)).await {
            return;
        }
        tokio::time::sleep_until(deadline).await;
    }
    tracing::warn!("{secondary} does not answer NOTIFY for {zone}; check builtin.notify, or wait for its next refresh");
}

async fn exchange(secondary: &ServerAddress, zone: &Name) -> io::Result<()> {
    let mut message = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Notify);
    message.metadata.authoritative = true;
    message
        .add_query(Query::query(rr::Name::from_ascii(format!("{zone}.")).map_err(io::Error::other)?, RecordType::SOA));
    let mut addresses = tokio::net::lookup_host((&*secondary.host, secondary.port)).await?;
    let address = addresses.next().ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
    socket.send(&message.to_vec().map_err(io::Error::other)?).await?;
    socket.recv(&mut [0; 512]).await.map(drop)
}
