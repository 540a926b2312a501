//! Each replica reports its sessions over a connection to the leader's hub. So sessions cause no write to the
//! cluster, and a dead replica's sessions disappear with its connection.

use std::{convert::Infallible, time::Duration};

use super::Hub;
use crate::{
    daemon::health::Problem,
    edge::protocol::{self, AcceptedStream, HEARTBEAT, Hello, ToHub, ToNode, VERSION, frame},
    hub::identity::Identity,
    settings::HubUrl,
    util::{dialer::Dialer, error::Error, jitter::jittered},
};

const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);
const REDIAL_DELAY: Duration = Duration::from_secs(2);
/// A few failures are normal during a change of leader.
const FAILURES_PER_WARNING: u64 = 16;

/// The leader's side.
pub async fn receive_reports(hub: &Hub, stream: &mut AcceptedStream) {
    let (sessions, id) = (&hub.sessions, hub.sessions.next_id());
    while let Ok(message) = frame::receive::<ToHub>(stream, frame::MAX_BYTES).await
        && frame::send(stream, &ToNode::default()).await.is_ok()
    {
        if let Some(mut report) = message.report {
            sessions.merge_absences(std::mem::take(&mut report.absences));
            sessions.remote.send_modify(|remote| _ = remote.insert(id, report));
        }
    }
    sessions.remote.send_modify(|remote| _ = remote.remove(&id));
}

/// The other replicas' side. The leader's address is part of the identity, so a new identity starts it over.
pub async fn report_to_leader(hub: &Hub) {
    let (mut identities, mut problem) = (hub.server.identity.subscribe(), hub.operator.health.problem());
    loop {
        let identity = identities.borrow_and_update().clone();
        let report = async {
            match identity.as_deref() {
                Some(identity) if let Some(leader) = hub.server.leader_elsewhere(identity) => {
                    report_with_retries(hub, identity, leader, &mut problem).await;
                }
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            () = report => {}
            _ = identities.changed() => problem.set(None),
        }
    }
}

async fn report_with_retries(hub: &Hub, identity: &Identity, leader: &HubUrl, problem: &mut Problem) {
    for failures in 1.. {
        let Err(error) = send_reports(hub, identity, leader, problem).await;
        if failures % FAILURES_PER_WARNING == 0 {
            problem.set(Some(format!(
                "cannot report to the leader at {leader} ({error}), so EdgeSyncs do not count this replica's nodes; \
                 let the replicas reach each other on the hub's port"
            )));
        }
        tokio::time::sleep(jittered(REDIAL_DELAY)).await;
    }
}

async fn send_reports(
    hub: &Hub,
    identity: &Identity,
    leader: &HubUrl,
    problem: &mut Problem,
) -> Result<Infallible, Error> {
    let hello = Hello { versions: vec![VERSION], replica_key: identity.replica_key.clone(), ..Hello::default() };
    // No proxy: replicas reach each other at pod addresses, which NO_PROXY could not list in advance.
    let mut stream = protocol::dial(&Dialer::direct(), leader, &identity.trust.authorities, None, &hello).await?;
    let sessions = &hub.sessions;
    let (mut local, mut absences) = (sessions.local.subscribe(), sessions.absences.subscribe());
    local.mark_changed();
    loop {
        let has_changed = tokio::select! {
            _ = local.changed() => true,
            _ = absences.changed() => true,
            () = tokio::time::sleep(HEARTBEAT) => false,
        };
        if has_changed {
            local.mark_unchanged();
            absences.mark_unchanged();
        }
        let report = has_changed.then(|| sessions.report(hub.server.own_address()));
        frame::send(&mut stream, &ToHub { report, ..ToHub::default() }).await?;
        if let Some(refusal) = frame::receive::<ToNode>(&mut stream, frame::MAX_HELLO_BYTES).await?.refusal {
            return Err(refusal.message.into());
        }
        problem.set(None);
        tokio::time::sleep(MIN_REPORT_INTERVAL).await;
    }
}
