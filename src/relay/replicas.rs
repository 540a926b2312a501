//! A replica's link to the leader's relay, over which nodes on different replicas reach each other.

use std::{convert::Infallible, sync::Arc, time::Duration};

use super::{client, protocol::Frame, server::Relay, switch::Peer};
use crate::{
    daemon::health::Problem,
    hub::{HubServer, identity::Identity},
    operator::Operator,
    settings::HubUrl,
    util::{dialer::Dialer, error::Error, jitter::jittered},
};

const PING_INTERVAL: Duration = Duration::from_secs(3);
const SILENCE: Duration = Duration::from_secs(10);
const REDIAL_DELAY: Duration = Duration::from_secs(1);
/// A few failures are normal during a change of leader.
const FAILURES_PER_WARNING: u64 = 30;

pub async fn link_to_leader(relay: Arc<Relay>, hub: Arc<HubServer>, operator: Operator) {
    let (mut identities, mut problem) = (hub.identity.subscribe(), operator.health.problem());
    let destination = |identity: &Option<Arc<Identity>>| {
        identity.as_ref().map(|identity| (identity.leader.clone(), identity.trust.authorities.clone()))
    };
    loop {
        let identity = identities.borrow_and_update().clone();
        let (current, link) = (destination(&identity), async {
            match identity.as_deref() {
                Some(identity) if let Some(leader) = hub.leader_elsewhere(identity) => {
                    link_with_retries(&relay, identity, leader, &mut problem).await;
                }
                _ => std::future::pending().await,
            }
        });
        tokio::select! {
            () = link => {}
            // The identity is also rebuilt for changes that do not concern this link.
            _ = identities.wait_for(|identity| destination(identity) != current) => {}
        }
        problem.set(None);
    }
}

async fn link_with_retries(relay: &Relay, identity: &Identity, leader: &HubUrl, problem: &mut Problem) {
    for failures in 1.. {
        let Err(error) = link(relay, identity, leader, problem).await;
        if failures % FAILURES_PER_WARNING == 0 {
            problem.set(Some(format!(
                "cannot reach the leader's relay at {leader} ({error}), so this replica's agents reach no others \
                 through the hub; let the replicas reach each other on the hub's port"
            )));
        }
        tokio::time::sleep(jittered(REDIAL_DELAY)).await;
    }
}

async fn link(relay: &Relay, identity: &Identity, leader: &HubUrl, problem: &mut Problem) -> Result<Infallible, Error> {
    // No proxy: replicas reach each other at pod addresses, which NO_PROXY could not list in advance.
    let credential = client::Credential::Replica(&identity.replica_key);
    let session = client::connect(&Dialer::direct(), leader, &identity.trust.authorities, credential).await?;
    problem.set(None);
    let attached = relay.attach(Peer::Leader);
    let ping = async {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            attached.outbox.push(Frame::Ping);
        }
    };
    tokio::select! {
        result = attached.pump(session.stream, session.reader, SILENCE) => result?,
        () = ping => {}
    }
    Err("the link fell too far behind".into())
}
