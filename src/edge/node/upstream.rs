//! The client of the real API server, and whether that server is reachable.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use kube::client::Body;
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, watch};

use super::{Node, auth::Authenticator, store::Note};
use crate::{
    daemon::metrics::Metrics,
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{LEASE, NODE},
    },
    util::{error::Error, jitter::jittered},
    wellknown::NODE_LEASE_NAMESPACE,
};

/// Half of the kubelet's own timeout, which leaves time to answer the kubelet locally.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const CREDENTIAL_RELOAD_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connectivity {
    /// The first probe has not finished.
    Unknown,
    Up,
    /// The API server is unreachable, or no longer accepts the node's credential.
    Down,
}

pub struct Upstream {
    pub connectivity: watch::Sender<Connectivity>,
    /// Whether the API server answered the last probe, even if only to refuse the node's credential. `None` before the
    /// first probe. Subscribers are woken by every probe.
    pub answers: watch::Sender<Option<bool>>,
    auth: Arc<Authenticator>,
    cluster: RwLock<Cluster>,
    probe_requested: Notify,
    reachable: Gauge,
}

impl Upstream {
    pub fn new(auth: Arc<Authenticator>, namespace: &str, metrics: &Metrics) -> Result<Self, Error> {
        let cluster = Cluster::new(auth.credential.borrow().config.clone(), namespace)?.into();
        let reachable = metrics.register("edge_api_reachable", "Whether the API server answers", Gauge::default());
        let connectivity = watch::Sender::new(Connectivity::Unknown);
        Ok(Self {
            connectivity,
            answers: watch::Sender::default(),
            auth,
            cluster,
            probe_requested: Notify::new(),
            reachable,
        })
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster.read().clone()
    }

    pub fn is(&self, connectivity: Connectivity) -> bool {
        *self.connectivity.borrow() == connectivity
    }

    pub async fn wait_for(&self, wanted: Connectivity) {
        let _ = self.connectivity.subscribe().wait_for(|current| *current == wanted).await;
    }

    pub fn is_offline(&self) -> bool {
        *self.answers.borrow() == Some(false)
    }

    pub fn request_probe(&self) {
        self.probe_requested.notify_one();
    }

    fn set(&self, new: Connectivity) {
        self.reachable.set((new == Connectivity::Up).into());
        self.connectivity.send_if_modified(|current| std::mem::replace(current, new) != new);
    }

    /// Returns `None`, and marks the API server as down, if the request fails, is not authenticated, or gets a gateway
    /// error. Without a `timeout`, the client's own deadline applies.
    pub async fn send(&self, request: Request<Body>, timeout: Option<Duration>) -> Option<Response<Body>> {
        let request_line = format!("{} {}", request.method(), request.uri().path());
        let cause = match tokio::time::timeout(timeout.unwrap_or(Duration::MAX), self.cluster().send(request)).await {
            Ok(Ok(response)) if !matches!(response.status().as_u16(), 401 | 502..=504) => return Some(response),
            Ok(Ok(response)) => response.status().to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer in time".into(),
        };
        if self.is(Connectivity::Up) {
            tracing::warn!(request = request_line, cause, "the API server failed; answering locally until it is back");
        }
        self.set(Connectivity::Down);
        None
    }

    /// Probes with a new client, which replaces the old one on success. The old client's connections may be dead, or
    /// authenticated with an old certificate.
    async fn probe(&self, node: &str) -> Result<(), Error> {
        let cluster = Cluster::new(self.auth.reload().await.config.clone(), &self.cluster().namespace)?;
        // Unlike /version, reading a Lease needs both a valid credential and a working etcd.
        let lease = LEASE.object_path(&ObjectKey::new(NODE_LEASE_NAMESPACE, node));
        let request = Request::get(lease).body(Body::empty())?;
        let response = tokio::time::timeout(SHORT_TIMEOUT, cluster.send(request)).await;
        let response = response.map_err(|_| cluster.unreachable("no answer in time".into()))??;
        match response.status() {
            StatusCode::UNAUTHORIZED => return Err(ApiError::Unauthorized.into()),
            status if status.is_server_error() => return Err(ApiError::Unavailable(status.to_string()).into()),
            // Reading the body to its end lets the connection be reused.
            _ => drop(tokio::time::timeout(SHORT_TIMEOUT, response.into_body().collect_bytes()).await),
        }
        *self.cluster.write() = cluster;
        Ok(())
    }
}

/// Probes the API server until it is up. While it is up no probes are sent: the kubelet's requests reveal an outage.
pub async fn run_prober(node: &Node) {
    let (upstream, mut problem) = (&node.upstream, node.health.problem());
    let mut credential = node.auth.credential.subscribe();
    let mut backoff = MIN_BACKOFF;
    loop {
        credential.mark_unchanged();
        let outcome = upstream.probe(&node.name).await;
        let answers = outcome.as_ref().err().is_none_or(|error| error.downcast_ref() == Some(&ApiError::Unauthorized));
        node.store.edit_circumstances(|circumstances| circumstances.is_offline = !answers);
        upstream.answers.send_replace(Some(answers));
        if let Err(error) = outcome {
            upstream.set(Connectivity::Down);
            problem.set(Some(format!("offline: {error}")));
            tokio::time::sleep(jittered(backoff)).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
            continue;
        }
        // Saved for outages, because some clients do not start without /version.
        if let Ok(version) = upstream.cluster().get_path(&NODE, "/version").await {
            node.store.set_note(Note::ServerVersion, version);
        }
        upstream.set(Connectivity::Up);
        problem.set(None);
        backoff = MIN_BACKOFF;
        let reload_credential = async {
            loop {
                tokio::time::sleep(CREDENTIAL_RELOAD_INTERVAL).await;
                node.auth.reload().await;
            }
        };
        tokio::select! {
            () = upstream.wait_for(Connectivity::Down) => tokio::time::sleep(MIN_BACKOFF).await,
            () = upstream.probe_requested.notified() => {}
            _ = credential.changed() => {}
            () = reload_credential => {}
        }
    }
}
