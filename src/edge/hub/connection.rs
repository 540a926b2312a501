//! Finds out who is calling, before anything costly is done for them.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::server::TlsStream;

use super::{Hub, identity::Identity, replicas, session, session::End};
use crate::{
    daemon::accept::Stranger,
    edge::{
        protocol::{Cause, GREETING_DEADLINE, Hello, Refusal, ToNode, VERSION, frame},
        tls,
    },
};

const LONGEST_SESSION: Duration = Duration::from_secs(30 * 86_400);
/// Shorter than the greeting's, so that the caller is told why.
const REVIEW_DEADLINE: Duration = Duration::from_secs(7);
const FAREWELL_DEADLINE: Duration = Duration::from_secs(2);

pub type Stream = TlsStream<TcpStream>;

enum Caller {
    /// `certified_for` is `None` if the node has shown a token.
    Node {
        hello: Hello,
        certified_for: Option<Duration>,
    },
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
        Ok(Caller::Node { hello, certified_for }) => {
            let end = tokio::select! {
                end = session::run(&hub, &hello, &mut stream) => end,
                cause = credential_ends(&hub, &hello, certified_for) => return hub.fleet.note_absence(&hello.node, cause),
            };
            hub.fleet.note_absence(&hello.node, cause_of(&end, &hello));
            match end {
                End::Refused(refusal) => refusal,
                End::Broken(error) => return tracing::debug!("the session of {} ended: {error}", hello.node),
                End::Goodbye => return,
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

async fn credential_ends(hub: &Hub, hello: &Hello, certified_for: Option<Duration>) -> Cause {
    match certified_for {
        Some(left) if left > LONGEST_SESSION => {
            tokio::time::sleep(LONGEST_SESSION).await;
            return Cause::Unknown;
        }
        Some(left) => tokio::time::sleep(left).await,
        None => hub.token_reviews.until_invalid(&hub.operator.cluster, &hello.token, &hello.node).await,
    }
    Cause::Credential
}

fn cause_of(end: &End, hello: &Hello) -> Cause {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof};
    match end {
        End::Goodbye => Cause::Stopped,
        End::Refused(refusal) => refusal.cause(),
        End::Broken(error) => match error.kind() {
            // The first release says no goodbye. But a dead link closes nothing, and a process that ends does.
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe if hello.revision == 0 => Cause::Stopped,
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | InvalidData => Cause::Closed,
            _ => Cause::Silent,
        },
    }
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
            let Ok(left) = u64::try_from(expiry - Timestamp::now().as_second()) else {
                hub.fleet.note_absence(&name, Cause::Credential);
                return Err(Refusal::because(Cause::Credential, "this certificate has expired; renew the kubelet's"));
            };
            Some((name, Some(Duration::from_secs(left))))
        }
        None if hello.token.is_empty() => None,
        None => review(hub, &hello.token).await?.map(|name| (name, None)),
    };
    match node {
        Some((name, certified_for)) if name == hello.node => Ok(Caller::Node { hello, certified_for }),
        Some((name, _)) => {
            hub.fleet.note_absence(&name, Cause::Credential);
            Err(Refusal::because(
                Cause::Credential,
                format!("this credential is that of the node {name}; mend --node-name"),
            ))
        }
        None => Err(Refusal::because(
            Cause::Credential,
            "this is not a node's credential; pass the kubelet's own kubeconfig",
        )),
    }
}

async fn review(hub: &Hub, token: &str) -> Result<Option<String>, Refusal> {
    match tokio::time::timeout(REVIEW_DEADLINE, hub.token_reviews.node_of(&hub.operator.cluster, token)).await {
        Ok(Ok(node)) => return Ok(node),
        Ok(Err(error)) => tracing::debug!("cannot review a token: {error}"),
        Err(_) => tracing::debug!("the review of a token took too long"),
    }
    Err(Refusal::because(Cause::HubNotReady, "the hub cannot have the token checked now"))
}
