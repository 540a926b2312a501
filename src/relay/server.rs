//! The relay in each operator replica: admits nodes by their key, and serves their connections.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use ring::hmac;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    runtime,
    time::{timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    keys::{Keys, LeaseState},
    outbox::{NODE_BYTES, Outbox, REPLICA_BYTES, Total},
    protocol::{self, Frame, Reader, SILENCE},
    replicas,
    switch::{Outcome, Peer, Switch},
};
use crate::{
    daemon::metrics::{Labels, Metrics},
    hub::{AcceptedStream, Connection, HubServer, Service, identity::Identity, tls},
    k8s::{
        cache::{Cache, Scope, Subscription},
        key::ObjectKey,
        kind,
        view::{Node, SubnetLease},
    },
    operator::Operator,
    wellknown::wireguard::{PrivateKey, PublicKey},
};

/// Half of the hub's connections, so that the other half is left for edge sync.
const MAX_NODES: usize = 16_384;
/// Keeps the kernel from holding a second, far longer queue behind the outbox.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 128 << 10;

pub(super) struct Relay {
    state: Mutex<State>,
    total: Total,
    metrics: RelayMetrics,
}

#[derive(Default)]
struct State {
    is_enabled: bool,
    keys: Keys,
    switch: Switch,
}

struct RelayMetrics {
    clients: Gauge,
    forwarded_bytes: Counter,
    dropped: Family<Labels<1>, Counter>,
}

#[derive(Debug, PartialEq)]
enum Client {
    Node(PublicKey),
    Replica,
}

/// Does nothing until the settings call for the relay.
pub async fn run(operator: Operator, hub: Arc<HubServer>) {
    let mut settings = operator.settings.clone();
    let _ = settings.wait_for(|settings| settings.uses_hub_relay()).await;
    hub.activate();
    // With a thread of its own, the relay takes at most one core, and never delays edge sync, DNS or a controller.
    let built = runtime::Builder::new_multi_thread().worker_threads(1).thread_name("relay").enable_all().build();
    let runtime = match built {
        Ok(runtime) => &*Box::leak(Box::new(runtime)),
        Err(error) => return tracing::error!(%error, "cannot start the relay's thread"),
    };
    let relay = Arc::new(Relay::new(&operator.metrics));
    let _subscriptions = relay.follow_keys(&operator).await;
    let _link = AbortOnDropHandle::new(runtime.spawn(replicas::link_to_leader(relay.clone(), hub.clone(), operator)));

    relay.set_enabled(true);
    let (for_handler, refusals) = (relay.clone(), hub.refusals.clone());
    hub.handle(Service::Relay, move |connection| {
        let task = AbortOnDropHandle::new(runtime.spawn(for_handler.clone().serve(connection, refusals.clone())));
        async { _ = task.await }
    });
    loop {
        relay.set_enabled(settings.borrow_and_update().uses_hub_relay());
        if settings.changed().await.is_err() {
            return;
        }
    }
}

impl Relay {
    fn new(registry: &Metrics) -> Self {
        let metrics = RelayMetrics {
            clients: registry.register("relay_clients", "Agents connected to this replica's relay", Gauge::default()),
            forwarded_bytes: registry.register("relay_forwarded_bytes", "Bytes of relayed packets", Counter::default()),
            dropped: registry.register("relay_dropped_packets", "Packets that the relay dropped", Family::default()),
        };
        for outcome in [Outcome::QueueFull, Outcome::NotConnected] {
            metrics.dropped.get_or_create(&[("reason", outcome.into())]).inc_by(0);
        }
        Self { state: Mutex::default(), total: Total::default(), metrics }
    }

    fn set_enabled(&self, is_enabled: bool) {
        let mut state = self.state.lock();
        state.is_enabled = is_enabled;
        if !is_enabled {
            state.switch.close_all_local();
        }
    }

    /// Shares the subnet controllers' caches. Returns once the keys are known.
    async fn follow_keys(self: &Arc<Self>, operator: &Operator) -> [Subscription; 2] {
        let nodes: Cache<Node> = operator.cache_factory.cache(Scope::all(&kind::NODE));
        let leases: Cache<SubnetLease> = operator.cache_factory.cache(Scope::all(&kind::SUBNET_LEASE));
        tokio::join!(nodes.synced(), leases.synced_or_crd_missing());
        // Either watch may lag behind the other, so each change is judged by what both caches hold.
        let update = {
            let (relay, nodes, leases) = (self.clone(), nodes.clone(), leases.clone());
            move |key: &ObjectKey| {
                let mut state = relay.state.lock();
                let lease = match nodes.get(key) {
                    Some(_) => LeaseState::of(leases.get(key).as_deref()),
                    None => LeaseState::Refused,
                };
                if let Some(revoked) = state.keys.set(&key.name, lease) {
                    state.switch.close_local(revoked);
                }
            }
        };
        let for_leases = update.clone();
        [nodes.subscribe(move |change| update(change.key)), leases.subscribe(move |change| for_leases(change.key))]
    }

    async fn serve(self: Arc<Self>, connection: Connection, refusals: Counter) {
        let Connection { mut stream, peer: address, identity, deadline, unauthenticated } = connection;
        let mut reader = Reader::default();
        let client = timeout_at(deadline, Box::pin(authenticate(&mut stream, &mut reader, &identity))).await;
        let attached = match client.ok().flatten().ok_or("this is no proof of a key").and_then(|who| self.admit(who)) {
            Ok(attached) => attached,
            Err(refusal) => {
                refusals.inc();
                tracing::debug!(%address, refusal, "the relay refused a connection");
                let _ = timeout_at(deadline, Frame::Refusal(refusal).send(&mut stream)).await;
                return;
            }
        };
        drop(unauthenticated);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(stream.get_ref().0).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
        let serve = async {
            Frame::Welcome(address.ip()).send(&mut stream).await?;
            attached.pump(stream, reader, SILENCE).await
        };
        if let Err(error) = serve.await {
            tracing::debug!(%address, %error, "a connection to the relay ended");
        }
    }

    /// The key is checked and the node attached under one lock, so that no revocation can fall between the two.
    fn admit(&self, client: Client) -> Result<Attached<'_>, &'static str> {
        let mut state = self.state.lock();
        let peer = match client {
            Client::Replica => Peer::Follower,
            _ if !state.is_enabled => return Err("the relay is switched off"),
            Client::Node(key) if !state.keys.accepts(&key) => return Err("this key is in no Ready SubnetLease"),
            _ if state.switch.local_count() >= MAX_NODES => return Err("this replica is full; run more replicas"),
            Client::Node(key) => Peer::Node(key.id()),
        };
        Ok(self.attach_locked(&mut state, peer))
    }

    pub(super) fn attach(&self, peer: Peer) -> Attached<'_> {
        self.attach_locked(&mut self.state.lock(), peer)
    }

    fn attach_locked(&self, state: &mut State, peer: Peer) -> Attached<'_> {
        let outbox = match peer {
            Peer::Node(_) => Outbox::new(NODE_BYTES, self.total.clone()),
            Peer::Follower | Peer::Leader => Outbox::new(REPLICA_BYTES, Total::default()),
        };
        state.switch.attach(peer, &outbox);
        self.metrics.clients.set(state.switch.local_count() as i64);
        Attached { relay: self, peer, outbox }
    }
}

/// `None` unless the client proves that it holds a private key, or the replicas' secret.
async fn authenticate(stream: &mut AcceptedStream, reader: &mut Reader, identity: &Identity) -> Option<Client> {
    let challenge = PrivateKey::generate()?;
    Frame::Challenge(challenge.public).send(stream).await.ok()?;
    match reader.receive(stream).await.ok()? {
        Frame::ReplicaHello(secret) => tls::same_secret(secret, &identity.replica_key).then_some(Client::Replica),
        Frame::NodeHello { key, proof } => {
            let (hmac_key, message) = protocol::proof_inputs(&challenge, &key, stream.get_ref().1)?;
            hmac::verify(&hmac_key, &message, proof).is_ok().then_some(Client::Node(key))
        }
        _ => None,
    }
}

/// A connection's place in the switch, which it keeps until this is dropped.
pub(super) struct Attached<'a> {
    relay: &'a Relay,
    peer: Peer,
    pub outbox: Arc<Outbox>,
}

impl Attached<'_> {
    /// Moves frames in both directions, until the connection ends or has been silent for `silence`.
    pub async fn pump(
        &self,
        stream: impl AsyncRead + AsyncWrite,
        mut reader: Reader,
        silence: Duration,
    ) -> io::Result<()> {
        let (mut input, mut output) = tokio::io::split(stream);
        let read = async {
            loop {
                timeout(silence, reader.fill(&mut input)).await??;
                self.forward(&mut reader)?;
                // Lets the receivers write, before a fast sender overflows their outboxes.
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            result = read => result,
            result = self.outbox.write_to(&mut output) => result,
        }
    }

    fn forward(&self, reader: &mut Reader) -> io::Result<()> {
        let (mut state, metrics) = (self.relay.state.lock(), &self.relay.metrics);
        while let Some(frame) = reader.next()? {
            match (state.switch.handle(self.peer, &self.outbox, frame), frame) {
                (Some(Outcome::Forwarded), Frame::Packet { packet, .. }) => {
                    metrics.forwarded_bytes.inc_by(packet.len() as u64);
                }
                (Some(dropped), _) => _ = metrics.dropped.get_or_create(&[("reason", dropped.into())]).inc(),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        let switch = &mut self.relay.state.lock().switch;
        switch.detach(self.peer, &self.outbox);
        self.relay.metrics.clients.set(switch.local_count() as i64);
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{ByteString, api::core::v1::Secret};
    use tokio::net::TcpListener;

    use super::*;
    use crate::{
        relay::client::{self, Credential},
        settings::Settings,
        util::dialer::Dialer,
    };

    /// Runs a real handshake on loopback, and returns whom the hub takes the client for.
    async fn recognised(identity: &Identity, credential: Credential<'_>) -> Option<Client> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, dialer) = (listener.local_addr().unwrap().to_string().parse().unwrap(), Dialer::direct());
        let serve = async {
            let mut stream = identity.acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            authenticate(&mut stream, &mut Reader::default(), identity).await
        };
        tokio::join!(serve, client::connect(&dialer, &url, &identity.trust.authorities, credential)).0
    }

    #[tokio::test]
    async fn a_client_must_hold_the_key_or_secret_that_it_names() {
        let authority = tls::Authority::generate("test").unwrap();
        let data = [("tls.crt", authority.certificate), ("tls.key", authority.key)];
        let secret = Secret {
            data: Some(data.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into()),
            ..Secret::default()
        };
        let identity = Identity::new(&secret, "", &Settings::default()).unwrap();
        let owner = PrivateKey::from([1; 32]);
        let forger = PrivateKey { public: owner.public, ..[2; 32].into() };
        for (credential, expected) in [
            (Credential::Node(&owner), Some(Client::Node(owner.public))),
            (Credential::Node(&forger), None),
            (Credential::Replica(&identity.replica_key), Some(Client::Replica)),
            (Credential::Replica(b""), None),
        ] {
            assert_eq!(recognised(&identity, credential).await, expected);
        }
    }
}
