//! Authenticates a new connection before any costly work is done for it, then serves it as a session or a stream.

use std::{io, sync::Arc, time::Duration};

use k8s_openapi::{api::authentication::v1::UserInfo, jiff::Timestamp};
use tokio::{
    io::AsyncWriteExt,
    time::{timeout, timeout_at},
};

use super::{
    Hub, calls, reads, replicas,
    session::{self, SessionEnd},
};
use crate::{
    edge::protocol::{
        AcceptedStream, Cause, Hello, Refusal, ToNode, VERSION, frame,
        stream::{Reply, Request},
    },
    hub::{Connection, identity::Identity, tls},
};

const MAX_SESSION_AGE: Duration = Duration::from_secs(30 * 86_400);
/// Shorter than the connection's deadline, so that there is time to tell the node why it is refused.
const TOKEN_REVIEW_TIMEOUT: Duration = Duration::from_secs(7);
const SEND_REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

enum Client {
    Node(Credential),
    /// Someone who asks for a stream to a kubelet, and has the right to.
    Caller,
    Replica,
}

enum Credential {
    Certificate { valid_for: Duration },
    Token,
}

pub async fn serve(hub: Arc<Hub>, connection: Connection) {
    let Connection { mut stream, peer, identity, deadline, unauthenticated } = connection;
    let Ok(Some((mut hello, client))) = timeout_at(deadline, Box::pin(read_hello(&hub, &identity, &mut stream))).await
    else {
        hub.server.refusals.inc();
        return;
    };
    if client.is_ok() {
        drop(unauthenticated);
    }
    if let Some(request) = hello.request.take() {
        return Box::pin(serve_stream(&hub, &identity, stream, client, &hello.node, request)).await;
    }
    let refusal = match client {
        Err(refusal) => refusal,
        Ok(Client::Caller) => return,
        Ok(Client::Replica) => return replicas::receive_reports(&hub, &mut stream).await,
        Ok(Client::Node(credential)) => {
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

async fn serve_stream(
    hub: &Hub,
    identity: &Identity,
    mut stream: Box<AcceptedStream>,
    client: Result<Client, Refusal>,
    node: &str,
    request: Request,
) {
    calls::detect_dead_link(&stream);
    let reply = match (client, request) {
        (Ok(Client::Node(_) | Client::Replica), Request::Answer(ticket)) => {
            return calls::answer(hub, identity, stream, node, ticket).await;
        }
        // The node would pass a reply on to its kubelet.
        (_, Request::Answer(_)) => return,
        (Ok(Client::Caller), Request::Call(call)) => calls::connect(hub, identity, &mut stream, call.node).await.err(),
        (Ok(Client::Replica), Request::Call(call)) => {
            Some(calls::deliver(hub, identity, call).await.err().unwrap_or_default())
        }
        (Ok(Client::Node(_)), Request::Read(read)) => reads::serve(hub, &mut stream, node, read).await.err(),
        (Ok(_), _) => None,
        (Err(refusal), _) => {
            hub.server.refusals.inc();
            Some(Reply::error(refusal.message))
        }
    };
    let finish = async {
        if let Some(reply) = reply {
            frame::send(&mut stream, &reply).await?;
        }
        stream.shutdown().await
    };
    let _ = timeout(SEND_REFUSAL_TIMEOUT, finish).await;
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
async fn read_hello(
    hub: &Hub,
    identity: &Identity,
    stream: &mut AcceptedStream,
) -> Option<(Hello, Result<Client, Refusal>)> {
    let hello: Hello = frame::receive(stream, frame::MAX_HELLO_BYTES).await.ok()?;
    let certified = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(tls::user_in);
    let client = authenticate(hub, identity, &hello, certified.map(|(user, validity)| (user, validity.end))).await;
    Some((hello, client))
}

/// `certified` is the user that the client certificate names, and the second at which the certificate expires.
async fn authenticate(
    hub: &Hub,
    identity: &Identity,
    hello: &Hello,
    certified: Option<(UserInfo, i64)>,
) -> Result<Client, Refusal> {
    if !hello.versions.contains(&VERSION) {
        return Err(Refusal::new(format!("this hub speaks version {VERSION} of the protocol; upgrade the operator")));
    }
    if tls::same_secret(&hello.replica_key, &identity.replica_key) {
        return Ok(Client::Replica);
    }
    let (user, credential) = match certified {
        Some((user, expiry)) => {
            let Ok(seconds_left) = u64::try_from(expiry - Timestamp::now().as_second()) else {
                if let Some(node) = tls::node_of(&user) {
                    hub.sessions.record_absence(&node, Cause::CertificateExpired);
                }
                return Err(Refusal::because(Cause::Credential, "this certificate has expired; renew it"));
            };
            (Some(user), Credential::Certificate { valid_for: Duration::from_secs(seconds_left) })
        }
        None => (user_of_token(hub, &hello.token).await?, Credential::Token),
    };
    if let Some(Request::Call(call)) = &hello.request {
        return calls::authorize(hub, user, &call.node).await.map(|()| Client::Caller).map_err(Refusal::new);
    }
    let not_a_node = "this is not a node's credential; pass the kubelet's own kubeconfig";
    let node = user.as_ref().and_then(tls::node_of).ok_or_else(|| Refusal::because(Cause::Credential, not_a_node))?;
    if node != hello.node {
        hub.sessions.record_absence(&node, Cause::Credential);
        let message = format!("this credential is that of the node {node}; fix --node-name");
        return Err(Refusal::because(Cause::Credential, message));
    }
    Ok(Client::Node(credential))
}

async fn user_of_token(hub: &Hub, token: &str) -> Result<Option<UserInfo>, Refusal> {
    if token.is_empty() {
        return Ok(None);
    }
    match timeout(TOKEN_REVIEW_TIMEOUT, hub.token_reviewer.user_of(&hub.operator.cluster, token)).await {
        Ok(Ok(user)) => return Ok(user),
        Ok(Err(error)) => tracing::debug!(%error, "a TokenReview failed"),
        Err(_) => tracing::debug!("a TokenReview timed out"),
    }
    Err(Refusal::because(Cause::HubNotReady, "the hub cannot have the token checked now"))
}
