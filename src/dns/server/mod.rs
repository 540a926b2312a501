//! The built-in authoritative DNS server. It runs on every replica, and answers only for its own zones.
//!
//! This file and `udp` receive queries. [`answer`] looks them up in [`Zones`], a copy of the model's records, and
//! `wire` reads and writes the packets. `notify`, `transfer` and `serials` keep secondaries up to date.

pub mod answer;
mod notify;
mod own_addresses;
mod serials;
#[cfg(test)]
mod tests;
mod transfer;
mod udp;
mod upstream;
mod wire;
mod zones;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use answer::{Outcome, Transport};
pub use notify::{Notifier, Refusals};
pub use own_addresses::OwnAddresses;
use parking_lot::RwLock;
use prometheus_client::metrics::{counter::Counter, family::Family};
pub use serials::{Serials, next_serial};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use upstream::{Question, Upstreams};
use wire::Rcode;
pub use zones::Zones;

use super::tcp::{read_message, write_message};
use crate::daemon::{
    accept::{Limits, Unauthenticated, accept},
    listen::{ListenAddress, ListenError},
    metrics::{Labels, Metrics},
};

/// A TCP client may be disconnected to make room for a new one, unless it is a secondary that has begun a transfer.
const TCP_LIMITS: Limits = Limits { connections: 1024, unauthenticated: 512, grace: Duration::from_millis(250) };
const MAX_TCP_QUERY_BYTES: usize = 4096;
/// How long a TCP client has to send a whole query, and to read each message of the answer.
const TCP_DEADLINE: Duration = Duration::from_secs(10);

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
    /// `None` until the caches have synced. Until then queries get SERVFAIL, which resolvers do not take for a denial.
    pub zones: RwLock<Option<Zones>>,
    pub upstreams: Upstreams,
    /// The series of `dns_queries`, resolved in advance so that counting a query takes no lock.
    counters: [(Rcode, Counter); 7],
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
        let counters = rcodes.map(|(rcode, label)| (rcode, queries.get_or_create(&[("rcode", label)]).clone()));
        Self { zones: RwLock::new(None), upstreams: Upstreams::new(), counters }
    }

    /// Serves queries. Returns only if the server cannot start.
    pub async fn run(self: &Arc<Self>, listeners: Listeners) {
        if let Err(error) = udp::start(listeners.udp, self) {
            return tracing::error!(%error, "cannot serve DNS over UDP; check the limits on threads and open files");
        }
        accept(listeners.tcp, TCP_LIMITS, |stream, peer, unauthenticated| {
            let server = self.clone();
            // An error only means that the client disconnected or timed out.
            async move { drop(server.serve_tcp(stream, peer.ip(), unauthenticated).await) }
        })
        .await;
    }

    /// The outcome is [`Outcome::Incomplete`] only if there are upstream resolvers to complete it.
    fn answer(&self, packet: &[u8], client: IpAddr, transport: Transport, out: &mut Vec<u8>) -> Outcome {
        let outcome = match answer::answer(self.zones.read().as_ref(), packet, client, transport, out) {
            Outcome::Incomplete(_) if !self.upstreams.are_set() => Outcome::Answered(Rcode::NoError),
            outcome => outcome,
        };
        self.count(&outcome);
        outcome
    }

    async fn complete(
        &self,
        question: &Question,
        packet: &[u8],
        client: IpAddr,
        transport: Transport,
        out: &mut Vec<u8>,
    ) {
        let resolved = self.upstreams.resolve(question).await;
        self.count(&answer::complete(self.zones.read().as_ref(), packet, client, transport, Some(&resolved), out));
    }

    fn count(&self, outcome: &Outcome) {
        let rcode = match outcome {
            Outcome::Ignored | Outcome::Incomplete(_) => return,
            Outcome::Answered(rcode) => *rcode,
            Outcome::Transfer(_) => Rcode::NoError,
        };
        if let Some((_, counter)) = self.counters.iter().find(|(counted, _)| *counted == rcode) {
            counter.inc();
        }
    }

    async fn serve_tcp(
        &self,
        mut stream: TcpStream,
        client: IpAddr,
        unauthenticated: Unauthenticated,
    ) -> io::Result<()> {
        let mut unauthenticated = Some(unauthenticated);
        loop {
            let packet = timeout(TCP_DEADLINE, read_message(&mut stream, MAX_TCP_QUERY_BYTES)).await??;
            let mut out = Vec::new();
            match self.answer(&packet, client, Transport::Tcp, &mut out) {
                Outcome::Ignored => return Ok(()),
                Outcome::Answered(_) => timeout(TCP_DEADLINE, write_message(&mut stream, &out)).await??,
                Outcome::Incomplete(question) => {
                    self.complete(&question, &packet, client, Transport::Tcp, &mut out).await;
                    timeout(TCP_DEADLINE, write_message(&mut stream, &out)).await??;
                }
                Outcome::Transfer(transfer) => {
                    // Dropping the token protects this connection from being closed to make room.
                    drop(unauthenticated.take());
                    for message in transfer.messages(&packet) {
                        timeout(TCP_DEADLINE, write_message(&mut stream, &message)).await??;
                    }
                }
            }
        }
    }
}
