//! The node's end of the stream.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    io::{ReadHalf, WriteHalf},
    net::TcpStream,
    sync::Mutex,
    time::Instant,
};
use tokio_rustls::client::TlsStream;

use super::{Node, direct, disk::Changes, upstream::Reach};
use crate::{
    edge::{
        object::{Id, Object},
        protocol::{self, Change, HEARTBEAT, Hello, Inventory, Refusal, ToHub, ToNode, Trust, VERSION, digest, frame},
    },
    runtime::{
        error::Error, health::Problem, hub::TRUST_CONFIG_MAP, kind::CONFIG_MAP, metrics::Metrics, settings::HubUrl,
    },
};

const TRUST_FILE: &str = "hub.json";
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const NOTABLE_SKEW: Duration = Duration::from_secs(300);
const STORE_PAUSE: Duration = Duration::from_secs(3);

type Stream = TlsStream<TcpStream>;

pub async fn keep(node: &Node, hubs: &[HubUrl], metrics: &Metrics) {
    let gauge: Gauge = metrics.register("edge_hub_connected", "Whether the hub's stream is up", Gauge::default());
    let trust = node.folder.read(TRUST_FILE).and_then(|saved| serde_json::from_str(&saved).ok());
    let mut uplink = Uplink { node, hubs, trust, problem: node.health.problem(), pause: Duration::ZERO };
    loop {
        // Both write to the store, so the one ends before the other begins.
        let stream = tokio::select! {
            stream = uplink.connect() => stream,
            never = direct::follow(node) => match never {},
        };
        gauge.set(1);
        let started = Instant::now();
        let Err(error) = uplink.follow(stream).await;
        gauge.set(0);
        fall_out_of_sync(node);
        node.upstream.doubt();
        uplink.problem.set(Some(format!("lost the hub: {error}")));
        if started.elapsed() > LONGEST_PAUSE {
            uplink.pause = FIRST_PAUSE;
        }
    }
}

fn fall_out_of_sync(node: &Node) {
    node.store.edit_overlay(|overlay, objects| overlay.hold(objects, &node.name));
    node.in_sync.send_replace(false);
}

struct Uplink<'a> {
    node: &'a Node,
    /// From the command line. They override those in `trust`.
    hubs: &'a [HubUrl],
    trust: Option<Trust>,
    problem: Problem,
    pause: Duration,
}

impl Uplink<'_> {
    async fn connect(&mut self) -> Stream {
        let mut has_failed = false;
        loop {
            // Anywhere in its second half, so that a fleet which lost the hub together does not return together.
            tokio::time::sleep(self.pause.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            match self.attempt(has_failed).await {
                Ok(stream) => return stream,
                Err(error) => self.problem.set(Some(error.to_string())),
            }
            has_failed = true;
        }
    }

    async fn attempt(&mut self, has_failed: bool) -> Result<Stream, Error> {
        if self.trust.is_none() || (has_failed && self.node.upstream.is(Reach::Up)) {
            let cluster = self.node.upstream.cluster();
            let published = cluster.get::<ConfigMap>(&CONFIG_MAP, &cluster.own_key(TRUST_CONFIG_MAP)).await;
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
        let hello = Hello { versions: vec![VERSION], node: self.node.name.clone(), token, replica_key: Vec::new() };
        let mut stream = protocol::dial(url, &trust.authorities, certificate, &hello).await?;
        let answer = self.receive(&mut stream).await?;
        let welcome = answer.welcome.filter(|welcome| welcome.version == VERSION);
        let time = welcome.ok_or_else(|| frame::malformed("no welcome"))?.time;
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
        if let Some(Refusal { message, not_selected }) = message.refusal.take() {
            if not_selected {
                self.node.store.clear();
            }
            return Err(message.into());
        }
        message.trust.take().into_iter().for_each(|trust| self.adopt(trust));
        Ok(message)
    }

    async fn follow(&mut self, stream: Stream) -> Result<Infallible, Error> {
        let (input, output) = tokio::io::split(stream);
        let output = Output(Mutex::new(output));
        let beat = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                output.send(ToHub::default()).await?;
            }
        };
        tokio::select! {
            end = self.take_changes(input, &output) => end,
            end = beat => end,
        }
    }

    async fn take_changes(&mut self, mut input: ReadHalf<Stream>, output: &Output) -> Result<Infallible, Error> {
        let store = &self.node.store;
        let digest = store.with_objects(|objects| digest::of(objects.iter().map(|(id, object)| (id, object.hash))));
        output.send(ToHub { digest, ..ToHub::default() }).await?;
        let mut staged = Changes::new();
        loop {
            let ToNode { differing, changes, commit, .. } = self.receive(&mut input).await?;
            if !differing.is_empty() {
                let held = store.with_objects(|objects| {
                    let in_doubt = objects.iter().filter(|(id, _)| differing.contains(&digest::bucket(id)));
                    in_doubt.map(|(id, object)| (id.to_string(), object.hash)).collect()
                });
                output.send(ToHub { inventory: Some(Inventory { held }), ..ToHub::default() }).await?;
            }
            for change in changes {
                let (id, object) =
                    self.resolve(change).ok_or_else(|| frame::malformed("a change that does not apply"))?;
                staged.insert(id, object);
            }
            if commit {
                while let Err(error) = store.commit(&staged) {
                    fall_out_of_sync(self.node);
                    self.problem.set(Some(error.to_string()));
                    output.send(ToHub { store_failed: true, ..ToHub::default() }).await?;
                    tokio::time::sleep(STORE_PAUSE).await;
                }
                staged.clear();
                output.send(ToHub { stored: true, ..ToHub::default() }).await?;
                self.problem.set(None);
                if self.node.in_sync.send_if_modified(|in_sync| !std::mem::replace(in_sync, true)) {
                    tracing::info!("in sync with the hub");
                }
            }
        }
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
