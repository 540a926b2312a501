//! The node's end of the stream.

use std::{convert::Infallible, sync::atomic::Ordering, time::Duration};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::Mutex,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Node, direct_sync as direct,
    overrides::Overlay,
    store::disk::Changes,
    upstream::{PATIENCE, Reach},
};
use crate::{
    daemon::{health::Problem, metrics::Metrics},
    edge::{
        object::{Id, Object},
        origin::{ORIGIN, kube_system},
        protocol,
        protocol::{
            Cause, Change, HEARTBEAT, Hello, Inventory, REVISION, ToHub, ToNode, Trust, VERSION, Welcome, digest, frame,
        },
    },
    k8s::kind::CONFIG_MAP,
    settings::HubUrl,
    util::{dialer::Dialer, error::Error},
    wellknown::hub::TRUST_CONFIG_MAP,
};

const TRUST_FILE: &str = "hub.json";
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const NOTABLE_SKEW: Duration = Duration::from_secs(300);
const STORE_PAUSE: Duration = Duration::from_secs(3);
/// As long as the longest `Retry-After` that is obeyed.
const SLOW_API_PAUSE: Duration = Duration::from_secs(60);
/// So many fit into a Hello beside a token.
const MAX_ORIGINS: usize = 24;

type Stream = protocol::HubStream;

pub async fn keep(node: &Node, hubs: &[HubUrl], metrics: &Metrics, stop: &CancellationToken) {
    let gauge: Gauge = metrics.register("edge_hub_connected", "Whether the hub's stream is up", Gauge::default());
    let trust = node.folder.read(TRUST_FILE).and_then(|saved| serde_json::from_str(&saved).ok());
    let mut uplink = Uplink {
        node,
        hubs,
        trust,
        problem: node.health.problem(),
        pause: Duration::ZERO,
        hub_revision: 0,
        is_credential_refused: false,
        next_trust_read: Instant::now(),
    };
    loop {
        // Both write to the store, so the one ends before the other begins.
        let stream = tokio::select! {
            stream = uplink.connect() => stream,
            never = direct::follow(node) => match never {},
            () = stop.cancelled() => return,
        };
        gauge.set(1);
        let started = Instant::now();
        let Err(error) = uplink.follow(stream, stop).await;
        if stop.is_cancelled() {
            return;
        }
        gauge.set(0);
        fall_out_of_sync(node);
        node.upstream.doubt();
        uplink.report(format!("lost the hub: {error}"));
        if started.elapsed() > LONGEST_PAUSE {
            uplink.pause = FIRST_PAUSE;
        }
    }
}

fn inventory(hashes: Vec<(Id, u64)>) -> Inventory {
    Inventory { held: hashes.into_iter().map(|(id, hash)| (id.to_string(), hash)).collect() }
}

fn fall_out_of_sync(node: &Node) {
    node.store.edit_overlay(Overlay::hold);
    node.in_sync.send_replace(false);
}

struct Uplink<'a> {
    node: &'a Node,
    /// From the command line. They override those in `trust`.
    hubs: &'a [HubUrl],
    trust: Option<Trust>,
    problem: Problem,
    pause: Duration,
    hub_revision: u32,
    is_credential_refused: bool,
    next_trust_read: Instant,
}

impl Uplink<'_> {
    /// The daemon is started before its node is labelled, so until it has a copy it is only waiting.
    fn report(&mut self, sentence: String) {
        if std::mem::take(&mut self.is_credential_refused) || self.node.store.view().is_whole() {
            self.problem.set(Some(sentence));
        } else {
            self.problem.wait(Some(sentence));
        }
    }

    async fn connect(&mut self) -> Stream {
        let mut has_failed = false;
        loop {
            // Anywhere in its second half, so that a fleet which lost the hub together does not return together.
            tokio::time::sleep(self.pause.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            match self.attempt(has_failed).await {
                Ok(stream) => return stream,
                Err(error) => self.report(error.to_string()),
            }
            has_failed = true;
        }
    }

    async fn attempt(&mut self, has_failed: bool) -> Result<Stream, Error> {
        if self.trust.is_none()
            || (has_failed && self.node.upstream.is(Reach::Up) && self.next_trust_read <= Instant::now())
        {
            let cluster = self.node.upstream.cluster();
            // A busy API server must not keep a node from a hub that it knows.
            let (key, patience) =
                (cluster.own_key(TRUST_CONFIG_MAP), if self.trust.is_some() { PATIENCE } else { Duration::MAX });
            let published = tokio::time::timeout(patience, cluster.get::<ConfigMap>(&CONFIG_MAP, &key)).await;
            let published = published.unwrap_or_else(|_| {
                self.next_trust_read = Instant::now() + SLOW_API_PAUSE;
                Ok(None)
            });
            match published.map(|map| Trust::from_data(&map?.data?)) {
                Ok(Some(trust)) => self.adopt(trust),
                Err(error) if self.trust.is_none() => return Err(format!("cannot learn the hub's CA: {error}").into()),
                _ => {}
            }
        }
        let trust = self.trust.clone().ok_or(
            "the ConfigMap moorline-hub does not exist; check that the operator runs, and that --namespace is its own",
        )?;
        let mut urls = self.hubs.to_vec();
        if urls.is_empty() {
            urls.extend(trust.urls.iter().filter_map(|url| url.parse().ok()));
        }
        fastrand::shuffle(&mut urls);
        let mut failures = Vec::new();
        for url in urls {
            match self.greet(&url, &trust).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failures.push(format!("no session with the hub at {url}: {error}")),
            }
        }
        let unknown = "the hub's address is not known; set spec.edge.hubURLs in the MoorlineConfig, or pass --hub";
        failures.sort();
        Err(if failures.is_empty() { unknown.into() } else { failures.join("; ").into() })
    }

    async fn greet(&mut self, url: &HubUrl, trust: &Trust) -> Result<Stream, Error> {
        let credential = self.node.keyring.reload().await;
        let certificate = credential.client_certificate();
        let token = if certificate.is_some() { String::new() } else { credential.token.clone() };
        let mut provenance = self.node.store.hashes(|id| id.is(&ORIGIN));
        provenance.truncate(MAX_ORIGINS);
        let kube_system = kube_system();
        provenance.extend(self.node.store.hashes(|id| *id == kube_system));
        let hello = Hello {
            versions: vec![VERSION],
            node: self.node.name.clone(),
            token,
            revision: REVISION,
            provenance: Some(inventory(provenance)),
            ..Hello::default()
        };
        let dialer = Dialer::for_cluster(&credential.config);
        let mut stream = protocol::dial(&dialer, url, &trust.authorities, certificate, &hello).await?;
        let answer = self.receive(&mut stream).await?;
        let welcome = answer.welcome.filter(|welcome| welcome.version == VERSION);
        let Welcome { time, revision, .. } = welcome.ok_or_else(|| frame::malformed("no welcome"))?;
        self.hub_revision = revision;
        self.node.store.note_hub_time(time);
        let skew = Duration::from_micros(time.abs_diff(Timestamp::now().as_microsecond().unsigned_abs()));
        if skew > NOTABLE_SKEW {
            tracing::warn!(
                "this node's clock is {} s off the hub's; set it, or it may not trust the API server",
                skew.as_secs()
            );
        }
        Ok(stream)
    }

    fn adopt(&mut self, trust: Trust) {
        if let Err(error) = self.node.folder.write(TRUST_FILE, &serde_json::to_string(&trust).unwrap_or_default()) {
            tracing::warn!("{error}");
        }
        self.trust = Some(trust);
    }

    /// Deals with what may come at any time.
    async fn receive(&mut self, stream: &mut (impl tokio::io::AsyncRead + Unpin)) -> Result<ToNode, Error> {
        let mut message: ToNode = frame::receive(stream, frame::MAX_BYTES).await?;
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
        message.trust.take().into_iter().for_each(|trust| self.adopt(trust));
        Ok(message)
    }

    async fn follow(&mut self, stream: Stream, stop: &CancellationToken) -> Result<Infallible, Error> {
        let (input, output) = tokio::io::split(stream);
        let output = Output(Mutex::new(output));
        let beat = async {
            loop {
                let goodbye = tokio::time::timeout(HEARTBEAT, stop.cancelled()).await.is_ok();
                output.send(ToHub { goodbye, ..ToHub::default() }).await?;
                if goodbye {
                    // The hub hangs up. Closing first could reset the connection before the goodbye is read.
                    std::future::pending::<()>().await;
                }
            }
        };
        tokio::select! {
            end = self.take_changes(input, &output) => end,
            end = beat => end,
        }
    }

    async fn take_changes(&mut self, mut input: ReadHalf<Stream>, output: &Output) -> Result<Infallible, Error> {
        let store = &self.node.store;
        let digest = digest::of(store.hashes(|_| true).iter().map(|(id, hash)| (id, *hash)));
        output.send(ToHub { digest, ..ToHub::default() }).await?;
        let mut staged = Changes::new();
        loop {
            let ToNode { differing, changes, commit, more, .. } = self.receive(&mut input).await?;
            if !differing.is_empty() {
                let held = inventory(store.hashes(|id| differing.contains(&digest::bucket(id))));
                output.send(ToHub { inventory: Some(held), ..ToHub::default() }).await?;
            }
            for change in changes {
                let (id, object) =
                    self.resolve(change).ok_or_else(|| frame::malformed("a change that does not apply"))?;
                staged.insert(id, object);
            }
            if commit && self.commit(&std::mem::take(&mut staged), output).await? && !more && store.view().is_whole() {
                self.problem.set(None);
                self.node.is_restoring.store(false, Ordering::Relaxed);
                if self.node.in_sync.send_if_modified(|in_sync| !std::mem::replace(in_sync, true)) {
                    tracing::info!("in sync with the hub");
                }
            }
        }
    }

    /// Returns whether the transaction was stored. One that does not fit is given up, so that smaller ones can follow.
    async fn commit(&mut self, changes: &Changes, output: &Output) -> Result<bool, Error> {
        while let Err(error) = self.node.store.commit(changes) {
            fall_out_of_sync(self.node);
            self.problem.set(Some(error.to_string()));
            // A hub of the first release cannot take a transaction back.
            let discarded = self.hub_revision > 0;
            output.send(ToHub { store_failed: true, discarded, ..ToHub::default() }).await?;
            if discarded {
                return Ok(false);
            }
            tokio::time::sleep(STORE_PAUSE).await;
        }
        output.send(ToHub { stored: true, ..ToHub::default() }).await?;
        Ok(true)
    }

    fn resolve(&self, Change { id, json, delta }: Change) -> Option<(Id, Option<Object>)> {
        let id = Id::from(&*id);
        let object = match delta {
            Some(delta) => Some(self.node.store.with_objects(|objects| delta.apply(objects.get(&id)?))?),
            None if json.is_empty() => None,
            None => Some(Object::from_json(json)?),
        };
        Some((id, object))
    }
}

struct Output(Mutex<WriteHalf<Stream>>);

impl Output {
    async fn send(&self, message: ToHub) -> Result<(), Error> {
        let send = async { frame::send(&mut *self.0.lock().await, &message).await };
        Ok(tokio::time::timeout(frame::SILENCE, send).await.map_err(|_| "the link has gone silent")??)
    }
}
