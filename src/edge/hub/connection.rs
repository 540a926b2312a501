//! Authenticates a new connection before any costly work is done for it, then serves it as a node or as a replica.

use std::{io, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{
    io::AsyncWriteExt,
    time::{timeout, timeout_at},
};

use super::{
    Hub, replicas,
    session::{self, SessionEnd},
};
use crate::{
    edge::protocol::{AcceptedStream, Cause, Hello, Refusal, ToNode, VERSION, frame},
    hub::{Connection, identity::Identity, tls},
};

const MAX_SESSION_AGE: Duration = Duration::from_secs(30 * 86_400);
/// Shorter than the connection's deadline, so that there is time to tell the node why it is refused.
const TOKEN_REVIEW_TIMEOUT: Duration = Duration::from_secs(7);
const SEND_REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

enum Client {
    Node(Hello, Credential),
    Replica,
}

enum Credential {
    Certificate { valid_for: Duration },
    Token,
}

pub async fn serve(hub: Arc<Hub>, connection: Connection) {
    let Connection { mut stream, peer, identity, deadline, unauthenticated } = connection;
    let Ok(Some(client)) = timeout_at(deadline, Box::pin(read_hello(&hub, &identity, &mut stream))).await else {
        hub.server.refusals.inc();
        return;
    };
    if client.is_ok() {
        drop(unauthenticated);
    }
    let refusal = match client {
        Err(refusal) => refusal,
        Ok(Client::Replica) => return replicas::receive_reports(&hub, &mut stream).await,
        Ok(Client::Node(hello, credential)) => {
            let end = tokio::select! {
                end = session::run(&hub, &hello, &mut stream) => end,
                cause = credential_expiry(&hub, &hello, credential) => {
                    return hub.sessions.record_absence(&hello.node, cause);
                }
            };
            hub.sessions.record_absence(&hello.node, cause_of(&end, &hello));
            match end {
                SessionEnd::Refused(refusal) => refusal,
                SessionEnd::Broken(error) => return tracing::debug!(node = hello.node, %error, "the session ended"),
                SessionEnd::Goodbye => return,
            }
        }
    };
    hub.server.refusals.inc();
    tracing::debug!(%peer, reason = refusal.message, "refused a connection");
    let send_refusal = async {
        frame::send(&mut stream, &ToNode { refusal: Some(refusal), ..ToNode::default() }).await?;
        stream.shutdown().await
    };
    let _ = timeout(SEND_REFUSAL_TIMEOUT, send_refusal).await;
}

/// Waits until the node must authenticate again.
async fn credential_expiry(hub: &Hub, hello: &Hello, credential: Credential) -> Cause {
    match credential {
        Credential::Certificate { valid_for } if valid_for > MAX_SESSION_AGE => {
            tokio::time::sleep(MAX_SESSION_AGE).await;
            return Cause::Unknown;
        }
        Credential::Certificate { valid_for } => tokio::time::sleep(valid_for).await,
        Credential::Token => hub.token_reviewer.until_invalid(&hub.operator.cluster, &hello.token, &hello.node).await,
    }
    Cause::Credential
}

fn cause_of(end: &SessionEnd, hello: &Hello) -> Cause {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof};
    match end {
        SessionEnd::Goodbye => Cause::Stopped,
        SessionEnd::Refused(refusal) => refusal.cause(),
        SessionEnd::Broken(error) => match error.kind() {
            // Release 0.1 sends no goodbye. A dead link closes no connection, so its process must have ended.
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe if hello.revision == 0 => Cause::Stopped,
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | InvalidData => Cause::Closed,
            _ => Cause::Silent,
        },
    }
}

/// `None` if the client did not get as far as a valid Hello.
async fn read_hello(hub: &Hub, identity: &Identity, stream: &mut AcceptedStream) -> Option<Result<Client, Refusal>> {
    let hello: Hello = frame::receive(stream, frame::MAX_HELLO_BYTES).await.ok()?;
    let certified = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(tls::node_in);
    Some(authenticate(hub, identity, hello, certified).await)
}

/// `certified` is the node that the client certificate names, and the second at which the certificate expires.
async fn authenticate(
    hub: &Hub,
    identity: &Identity,
    hello: Hello,
    certified: Option<(String, i64)>,
) -> Result<Client, Refusal> {
    if !hello.versions.contains(&VERSION) {
        return Err(Refusal::new(format!("this hub speaks version {VERSION} of the protocol; upgrade the operator")));
    }
    if tls::same_secret(&hello.replica_key, &identity.replica_key) {
        return Ok(Client::Replica);
    }
    let (node, credential) = match certified {
        Some((node, expiry)) => {
            let Ok(seconds_left) = u64::try_from(expiry - Timestamp::now().as_second()) else {
                hub.sessions.record_absence(&node, Cause::Credential);
                return Err(Refusal::because(Cause::Credential, "this certificate has expired; renew the kubelet's"));
            };
            (node, Credential::Certificate { valid_for: Duration::from_secs(seconds_left) })
        }
        None => {
            let not_a_node = "this is not a node's credential; pass the kubelet's own kubeconfig";
            let node = node_of_token(hub, &hello.token).await?;
            (node.ok_or_else(|| Refusal::because(Cause::Credential, not_a_node))?, Credential::Token)
        }
    };
    if node != hello.node {
        hub.sessions.record_absence(&node, Cause::Credential);
        let message = format!("this credential is that of the node {node}; fix --node-name");
        return Err(Refusal::because(Cause::Credential, message));
    }
    Ok(Client::Node(hello, credential))
}

async fn node_of_token(hub: &Hub, token: &str) -> Result<Option<String>, Refusal> {
    if token.is_empty() {
        return Ok(None);
    }
    match timeout(TOKEN_REVIEW_TIMEOUT, hub.token_reviewer.node_of(&hub.operator.cluster, token)).await {
        Ok(Ok(node)) => return Ok(node),
        Ok(Err(error)) => tracing::debug!(%error, "a TokenReview failed"),
        Err(_) => tracing::debug!("a TokenReview timed out"),
    }
    Err(Refusal::because(Cause::HubNotReady, "the hub cannot have the token checked now"))
}
