//! Connects a caller to the kubelet of an edge node, which cannot be dialled and so is asked to call back.
//!
//! The caller, the node's session and the node's answer may each be on another replica. The ticket travels to the
//! session by way of the leader, which knows every session. The answer goes straight to the caller's replica.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use parking_lot::Mutex;
use ring::{hmac, rand::SystemRandom};
use socket2::{SockRef, TcpKeepalive};
use tokio::{io::copy_bidirectional, sync::oneshot, time::timeout};

use super::Hub;
use crate::{
    edge::protocol::{
        self, AcceptedStream, Hello, HubStream, VERSION,
        stream::{Call, Reply, Request, Ticket},
    },
    hub::identity::Identity,
    k8s::{kind::Kind, request::ApiRequest},
    util::{dialer::Dialer, error::Error},
};

static ACCESS_REVIEW: Kind = Kind::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");
/// Enough for the handshakes of the answer on a satellite link.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(6);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(15);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(3);
const KEEPALIVE_PROBES: u32 = 3;

/// The callers that wait on this replica, by the id of their ticket.
#[derive(Default)]
pub struct WaitingCallers(Mutex<HashMap<Vec<u8>, oneshot::Sender<Box<AcceptedStream>>>>);

/// A stream has no heartbeats, and the API server would reuse one whose node has gone offline.
pub fn detect_dead_link(stream: &AcceptedStream) {
    let keepalive =
        TcpKeepalive::new().with_time(KEEPALIVE_AFTER).with_interval(KEEPALIVE_EVERY).with_retries(KEEPALIVE_PROBES);
    let _ = SockRef::from(stream.get_ref().0).set_tcp_keepalive(&keepalive);
}

/// Asks the API server whether the user may use this node's proxy. The kubelet still checks each request itself.
pub async fn authorize(hub: &Hub, user: Option<UserInfo>, node: &str) -> Result<(), String> {
    let UserInfo { username, groups, uid, extra } =
        user.ok_or("the hub does not accept the tunnel's credential; check its kubeconfig")?;
    let denied = format!("{} may not get nodes/proxy; grant it that right", username.as_deref().unwrap_or_default());
    let attributes = ResourceAttributes {
        verb: Some("get".into()),
        resource: Some("nodes".into()),
        subresource: Some("proxy".into()),
        name: Some(node.into()),
        ..ResourceAttributes::default()
    };
    let resource_attributes = Some(attributes);
    let spec =
        SubjectAccessReviewSpec { user: username, groups, uid, extra, resource_attributes, ..Default::default() };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let ask = async {
        let response = hub.operator.cluster.call(ApiRequest::create(&ACCESS_REVIEW, None, &review)?).await?;
        Ok::<SubjectAccessReview, Error>(serde_json::from_str(&response)?)
    };
    let review = ask.await.map_err(|error| format!("the hub cannot have the tunnel's rights checked: {error}"))?;
    if review.status.is_some_and(|status| status.allowed) { Ok(()) } else { Err(denied) }
}

/// Serves a caller until its stream ends. The error is the reply to send if there is no stream.
pub async fn connect(hub: &Hub, identity: &Identity, caller: &mut AcceptedStream, node: String) -> Result<(), Reply> {
    let id: [u8; 16] = ring::rand::generate(&SystemRandom::new()).map_err(Reply::error)?.expose();
    let mut ticket = Ticket { id: id.into(), replica: hub.server.own_address(), signature: Vec::new() };
    ticket.signature = hmac::sign(&signing_key(identity), &signed_part(&ticket, &node)).as_ref().into();
    let (sender, answer) = oneshot::channel();
    hub.waiting_callers.0.lock().insert(id.into(), sender);
    let call = Call { node: node.clone(), ticket: Some(ticket), is_from_leader: false };
    let outcome = timeout(ANSWER_TIMEOUT, async {
        deliver(hub, identity, call).await?;
        answer.await.map_err(Reply::error)
    });
    let outcome = outcome.await;
    hub.waiting_callers.0.lock().remove(&id[..]);
    let silent = |_| Reply::error(format!("the edge node {node} does not answer; see `moorline status {node}`"));
    let _ = copy_bidirectional(caller, &mut outcome.map_err(silent)??).await;
    Ok(())
}

/// Passes a ticket to the node's session, on whichever replica that is.
pub async fn deliver(hub: &Hub, identity: &Identity, call: Call) -> Result<(), Reply> {
    let (node, ticket) = (&call.node, call.ticket.clone().unwrap_or_default());
    match hub.sessions.takes_calls(node) {
        Some(true) if hub.graph.lock().queue_call(node, ticket) => return Ok(()),
        Some(false) => {
            let message = format!("the edge node {node} has no tunnel yet; upgrade `moorline edge` on it");
            return Err(Reply { is_node_too_old: true, ..Reply::error(message) });
        }
        _ => {}
    }
    let mut outcome = Err(Reply::error(format!("the edge node {node} is offline; see `moorline status {node}`")));
    let (replicas, is_from_leader) = match hub.server.leader_elsewhere(identity) {
        _ if call.is_from_leader => return outcome,
        Some(leader) => (vec![leader.to_string()], false),
        // A node that has just moved has a dead session on one replica and a live one on another.
        None => (hub.sessions.replicas_with(node), true),
    };
    let request = Request::Call(Call { is_from_leader, ..call.clone() });
    for replica in replicas {
        let ask = async { Reply::receive(&mut dial_replica(identity, &replica, "", request.clone()).await?).await };
        let reply = ask.await.unwrap_or_else(|error| {
            Reply::error(format!("the hub cannot reach its replica at {replica} ({error}); try again"))
        });
        outcome = outcome.or(if reply.error.is_empty() { Ok(()) } else { Err(reply) });
    }
    outcome
}

/// Hands a node's connection to the caller that holds the ticket.
pub async fn answer(hub: &Hub, identity: &Identity, mut stream: Box<AcceptedStream>, node: &str, ticket: Ticket) {
    if hmac::verify(&signing_key(identity), &signed_part(&ticket, node), &ticket.signature).is_err() {
        hub.server.refusals.inc();
    } else if ticket.replica == hub.server.own_address() {
        let caller = hub.waiting_callers.0.lock().remove(&ticket.id);
        let _ = caller.map(|caller| caller.send(stream));
    } else {
        let replica = ticket.replica.clone();
        match dial_replica(identity, &replica, node, Request::Answer(ticket)).await {
            Ok(mut onward) => drop(copy_bidirectional(&mut stream, &mut onward).await),
            Err(error) => tracing::warn!(replica, %error, "cannot pass a node's answer on to another replica"),
        }
    }
}

async fn dial_replica(identity: &Identity, replica: &str, node: &str, request: Request) -> Result<HubStream, Error> {
    let hello = Hello {
        versions: vec![VERSION],
        node: node.into(),
        replica_key: identity.replica_key.clone(),
        request: Some(request),
        ..Hello::default()
    };
    protocol::dial(&Dialer::direct(), &replica.parse()?, &identity.trust.authorities, None, &hello).await
}

fn signing_key(identity: &Identity) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &identity.replica_key)
}

/// Each part has its length in front, so that no other ticket or node gives the same bytes.
fn signed_part(ticket: &Ticket, node: &str) -> Vec<u8> {
    let parts = [&ticket.id, ticket.replica.as_bytes(), node.as_bytes()];
    parts.into_iter().flat_map(|part| [&(part.len() as u64).to_be_bytes(), part].concat()).collect()
}
