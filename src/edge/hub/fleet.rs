//! The sessions of all replicas. Each tells the leader its own over a connection to the leader's hub,
//! so nothing is written to the cluster, and a dead replica's sessions go with its connection.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::sync::watch;

use super::{Hub, admit::Stream, identity::Identity};
use crate::{
    edge::{
        protocol::{self, HEARTBEAT, Hello, Report, Standing, ToHub, ToNode, VERSION, frame},
        tls,
    },
    runtime::{queue::jittered, settings::HubUrl},
};

const REPORT_PAUSE: Duration = Duration::from_millis(500);
const REDIAL_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Fleet {
    /// This replica's sessions, by their number.
    pub own: watch::Sender<HashMap<u64, (String, Standing)>>,
    /// What the others report, by the number of their connection.
    pub others: watch::Sender<HashMap<u64, Report>>,
    numbers: AtomicU64,
}

/// A session's entry, which goes when this is dropped.
pub struct Seat<'a>(SeatHandle<'a>);

#[derive(Clone, Copy)]
pub struct SeatHandle<'a> {
    fleet: &'a Fleet,
    number: u64,
}

impl Fleet {
    pub fn seat(&self, node: &str) -> Seat<'_> {
        let number = self.numbers.fetch_add(1, Ordering::Relaxed);
        self.own.send_modify(|own| _ = own.insert(number, (node.into(), Standing::Syncing)));
        Seat(SeatHandle { fleet: self, number })
    }

    fn report(&self) -> Report {
        let own = self.own.borrow();
        Report { sessions: own.values().map(|(node, standing)| (node.clone(), (*standing).into())).collect() }
    }

    /// Of two sessions of one node, one is about to end, and the better counts.
    pub fn standings(&self) -> BTreeMap<String, Standing> {
        let mut standings = BTreeMap::new();
        let own = self.report();
        for (node, standing) in self.others.borrow().values().chain([&own]).flat_map(|report| &report.sessions) {
            let best: &mut Standing = standings.entry(node.clone()).or_default();
            *best = Standing::try_from(*standing).unwrap_or(Standing::Behind).max(*best);
        }
        standings
    }
}

impl<'a> Seat<'a> {
    pub fn handle(&self) -> SeatHandle<'a> {
        self.0
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fleet.own.send_modify(|own| _ = own.remove(&self.0.number));
    }
}

impl SeatHandle<'_> {
    pub fn set(self, standing: Standing) {
        self.update(|_| standing);
    }

    pub fn fall_behind(self) {
        self.update(|old| old.min(Standing::Behind));
    }

    fn update(self, new: impl FnOnce(Standing) -> Standing) {
        self.fleet.own.send_if_modified(|own| {
            own.get_mut(&self.number)
                .is_some_and(|(_, standing)| std::mem::replace(standing, new(*standing)) != *standing)
        });
    }
}

/// The address at which other replicas reach a listener.
pub fn reachable(listener: SocketAddr) -> SocketAddr {
    if !listener.ip().is_unspecified() {
        return listener;
    }
    let in_pod = || {
        // Connecting a UDP socket sends nothing. It only picks the address that leads into the cluster.
        let cluster: std::net::IpAddr = std::env::var("KUBERNETES_SERVICE_HOST").ok()?.parse().ok()?;
        let socket = std::net::UdpSocket::bind(if cluster.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect((cluster, 443)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    SocketAddr::new(in_pod().unwrap_or(Ipv4Addr::LOCALHOST.into()), listener.port())
}

pub async fn listen_to_replica(hub: &Hub, stream: &mut Stream) {
    let (others, number) = (&hub.fleet.others, hub.fleet.numbers.fetch_add(1, Ordering::Relaxed));
    while let Ok(message) = frame::receive::<ToHub>(stream, frame::MAX_BYTES).await
        && frame::send(stream, &ToNode::default()).await.is_ok()
    {
        if let Some(report) = message.report {
            others.send_modify(|others| _ = others.insert(number, report));
        }
    }
    others.send_modify(|others| _ = others.remove(&number));
}

pub async fn report_to_leader(hub: &Hub) {
    let (mut identities, mut problem) = (hub.identity.subscribe(), hub.operator.health.problem());
    let own_address = hub.address.and_then(|address| address.to_string().parse().ok());
    loop {
        let identity = identities.borrow_and_update().clone();
        let report = async {
            let Some((identity, leader)) = identity.as_ref().and_then(|identity| {
                Some((identity, identity.leader.as_ref().filter(|leader| Some(*leader) != own_address.as_ref())?))
            }) else {
                return std::future::pending().await;
            };
            for failures in 0.. {
                let Err(error) = report(&hub.fleet, identity, leader, || problem.set(None)).await;
                // A few failures are usual while one leader gives way to the next.
                if failures % 16 == 15 {
                    problem.set(Some(format!(
                        "cannot report to the leader at {leader} ({error}), so EdgeSyncs do not count this replica's \
                         nodes; let the replicas reach each other on the hub's port"
                    )));
                }
                tokio::time::sleep(jittered(REDIAL_PAUSE)).await;
            }
        };
        tokio::select! {
            () = report => {}
            _ = identities.changed() => problem.set(None),
        }
    }
}

async fn report(
    fleet: &Fleet,
    identity: &Identity,
    leader: &HubUrl,
    mut on_answer: impl FnMut(),
) -> Result<Infallible, tls::Error> {
    let hello = Hello { versions: vec![VERSION], replica_key: identity.replica_key.clone(), ..Hello::default() };
    let mut stream = protocol::dial(leader, &identity.trust.authorities, None, &hello).await?;
    let mut own = fleet.own.subscribe();
    own.mark_changed();
    loop {
        let has_changed = tokio::time::timeout(HEARTBEAT, own.changed()).await.is_ok();
        frame::send(&mut stream, &ToHub { report: has_changed.then(|| fleet.report()), ..ToHub::default() }).await?;
        if let Some(refusal) = frame::receive::<ToNode>(&mut stream, frame::MAX_HELLO_BYTES).await?.refusal {
            return Err(refusal.message.into());
        }
        on_answer();
        tokio::time::sleep(REPORT_PAUSE).await;
    }
}
