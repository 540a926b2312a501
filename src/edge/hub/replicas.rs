//! Each replica tells the leader its sessions over a connection to the leader's hub. So nothing is written
//! to the cluster, and a dead replica's sessions go with its connection.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    time::Duration,
};

use super::{Hub, connection::Stream, identity::Identity, registry::Fleet};
use crate::{
    edge::{
        protocol,
        protocol::{HEARTBEAT, Hello, ToHub, ToNode, VERSION, frame},
    },
    settings::HubUrl,
    util::{dialer::Dialer, error::Error, jitter::jittered},
};

const REPORT_PAUSE: Duration = Duration::from_millis(500);
const REDIAL_PAUSE: Duration = Duration::from_secs(2);

/// The address at which other replicas reach a listener.
pub fn reachable(listener: SocketAddr) -> SocketAddr {
    if !listener.ip().is_unspecified() {
        return listener;
    }
    let in_pod = || {
        // Connecting a UDP socket sends nothing. It only picks the address that leads into the cluster.
        let cluster = (std::env::var("KUBERNETES_SERVICE_HOST").ok()?, 443).to_socket_addrs().ok()?.next()?;
        let socket = std::net::UdpSocket::bind(if cluster.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(cluster).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    SocketAddr::new(in_pod().unwrap_or(Ipv4Addr::LOCALHOST.into()), listener.port())
}

pub async fn listen_to_replica(hub: &Hub, stream: &mut Stream) {
    let (others, number) = (&hub.fleet.others, hub.fleet.next_number());
    while let Ok(message) = frame::receive::<ToHub>(stream, frame::MAX_BYTES).await
        && frame::send(stream, &ToNode::default()).await.is_ok()
    {
        if let Some(mut report) = message.report {
            hub.fleet.merge_absences(std::mem::take(&mut report.absences));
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
) -> Result<Infallible, Error> {
    let hello = Hello { versions: vec![VERSION], replica_key: identity.replica_key.clone(), ..Hello::default() };
    // Replicas reach each other inside the cluster, at addresses that no NO_PROXY could list in advance.
    let mut stream = protocol::dial(&Dialer::direct(), leader, &identity.trust.authorities, None, &hello).await?;
    let (mut own, mut absences) = (fleet.own.subscribe(), fleet.absences.subscribe());
    own.mark_changed();
    loop {
        let has_changed = tokio::select! {
            _ = own.changed() => true,
            _ = absences.changed() => true,
            () = tokio::time::sleep(HEARTBEAT) => false,
        };
        if has_changed {
            own.mark_unchanged();
            absences.mark_unchanged();
        }
        frame::send(&mut stream, &ToHub { report: has_changed.then(|| fleet.report()), ..ToHub::default() }).await?;
        if let Some(refusal) = frame::receive::<ToNode>(&mut stream, frame::MAX_HELLO_BYTES).await?.refusal {
            return Err(refusal.message.into());
        }
        on_answer();
        tokio::time::sleep(REPORT_PAUSE).await;
    }
}
