//! The way to the API server, and whether it is open.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use kube::client::Body;
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, watch};

use super::{Node, auth::Keyring, store::Note};
use crate::{
    daemon::metrics::Metrics,
    k8s::{
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind::{LEASE, NODE},
    },
    util::{error::Error, jitter::jittered},
};

/// Half of the kubelet's own, so that it gets an answer from here rather than none.
pub const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const REREAD_CREDENTIAL: Duration = Duration::from_secs(30);
pub const NODE_LEASES: &str = "kube-node-lease";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Untried,
    Up,
    /// Also when the API server no longer accepts the node's credential.
    Down,
}

pub struct Upstream {
    pub reach: watch::Sender<Reach>,
    keyring: Arc<Keyring>,
    cluster: RwLock<Cluster>,
    doubt: Notify,
    gauge: Gauge,
}

impl Upstream {
    pub fn new(keyring: Arc<Keyring>, namespace: &str, metrics: &Metrics) -> Result<Self, Error> {
        let cluster = Cluster::new(keyring.current.borrow().config.clone(), namespace)?.into();
        let gauge = metrics.register("edge_api_reachable", "Whether the API server answers", Gauge::default());
        Ok(Self { reach: watch::Sender::new(Reach::Untried), keyring, cluster, doubt: Notify::new(), gauge })
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster.read().clone()
    }

    pub fn is(&self, reach: Reach) -> bool {
        *self.reach.borrow() == reach
    }

    pub async fn until(&self, holds: impl Fn(Reach) -> bool) {
        let _ = self.reach.subscribe().wait_for(|reach| holds(*reach)).await;
    }

    /// Has the API server probed now.
    pub fn doubt(&self) {
        self.doubt.notify_one();
    }

    fn set(&self, reach: Reach) {
        self.gauge.set((reach == Reach::Up).into());
        self.reach.send_if_modified(|known| std::mem::replace(known, reach) != reach);
    }

    /// `None` if no API server has dealt with the request. With no `patience`, the client's own deadline holds.
    pub async fn send(&self, request: Request<Body>, patience: Option<Duration>) -> Option<Response<Body>> {
        let asked = format!("{} {}", request.method(), request.uri().path());
        let cause = match tokio::time::timeout(patience.unwrap_or(Duration::MAX), self.cluster().send(request)).await {
            Ok(Ok(answer)) if !matches!(answer.status().as_u16(), 401 | 502..=504) => return Some(answer),
            Ok(Ok(answer)) => answer.status().to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer in time".into(),
        };
        if self.is(Reach::Up) {
            tracing::warn!("{asked} failed ({cause}); answering here until the API server does again");
        }
        self.set(Reach::Down);
        None
    }

    /// Asks through new connections, since the old may lead into a dead link or carry an old certificate.
    async fn probe(&self, node: &str) -> Result<(), Error> {
        let cluster = Cluster::new(self.keyring.reload().await.config.clone(), &self.cluster().namespace)?;
        // Unlike /version, a Lease takes both a good credential and a working etcd.
        let request = Request::get(LEASE.object_path(&ObjectKey::new(NODE_LEASES, node))).body(Body::empty())?;
        let answer = tokio::time::timeout(PATIENCE, cluster.send(request)).await;
        let answer = answer.map_err(|_| cluster.unreachable("no answer in time".into()))??;
        match answer.status() {
            StatusCode::UNAUTHORIZED => return Err(ApiError::Unauthorized.into()),
            status if status.is_server_error() => return Err(ApiError::Unavailable(status.to_string()).into()),
            // Read to its end, so that the connection can be used again.
            _ => drop(tokio::time::timeout(PATIENCE, answer.into_body().collect_bytes()).await),
        }
        *self.cluster.write() = cluster;
        Ok(())
    }
}

/// Sends nothing while all is well: the kubelet's own calls show when that ends.
pub async fn keep_probing(node: &Node) {
    let (upstream, mut problem) = (&node.upstream, node.health.problem());
    let mut credential = node.keyring.current.subscribe();
    let mut pause = FIRST_PAUSE;
    loop {
        credential.mark_unchanged();
        if let Err(error) = upstream.probe(&node.name).await {
            upstream.set(Reach::Down);
            problem.set(Some(format!("offline: {error}")));
            tokio::time::sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            continue;
        }
        // Some clients will not start without it.
        if let Ok(version) = upstream.cluster().call(Call::get(&NODE, "/version".into())).await {
            node.store.set_note(Note::ServerVersion, version);
        }
        upstream.set(Reach::Up);
        problem.set(None);
        pause = FIRST_PAUSE;
        let reread = async {
            loop {
                tokio::time::sleep(REREAD_CREDENTIAL).await;
                node.keyring.reload().await;
            }
        };
        tokio::select! {
            () = upstream.until(|reach| reach == Reach::Down) => tokio::time::sleep(FIRST_PAUSE).await,
            () = upstream.doubt.notified() => {}
            _ = credential.changed() => {}
            () = reread => {}
        }
    }
}
