//! Finds out who is calling, before anything costly is done for them.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use http::Method;
use k8s_openapi::{
    api::authentication::v1::{TokenReview, TokenReviewSpec},
    jiff::Timestamp,
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::server::TlsStream;

use super::{Hub, identity::Identity, replicas, session};
use crate::{
    edge::{
        protocol::{GREETING_DEADLINE, Hello, Refusal, ToNode, VERSION, frame},
        tls,
    },
    runtime::{accept::Stranger, cluster::Call, error::ApiError, kind::Kind},
};

static TOKEN_REVIEW: Kind = Kind::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
/// A token can be revoked, so its session ends after this long, and the node shows it again.
const TOKEN_SESSION: Duration = Duration::from_secs(3600);
const LONGEST_SESSION: Duration = Duration::from_secs(30 * 86_400);
const FAREWELL_DEADLINE: Duration = Duration::from_secs(2);

pub type Stream = TlsStream<TcpStream>;

enum Caller {
    Node { name: String, trusted_for: Duration },
    Replica,
}

pub async fn serve(hub: Arc<Hub>, stream: TcpStream, peer: SocketAddr, stranger: Stranger) {
    hub.needed.send_if_modified(|needed| !std::mem::replace(needed, true));
    let Ok(Some((mut stream, caller))) = tokio::time::timeout(GREETING_DEADLINE, Box::pin(greet(&hub, stream))).await
    else {
        hub.meters.refusals.inc();
        return;
    };
    let _unless_admitted = caller.is_err().then_some(stranger);
    let refusal = match caller {
        Ok(Caller::Replica) => return replicas::listen_to_replica(&hub, &mut stream).await,
        Ok(Caller::Node { name, trusted_for }) => {
            match tokio::time::timeout(trusted_for, session::run(&hub, &name, &mut stream)).await {
                Ok(session::End::Refused(refusal)) => refusal,
                Ok(session::End::Broken(error)) => return tracing::debug!("the session of {name} ended: {error}"),
                Err(_) => return,
            }
        }
        Err(refusal) => refusal,
    };
    hub.meters.refusals.inc();
    tracing::debug!("refused {peer}: {}", refusal.message);
    let farewell = async {
        frame::send(&mut stream, &ToNode { refusal: Some(refusal), ..ToNode::default() }).await?;
        stream.shutdown().await
    };
    let _ = tokio::time::timeout(FAREWELL_DEADLINE, farewell).await;
}

async fn greet(hub: &Hub, stream: TcpStream) -> Option<(Stream, Result<Caller, Refusal>)> {
    let identity = hub.identity.subscribe().wait_for(Option::is_some).await.ok()?.clone()?;
    let mut stream = identity.acceptor.accept(stream).await.ok()?;
    let hello: Hello = frame::receive(&mut stream, frame::MAX_HELLO_BYTES).await.ok()?;
    let certified = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(tls::node_in);
    let caller = identify(hub, &identity, hello, certified).await;
    Some((stream, caller))
}

async fn identify(
    hub: &Hub,
    identity: &Identity,
    hello: Hello,
    certified: Option<(String, i64)>,
) -> Result<Caller, Refusal> {
    if !hello.versions.contains(&VERSION) {
        return Err(Refusal::new(format!("this hub speaks version {VERSION} of the stream; upgrade the operator")));
    }
    if tls::same_secret(&hello.replica_key, &identity.replica_key) {
        return Ok(Caller::Replica);
    }
    let node = match certified {
        Some((name, expiry)) => {
            let left = u64::try_from(expiry - Timestamp::now().as_second()).unwrap_or(0);
            Some((name, Duration::from_secs(left).min(LONGEST_SESSION)))
        }
        None if hello.token.is_empty() => None,
        None => match review(hub, hello.token).await {
            Ok(name) => name.map(|name| (name, TOKEN_SESSION)),
            Err(error) => {
                tracing::debug!("cannot review a token: {error}");
                return Err(Refusal::new("the hub cannot have the token checked now"));
            }
        },
    };
    match node {
        Some((name, trusted_for)) if name == hello.node => Ok(Caller::Node { name, trusted_for }),
        Some((name, _)) => Err(Refusal::new(format!("this credential is that of the node {name}; mend --node-name"))),
        None => Err(Refusal::new("this is not a node's credential; pass the kubelet's own kubeconfig")),
    }
}

/// A review stores nothing, so every replica may ask for one.
async fn review(hub: &Hub, token: String) -> Result<Option<String>, ApiError> {
    let _turn = hub.token_reviews.acquire().await;
    let review = TokenReview { spec: TokenReviewSpec { token: token.into(), audiences: None }, ..Default::default() };
    let call = Call::with_body(&TOKEN_REVIEW, Method::POST, TOKEN_REVIEW.collection_path(None), &review)?;
    let answer: TokenReview = serde_json::from_str(&hub.operator.cluster.call(call).await?)?;
    let user = answer.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
    Ok(user.and_then(|user| tls::node_of(&user.username?, user.groups?.iter().map(String::as_str))))
}
