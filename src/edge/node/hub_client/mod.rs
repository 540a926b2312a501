//! Connects to the hub, and reconnects whenever the session ends. [`session`] runs an open connection.

mod session;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{io::AsyncRead, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Node, direct_sync,
    overrides::LocalOverrides,
    state_dir::StateDir,
    upstream::{Connectivity, SHORT_TIMEOUT},
};
use crate::{
    daemon::{health::Problem, metrics::Metrics},
    edge::{
        credential::NO_HUB_URL,
        object::Id,
        origin::{ORIGIN, kube_system},
        protocol::{
            Cause, Hello, HubStream, Inventory, ToNode, Trust, VERSION, Welcome, frame, hub_urls, stream::Request,
        },
    },
    k8s::kind::CONFIG_MAP,
    settings::HubUrl,
    util::error::Error,
    wellknown::hub::TRUST_CONFIG_MAP,
};

const TRUST_FILE: &str = "hub.json";
const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
const CLOCK_SKEW_WARNING: Duration = Duration::from_secs(300);
/// How long to leave a slow API server alone. It equals the longest `Retry-After` that the client obeys.
const SLOW_API_BACKOFF: Duration = Duration::from_secs(60);
/// This many origins fit into a Hello that also has a token.
const MAX_ORIGINS: usize = 24;

/// How the node finds the hub and recognises it.
pub struct HubAddress {
    /// The URLs from `--hub`, which take the place of those in `trust`.
    from_flag: Vec<HubUrl>,
    /// The hub's CAs and URLs, as last learned.
    trust: Mutex<Option<Trust>>,
    /// The URL of the latest session.
    last_good: Mutex<Option<HubUrl>>,
    pub has_refused_as_unselected: AtomicBool,
}

impl HubAddress {
    pub fn load(state_dir: &StateDir, from_flag: Vec<HubUrl>) -> Self {
        let trust = state_dir.read(TRUST_FILE).and_then(|saved| serde_json::from_str(&saved).ok());
        Self {
            from_flag,
            trust: Mutex::new(trust),
            last_good: Mutex::default(),
            has_refused_as_unselected: false.into(),
        }
    }

    fn trust(&self) -> Result<Trust, Error> {
        let unknown =
            "the ConfigMap moorline-hub does not exist; check that the operator runs, and that --namespace is its own";
        Ok(self.trust.lock().clone().ok_or(unknown)?)
    }
}

/// Opens a stream through the hub, apart from the session.
pub async fn open_stream(node: &Node, request: Request) -> Result<HubStream, Error> {
    let (trust, last_good) = (node.hub.trust()?, node.hub.last_good.lock().clone());
    let mut urls = hub_urls(&node.hub.from_flag, &trust);
    urls.sort_by_key(|url| Some(url) != last_good.as_ref());
    let hello = Hello { node: node.name.clone(), request: Some(request), ..Hello::default() };
    let credential = node.auth.credential.borrow().clone();
    credential.dial_any(&urls, &trust.authorities, hello).await
}

pub async fn run(node: &Arc<Node>, metrics: &Metrics, stop: &CancellationToken) {
    let connected: Gauge = metrics.register("edge_hub_connected", "Whether the hub's stream is up", Gauge::default());
    let mut client = HubClient {
        node,
        problem: node.health.problem(),
        backoff: Duration::ZERO,
        hub_revision: 0,
        is_credential_refused: false,
        next_trust_refresh: Instant::now(),
    };
    loop {
        // The direct sync and the session both write to the store, so they never run at the same time.
        let stream = tokio::select! {
            stream = client.connect() => stream,
            never = direct_sync::run(node) => match never {},
            () = stop.cancelled() => return,
        };
        connected.set(1);
        let started = Instant::now();
        let Err(error) = client.run_session(stream, stop).await;
        if stop.is_cancelled() {
            return;
        }
        connected.set(0);
        client.mark_out_of_sync();
        node.upstream.request_probe();
        client.report_problem(format!("lost the hub: {error}"));
        if started.elapsed() > MAX_BACKOFF {
            client.backoff = MIN_BACKOFF;
        }
    }
}

fn inventory(hashes: Vec<(Id, u64)>) -> Inventory {
    Inventory { held: hashes.into_iter().map(|(id, hash)| (id.to_string(), hash)).collect() }
}

struct HubClient<'a> {
    node: &'a Arc<Node>,
    problem: Problem,
    backoff: Duration,
    hub_revision: u32,
    is_credential_refused: bool,
    next_trust_refresh: Instant,
}

impl HubClient<'_> {
    fn mark_out_of_sync(&self) {
        self.node.store.edit_overrides(LocalOverrides::hold_ready_pods);
        self.node.in_sync.send_replace(false);
    }

    /// The daemon is started before its node is labelled. So until there is a copy, a failure is a normal wait and not
    /// an error, unless the hub has refused the credential.
    fn report_problem(&mut self, message: String) {
        if std::mem::take(&mut self.is_credential_refused) || self.node.store.has_copy() {
            self.problem.set(Some(message));
        } else {
            self.problem.wait(Some(message));
        }
    }

    async fn connect(&mut self) -> HubStream {
        let mut is_retry = false;
        loop {
            // Between half and all of the backoff, so that nodes which lost the hub together do not return together.
            tokio::time::sleep(self.backoff.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
            self.backoff = (self.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
            match self.try_connect(is_retry).await {
                Ok(stream) => return stream,
                Err(error) => self.report_problem(error.to_string()),
            }
            is_retry = true;
        }
    }

    /// Tries each of the hub's URLs, in random order.
    async fn try_connect(&mut self, is_retry: bool) -> Result<HubStream, Error> {
        // The last attempt may have failed because the hub has a new CA or new URLs.
        let can_refresh = self.node.upstream.is(Connectivity::Up) && self.next_trust_refresh <= Instant::now();
        if self.node.hub.trust().is_err() || (is_retry && can_refresh) {
            self.refresh_trust().await?;
        }
        let trust = self.node.hub.trust()?;
        let urls = hub_urls(&self.node.hub.from_flag, &trust);
        if urls.is_empty() {
            return Err(NO_HUB_URL.into());
        }
        let mut failures = Vec::new();
        for url in urls {
            match self.handshake(&url, &trust).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failures.push(format!("no session with the hub at {url}: {error}")),
            }
        }
        // Sorted, so that the same failures give the same message, which is logged only once.
        failures.sort();
        Err(failures.join("; ").into())
    }

    /// Reads the hub's CAs and URLs from their ConfigMap. A failure matters only if none are known yet.
    async fn refresh_trust(&mut self) -> Result<(), Error> {
        let cluster = self.node.upstream.cluster();
        let key = cluster.own_key(TRUST_CONFIG_MAP);
        // A busy API server must not keep a node from a hub that the node already knows.
        let is_known = self.node.hub.trust().is_ok();
        let timeout = if is_known { SHORT_TIMEOUT } else { Duration::MAX };
        match tokio::time::timeout(timeout, cluster.get::<ConfigMap>(&CONFIG_MAP, &key)).await {
            Ok(Ok(config_map)) => {
                if let Some(trust) = config_map.and_then(|config_map| Trust::from_data(&config_map.data?)) {
                    self.save_trust(trust);
                }
            }
            Ok(Err(error)) if !is_known => return Err(format!("cannot learn the hub's CA: {error}").into()),
            Ok(Err(_)) => {}
            Err(_elapsed) => self.next_trust_refresh = Instant::now() + SLOW_API_BACKOFF,
        }
        Ok(())
    }

    fn save_trust(&mut self, trust: Trust) {
        if let Err(error) = self.node.state_dir.write(TRUST_FILE, &serde_json::to_string(&trust).unwrap_or_default()) {
            tracing::warn!(%error, "cannot save the hub's CA and URLs");
        }
        *self.node.hub.trust.lock() = Some(trust);
    }

    /// Sends the Hello, and waits for the Welcome.
    async fn handshake(&mut self, url: &HubUrl, trust: &Trust) -> Result<HubStream, Error> {
        let hello = Hello { node: self.node.name.clone(), provenance: Some(self.provenance()), ..Hello::default() };
        let mut stream = self.node.auth.reload().await.dial(url, &trust.authorities, hello).await?;
        let Some(Welcome { version: VERSION, time, revision, .. }) = self.receive(&mut stream).await?.welcome else {
            return Err(frame::malformed("no welcome").into());
        };
        self.hub_revision = revision;
        *self.node.hub.last_good.lock() = Some(url.clone());
        self.node.store.observe_hub_time(time);
        let skew = Duration::from_micros(time.abs_diff(Timestamp::now().as_microsecond().unsigned_abs()));
        if skew > CLOCK_SKEW_WARNING {
            tracing::warn!(
                skew_seconds = skew.as_secs(),
                "this node's clock differs from the hub's; set it, or the node may reject the API server's certificate"
            );
        }
        Ok(stream)
    }

    /// Where the copy came from, by which the hub tells a deletion from an unfinished restore.
    fn provenance(&self) -> Inventory {
        let mut hashes = self.node.store.hashes(|id| id.is(&ORIGIN));
        hashes.truncate(MAX_ORIGINS);
        let kube_system = kube_system();
        hashes.extend(self.node.store.hashes(|id| *id == kube_system));
        inventory(hashes)
    }

    /// Reads one message, and handles the two fields that any message may have: a refusal, and new CAs or URLs.
    async fn receive(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> Result<ToNode, Error> {
        let mut message: ToNode = frame::receive(stream, frame::MAX_BYTES).await?;
        let is_unselected = message.refusal.as_ref().is_some_and(|refusal| refusal.cause() == Cause::NotSelected);
        self.node.hub.has_refused_as_unselected.store(is_unselected, Ordering::Relaxed);
        if let Some(refusal) = message.refusal.take() {
            if refusal.not_selected {
                self.node.store.clear();
            }
            if matches!(refusal.cause(), Cause::AwaitingRestore | Cause::NotSelected) {
                self.node.is_restoring.store(refusal.is_restoring, Ordering::Relaxed);
            }
            self.is_credential_refused = refusal.cause() == Cause::Credential;
            return Err(refusal.message.into());
        }
        if let Some(trust) = message.trust.take() {
            self.save_trust(trust);
        }
        Ok(message)
    }
}
