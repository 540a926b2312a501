//! Calls that the copy cannot answer go to the API server. When that cannot be reached, those that the kubelet
//! needs are answered here. None is replayed: the kubelet sends what still matters once it sees the cluster again.

use std::sync::Arc;

use futures::StreamExt;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use k8s_openapi::{
    api::{
        authentication::v1::{TokenRequest, TokenRequestStatus},
        coordination::v1::Lease,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::{SignedDuration, Timestamp},
};
use serde_json::Value;

use super::{
    body, forward,
    forward::Wait,
    render::Head,
    request::{Call, Target},
    response as reply,
    response::{Answer, Refused, Reply},
    strategic_merge as merge,
};
use crate::{
    edge::{
        node::{Node, overrides::Pin, tokens::Purpose, upstream::NODE_LEASES},
        object::{elements, is_finished},
        resource::{CSI_NODE, SERVICE_ACCOUNT},
    },
    k8s::kind::{EVENT, Kind, LEASE, NODE, POD},
};

static CORE_EVENT: Kind = Kind::new("v1", "Event", "events");
/// What a saved token is said to have left, so that the kubelet keeps asking for a new one.
const STATED_LIFE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Copy)]
enum Duty {
    Token,
    PodStatus,
    NodeStatus,
    Register,
    ReadLease,
    /// Needs no more than its own body back.
    Echo,
    PatchEvent,
}

fn duty(node: &Node, call: &Call, target: &Target) -> Option<Duty> {
    let is_own = target.name.as_ref().is_none_or(|name| *name == node.name);
    let is_own_lease = target.is(&LEASE) && is_own && target.namespace.as_deref() == Some(NODE_LEASES);
    let is_event = target.is(&CORE_EVENT) || target.is(&EVENT);
    Some(match (&call.method, target.subresource.as_deref()) {
        _ if call.query.dry_run || call.query.watch => return None,
        (&Method::POST, Some("token")) if target.is(&SERVICE_ACCOUNT) => Duty::Token,
        (&Method::PATCH, Some("status")) if target.is(&POD) => Duty::PodStatus,
        (&Method::PATCH, Some("status")) if target.is(&NODE) && is_own => Duty::NodeStatus,
        (&Method::POST, None) if target.is(&NODE) => Duty::Register,
        (&Method::GET, None) if is_own_lease && target.name.is_some() => Duty::ReadLease,
        (&Method::POST | &Method::PUT, None) if is_own_lease || is_event || (target.is(&CSI_NODE) && is_own) => {
            Duty::Echo
        }
        (&Method::PATCH, None) if is_event => Duty::PatchEvent,
        _ => return None,
    })
}

pub async fn pass_or_answer(node: &Arc<Node>, call: &Call, target: &Target) -> Answer {
    let duty = duty(node, call, target);
    if let Some(translated) = forward::translated(node, call, target).await?
        && let Some(reply) = pass(node, &translated, target, duty).await
    {
        return Ok(reply);
    }
    let duty = duty.filter(|_| node.store.view().is_whole()).ok_or_else(Refused::unavailable)?;
    let id = target.id();
    // No object of the cluster has this version, so the first write after the outage gets a plain conflict.
    let metadata = ObjectMeta {
        name: target.name.clone(),
        namespace: target.namespace.clone(),
        resource_version: Some("1".into()),
        ..ObjectMeta::default()
    };
    Ok(match duty {
        Duty::Token => saved_token(node, call, target).ok_or_else(Refused::unavailable)?,
        Duty::PodStatus | Duty::NodeStatus => {
            let mut patched = patched(node, call, target)?;
            let pin = Pin { reported: true, ..Pin::of(&patched) };
            let status = patched.get_mut("status").map(Value::take);
            match duty {
                Duty::PodStatus => node.store.pin(&id, |_| Some(Pin { status, ..pin })),
                _ => node.store.edit_overlay(|overlay, _| overlay.node_status = status),
            }
            let mut json = Vec::new();
            node.store.view().get(&id).into_iter().for_each(|served| served.object.write(served.version, &mut json));
            reply::json(StatusCode::OK, reply::whole(json))
        }
        Duty::Register => {
            Refused::new(StatusCode::CONFLICT, "AlreadyExists", format!("nodes \"{}\" already exists", node.name))
                .into_reply()
        }
        Duty::ReadLease => reply::object(StatusCode::OK, &Lease { metadata, spec: None }),
        Duty::PatchEvent => {
            let api_version = if target.is(&EVENT) { &EVENT.api_version } else { &CORE_EVENT.api_version };
            reply::object(StatusCode::OK, &Head { api_version, kind: "Event", metadata })
        }
        Duty::Echo => {
            let status = if call.method == Method::POST { StatusCode::CREATED } else { StatusCode::OK };
            let mut reply = reply::json(status, reply::whole(call.body.clone()));
            let content_type = call.headers.get(header::CONTENT_TYPE).cloned();
            reply.headers_mut().extend(content_type.map(|value| (header::CONTENT_TYPE, value)));
            reply
        }
    })
}

async fn pass(node: &Arc<Node>, call: &Call, target: &Target, duty: Option<Duty>) -> Option<Reply> {
    let answer = match duty {
        Some(Duty::Token | Duty::PodStatus) => forward::fetch(node, call).await?,
        Some(_) => return forward::stream(node, call, Wait::Briefly).await,
        None if call.query.watch => {
            return Some(until_copied(
                node.clone(),
                target.resource(),
                forward::stream(node, call, Wait::Fully).await?,
            ));
        }
        None => return forward::stream(node, call, Wait::Fully).await,
    };
    match duty.filter(|_| answer.status().is_success()) {
        Some(Duty::Token) => {
            purpose(call, target).into_iter().for_each(|purpose| node.tokens.put(&node.store, purpose, answer.body()))
        }
        Some(_) => note_report(node, call, target),
        None => {}
    }
    Some(answer.map(reply::whole))
}

/// Ends a watch at the API server when the copy arrives, so that its client moves over while it still can.
fn until_copied(node: Arc<Node>, resource: String, reply: Reply) -> Reply {
    let copied = async move {
        let _ = node.store.changes().wait_for(|()| node.store.view().resources().contains_key(&resource)).await;
    };
    reply.map(|body| BodyExt::boxed_unsync(StreamBody::new(BodyStream::new(body).take_until(copied))))
}

fn purpose(call: &Call, target: &Target) -> Option<Purpose> {
    Purpose::new(target.id().key(), body::token_spec(&call.body)?)
}

fn saved_token(node: &Node, call: &Call, target: &Target) -> Option<Reply> {
    let purpose = purpose(call, target)?;
    let status = TokenRequestStatus {
        token: node.tokens.get(&purpose)?,
        expiration_timestamp: Time(Timestamp::now().checked_add(STATED_LIFE).ok()?),
    };
    let answer = TokenRequest { spec: purpose.spec(), status: Some(status), ..TokenRequest::default() };
    Some(reply::object(StatusCode::CREATED, &answer))
}

/// The object as it is served, with the request's patch applied.
fn patched(node: &Node, call: &Call, target: &Target) -> Result<Value, Refused> {
    let (id, kind) = (target.id(), if target.is(&POD) { &POD } else { &NODE });
    let served = node.store.view().get(&id).map(|served| served.object.read::<Value>());
    let served = served.filter(|served| *kind == NODE || served["spec"]["nodeName"] == *node.name);
    let mut object = served.ok_or_else(|| Refused::not_found(kind, id.name()))?;
    let uid = object["metadata"]["uid"].clone();
    let unreadable = || Refused::bad_request("the body is not a patch that applies");
    let patch: Value = serde_json::from_slice(&call.body).map_err(|_| unreadable())?;
    match call.header(header::CONTENT_TYPE).split(';').next().unwrap_or_default() {
        "application/strategic-merge-patch+json" => merge::strategic(&mut object, &patch),
        "application/merge-patch+json" => json_patch::merge(&mut object, &patch),
        "application/json-patch+json" => {
            let steps: json_patch::Patch = serde_json::from_value(patch).map_err(|_| unreadable())?;
            json_patch::patch(&mut object, &steps).map_err(|_| unreadable())?;
        }
        _ => return Err(Refused::unavailable()),
    }
    match (&object["metadata"]["uid"], &object["status"]) {
        (patched, _) if *patched != uid => Err(Refused::conflict()),
        (_, Value::Object(_)) => Ok(object),
        _ => Err(unreadable()),
    }
}

/// Follows what the kubelet tells the cluster, for as long as the cluster's endpoints may lag behind it.
fn note_report(node: &Node, call: &Call, target: &Target) {
    let Ok(pod) = patched(node, call, target) else { return };
    let patch: Value = serde_json::from_slice(&call.body).unwrap_or_default();
    let names_readiness = elements(&patch["status"]["conditions"]).any(|condition| condition["type"] == "Ready");
    let (mut pin, in_sync) = (Pin { reported: true, ..Pin::of(&pod) }, *node.in_sync.borrow());
    node.store.pin(&target.id(), |held| {
        let held = held.filter(|held| held.uid == pin.uid);
        if let Some(held) = held {
            // Unless the kubelet says so, "not ready" may be only what the cluster made of the outage.
            pin.ready |= held.ready && !names_readiness && !pin.addresses.is_empty();
            pin.status.clone_from(&held.status);
        }
        // The copy may never hear of it, and a reboot would then run the pod again.
        if is_finished(&pod["status"]) {
            pin.delivered = held.is_none_or(|held| held.status.is_none() || held.delivered);
            pin.status = Some(pod["status"].clone());
        }
        (held.is_some() || pin.status.is_some() || !in_sync).then_some(pin)
    });
}
