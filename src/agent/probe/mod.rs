//! Probes a few peers over the same path that pod traffic takes, and answers other agents' probes.

mod packet;
pub mod plan;
mod tracker;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use packet::{Kind, Packet};
use plan::ProbePlan;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    net::UdpSocket,
    sync::watch,
    time::{Instant, sleep_until},
};
use tracker::Tracker;

use super::{error::HostError, family::Family};
use crate::{api::reasons::agent::AgentReason, wellknown::agent_report::PeerReport};

const INTERVAL: Duration = Duration::from_secs(15);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// Limits the rate of probes and reports while the peers keep changing.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// After this many rounds the results are reported, even if some peer is still undecided.
const MAX_UNREPORTED_ROUNDS: u32 = 8;

#[derive(Clone, Default, PartialEq)]
pub struct ProbeResults {
    /// `None` while this node has no datapath to send probes on.
    pub peers: Option<PeerReport>,
    pub error: Option<HostError>,
}

#[derive(Default)]
struct Prober {
    /// Raw ICMP sockets, each with the address that it is bound to. tokio has no raw socket type, and
    /// `UdpSocket` makes the same system calls.
    sockets: Vec<(IpAddr, UdpSocket)>,
    tracker: Tracker,
    identifier: u16,
    sequence: u16,
}

/// Runs until the sender of `plans` is dropped. `results` stays `None` until the first probes have ended.
pub async fn run(mut plans: watch::Receiver<Option<ProbePlan>>, results: watch::Sender<Option<ProbeResults>>) {
    let mut prober = Prober { identifier: fastrand::u16(..), ..Prober::default() };
    let mut unreported_rounds = 0;
    loop {
        let plan = match plans.wait_for(Option::is_some).await {
            Ok(plan) => plan.clone().unwrap_or_default(),
            Err(_) => return,
        };
        let started = Instant::now();
        let (latest, is_final) = match prober.bind(&plan.sources) {
            Err(error) => (ProbeResults { peers: None, error: Some(error) }, true),
            Ok(()) if plan.sources.is_empty() => {
                prober.tracker = Tracker::default();
                (ProbeResults::default(), true)
            }
            Ok(()) => {
                let (peers, is_final) = prober.round(&plan).await;
                (ProbeResults { peers: Some(peers), error: None }, is_final)
            }
        };
        unreported_rounds += 1;
        if is_final || unreported_rounds >= MAX_UNREPORTED_ROUNDS {
            unreported_rounds = 0;
            results.send_if_modified(|current| current.replace(latest) != *current);
        }
        let pause = async {
            sleep_until(started + MIN_INTERVAL).await;
            if is_final {
                let _ = tokio::time::timeout_at(started + INTERVAL, plans.changed()).await;
            }
        };
        // Other agents' probes are answered during the pause too.
        tokio::select! {
            () = pause => {}
            () = prober.receive_until(|_| false) => {}
        }
    }
}

fn open_socket(address: IpAddr) -> io::Result<UdpSocket> {
    let (domain, protocol) =
        Family::of(address).pick((Domain::IPV4, Protocol::ICMPV4), (Domain::IPV6, Protocol::ICMPV6));
    let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
    socket.bind(&SocketAddr::new(address, 0).into())?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket.into())
}

impl Prober {
    fn bind(&mut self, sources: &[IpAddr]) -> Result<(), HostError> {
        self.sockets.retain(|(address, _)| sources.contains(address));
        for source in sources {
            if self.sockets.iter().any(|(address, _)| address == source) {
                continue;
            }
            match open_socket(*source) {
                Ok(socket) => self.sockets.push((*source, socket)),
                // The address is about to appear. Until it does, its probes count as lost.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(error) => {
                    let message = format!("cannot probe other nodes ({error}); give the agent the capability NET_RAW");
                    return Err(HostError::new(AgentReason::ProbeError, message));
                }
            }
        }
        Ok(())
    }

    /// A packet that cannot be sent counts as lost.
    async fn send(&self, packet: Packet, to: IpAddr) {
        let family = Family::of(to);
        if let Some((_, socket)) = self.sockets.iter().find(|(address, _)| Family::of(*address) == family) {
            let _ = tokio::time::timeout(MIN_INTERVAL, socket.send_to(&packet.encode(family), (to, 0))).await;
        }
    }

    /// Returns the report, and whether it is final.
    async fn round(&mut self, plan: &ProbePlan) -> (PeerReport, bool) {
        self.sequence = self.sequence.wrapping_add(1);
        let echo = (u32::from(self.identifier) << 16 | u32::from(self.sequence)).to_be_bytes();
        for (address, token) in self.tracker.begin_round(plan) {
            self.send(Packet { kind: Kind::Request, echo, token }, address).await;
        }
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, self.receive_until(Tracker::has_every_answer)).await;
        self.tracker.end_round(plan)
    }

    /// Answers requests and records replies.
    async fn receive_until(&mut self, is_done: impl Fn(&Tracker) -> bool) {
        while !is_done(&self.tracker) {
            let Some((packet, from)) = self.receive().await else { continue };
            match packet.kind {
                Kind::Request => self.send(Packet { kind: Kind::AgentReply, ..packet }, from).await,
                kind => self.tracker.record_answer(packet.token, Family::of(from), kind == Kind::AgentReply),
            }
        }
    }

    /// `None` for an ICMP message that is not a probe. There is at most one socket for each family.
    async fn receive(&self) -> Option<(Packet, IpAddr)> {
        let receive_on = async |index: usize| {
            let Some((_, socket)) = self.sockets.get(index) else { return std::future::pending().await };
            let mut buffer = [0; 128];
            let (length, from) = socket.recv_from(&mut buffer).await.ok()?;
            Some((Packet::decode(Family::of(from.ip()), &buffer[..length])?, from.ip()))
        };
        tokio::select! {
            received = receive_on(0) => received,
            received = receive_on(1) => received,
        }
    }
}
