//! The built-in authoritative server. It runs on every replica, and never asks another server anything.

pub mod answer;
mod notify;
mod serials;
#[cfg(test)]
mod tests;
mod udp;
mod wire;
mod zones;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use answer::{Outcome, Transport};
pub use notify::Notifier;
use parking_lot::RwLock;
use prometheus_client::metrics::{counter::Counter, family::Family};
pub use serials::Serials;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use wire::Rcode;
pub use zones::Zones;

use super::tcp::{read_message, write_message};
use crate::daemon::{
    accept::{Limits, Stranger, accept},
    listen::{ListenAddress, ListenError},
    metrics::{Labels, Metrics},
};

/// Only a secondary that has begun a transfer is no stranger.
const LIMITS: Limits = Limits { connections: 1024, strangers: 512, grace: Duration::from_millis(250) };
const MAX_TCP_QUERY_BYTES: usize = 4096;
/// For a whole query to arrive, and for each message of its answer to be taken.
const IDLE: Duration = Duration::from_secs(10);

pub struct Listeners {
    udp: std::net::UdpSocket,
    tcp: TcpListener,
}

impl Listeners {
    pub fn bind(address: ListenAddress) -> Result<Self, ListenError> {
        Ok(Self { udp: address.udp("--dns-listen")?, tcp: address.tcp("--dns-listen")? })
    }
}

pub struct Server {
    /// `None` until the caches are whole.
    pub zones: RwLock<Option<Zones>>,
    answers: [(Rcode, Counter); 7],
}

impl Server {
    pub fn new(metrics: &Metrics) -> Self {
        let help = "Queries that the built-in server answered";
        let queries = metrics.register("dns_queries", help, Family::<Labels<1>, Counter>::default());
        let rcodes = [
            (Rcode::NoError, "NOERROR"),
            (Rcode::NxDomain, "NXDOMAIN"),
            (Rcode::Refused, "REFUSED"),
            (Rcode::ServFail, "SERVFAIL"),
            (Rcode::FormErr, "FORMERR"),
            (Rcode::NotImp, "NOTIMP"),
            (Rcode::BadVers, "BADVERS"),
        ];
        let answers = rcodes.map(|(rcode, label)| (rcode, queries.get_or_create(&[("rcode", label)]).clone()));
        Self { zones: RwLock::new(None), answers }
    }

    /// Ends only if it cannot start.
    pub async fn run(self: &Arc<Self>, listeners: Listeners) {
        if let Err(error) = udp::start(listeners.udp, self) {
            return tracing::error!("cannot serve DNS over UDP ({error}); check the limits on threads and open files");
        }
        accept(listeners.tcp, LIMITS, |stream, peer, stranger| {
            let server = self.clone();
            // An error only says how the client went away.
            async move { drop(server.converse(stream, peer.ip(), stranger).await) }
        })
        .await;
    }

    fn answer(&self, packet: &[u8], client: IpAddr, transport: Transport, out: &mut Vec<u8>) -> Outcome {
        let outcome = answer::answer(self.zones.read().as_ref(), packet, client, transport, out);
        let rcode = match outcome {
            Outcome::Ignored => return outcome,
            Outcome::Answered(rcode) => rcode,
            Outcome::Transfer(_) => Rcode::NoError,
        };
        self.answers.iter().find(|(counted, _)| *counted == rcode).map(|(_, counter)| counter.inc());
        outcome
    }

    async fn converse(&self, mut stream: TcpStream, client: IpAddr, stranger: Stranger) -> io::Result<()> {
        let mut stranger = Some(stranger);
        loop {
            let packet = timeout(IDLE, read_message(&mut stream, MAX_TCP_QUERY_BYTES)).await??;
            let mut out = Vec::new();
            match self.answer(&packet, client, Transport::Tcp, &mut out) {
                Outcome::Ignored => return Ok(()),
                Outcome::Answered(_) => timeout(IDLE, write_message(&mut stream, &out)).await??,
                Outcome::Transfer(transfer) => {
                    stranger.take();
                    for message in transfer.messages(&packet) {
                        timeout(IDLE, write_message(&mut stream, &message)).await??;
                    }
                }
            }
        }
    }
}
