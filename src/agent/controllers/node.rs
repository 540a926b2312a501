//! The node controller, which connects the agent to the API server.
//!
//! - **Watches** its own Node, all SubnetLeases and SubnetPools, the MoorlineConfig, the host controller's status and
//!   the probe results. It watches other Nodes only while a peer's SubnetLease is missing, and the hub's ConfigMap only
//!   while the relay is in use.
//! - **Owns** its Node's flannel annotations, agent report and `NetworkUnavailable` condition.
//! - **Writes** those in one patch, renews the Leases that claim its subnets, and sends the desired state to the host
//!   controller.
//!
//! The controller serves a single Node, so its keys are [`Task`]s. Each task has a module with its planner. Every
//! node's agent writes for itself, so there is no leader and no `Writer`.

mod annotations;
mod claims;
mod config;
mod peers;
mod retained;
mod status;
mod views;

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use parking_lot::Mutex;
use peers::PeerWatch;
pub use status::remove_from_node;
use views::{NetworkCondition, NodeRequests, OwnLease, PeerLease};

use super::channels::{Announced, HostStatus, NodeChannels};
use crate::{
    agent::{
        desired::{LeaseState, NodeConfig, Peers},
        metrics::{AgentMetrics, Repair},
    },
    controller::{self, Action, Queue, ReconcileError, Reconciler, Watch},
    daemon::{
        health::{Health, Problem},
        metrics::Metrics,
    },
    k8s::{
        cache::{Cache, CacheFactory, Freshness, Scope, Subscription, View},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
        patch::{PatchMetadata, patch_node_status},
        view,
    },
    settings::{Settings, config_key},
    util::jitter::jittered,
    wellknown::{
        hub::{TRUST_CONFIG_MAP, Trust},
        path_report::{self, PathAnswer},
    },
};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub enum Task {
    /// Works out this node's config, and sends it to the host controller.
    SendConfig,
    /// Writes the host controller's status to the Node.
    UpdateNode,
    RenewClaims,
    /// Finds out whether the peers that have lost their lease have left the cluster.
    CheckDepartures,
    /// Answers `moorline status NODE`.
    ReportPaths,
}

/// What the state file held when the agent started.
pub struct SavedState {
    pub config: Option<NodeConfig>,
    pub peers: Peers,
}

pub struct NodeReconciler {
    cluster: Cluster,
    /// The key of this node's Node, and of its SubnetLease.
    key: ObjectKey,
    queue: Queue<Task>,
    channels: NodeChannels,
    metrics: AgentMetrics,
    node: Cache<view::Node>,
    condition: Cache<NetworkCondition>,
    requests: Cache<NodeRequests>,
    own_lease: Cache<OwnLease>,
    peer_leases: Cache<PeerLease>,
    /// Each pool's name and ranges.
    pools: Cache<(String, Vec<IpNet>)>,
    settings: Cache<Settings>,
    caches: CacheFactory,
    /// The ConfigMap with the hub's CA. It is watched only while the relay is in use.
    hub_trust: Mutex<Option<(Cache<ConfigMap>, Subscription)>>,
    peer_watch: PeerWatch,
    /// Stands in for settings and pools that have disappeared.
    last_config: Mutex<Option<NodeConfig>>,
    /// The last status that the Node is known to have shown.
    last_published: Mutex<Option<HostStatus>>,
    /// Tells `/readyz` what the config is waiting for.
    awaited: Mutex<Problem>,
}

impl Reconciler for NodeReconciler {
    const NAME: &'static str = "agent";
    const CONCURRENCY: usize = 4;
    type Key = Task;

    fn watches<'a>(&'a self, queue: &'a Queue<Task>) -> Vec<Watch<'a>> {
        use Task::{CheckDepartures, RenewClaims, ReportPaths, SendConfig, UpdateNode};
        // The peers go first, because the host controller takes the first config as the sign that it has all of them.
        let peers = self.peer_watch.subscribe().into();
        queue.add(SendConfig);
        vec![
            peers,
            trigger(&self.node, queue, &[SendConfig, UpdateNode, CheckDepartures]),
            trigger(&self.condition, queue, &[UpdateNode]),
            trigger(&self.requests, queue, &[SendConfig, ReportPaths]),
            trigger(&self.own_lease, queue, &[SendConfig, RenewClaims]),
            trigger(&self.pools, queue, &[SendConfig]),
            trigger(&self.settings, queue, &[SendConfig, RenewClaims]),
            Watch::channel(self.channels.status.clone(), || queue.add(UpdateNode)),
            Watch::channel(self.channels.probe_results.clone(), || queue.add(UpdateNode)),
        ]
    }

    async fn reconcile(&self, task: Task) -> Result<Action, ReconcileError> {
        Ok(match task {
            Task::SendConfig => self.send_config(),
            Task::UpdateNode => self.update_node().await?,
            Task::RenewClaims => self.renew_claims().await?,
            Task::ReportPaths => self.report_paths().await?,
            Task::CheckDepartures => self.peer_watch.check_departures(self.node.get(&self.key).is_some()).await?,
        })
    }
}

/// Queues `tasks` whenever anything in `cache` changes.
fn trigger<'a, T: View>(cache: &Cache<T>, queue: &Queue<Task>, tasks: &'static [Task]) -> Watch<'a> {
    Watch::mapped(cache, queue, move |_, queue| tasks.iter().for_each(|task| queue.add(*task)))
}

impl NodeReconciler {
    pub fn new(
        cluster: Cluster,
        name: Arc<str>,
        saved: SavedState,
        channels: NodeChannels,
        health: Health,
        registry: Metrics,
        metrics: AgentMetrics,
    ) -> Self {
        let caches = CacheFactory::new(cluster.clone(), health.clone(), registry.clone());
        let (key, queue) = (ObjectKey::global(name.clone()), Self::new_queue(&registry));
        // A stale list would remove a running node's newest routes for a moment. A joining node has none to lose.
        let freshness = if saved.peers.is_empty() { Freshness::Cached } else { Freshness::Latest };
        let leases = Scope::all(&kind::SUBNET_LEASE).with_first_list(freshness);
        let own_node = Scope::one(&kind::NODE, &key);
        let (own_name, accepted_ranges, last_enabled) = (name.clone(), Mutex::default(), Mutex::default());

        let node = caches.cache(own_node.clone());
        let requests = caches.cache_with(own_node.clone(), |_, json| NodeRequests::decode(json).map(Some));
        let condition = caches.cache_with(own_node, |_, json| NetworkCondition::decode(json));
        let own_lease = caches.cache_with(leases.clone(), move |key, json| {
            if key.name == own_name { OwnLease::decode(json).map(Some) } else { Ok(None) }
        });
        let peer_leases =
            caches.cache_with(
                leases,
                move |key, json| {
                    if key.name == name { Ok(None) } else { PeerLease::decode(json).map(Some) }
                },
            );
        let pools = caches.cache_with(Scope::all(&kind::SUBNET_POOL), move |key, json| {
            Ok(views::pool_ranges(json, &mut accepted_ranges.lock())?.map(|ranges| (key.name.to_string(), ranges)))
        });
        let settings = caches.cache_with(Scope::one(&kind::MOORLINE_CONFIG, &config_key()), move |_, json| {
            views::settings(json, &mut last_enabled.lock())
        });
        let updates = channels.updates.clone();
        Self {
            peer_watch: PeerWatch::new(
                cluster.clone(),
                caches.clone(),
                peer_leases.clone(),
                saved.peers,
                updates,
                &queue,
            ),
            last_config: Mutex::new(saved.config),
            last_published: Mutex::default(),
            awaited: Mutex::new(health.problem()),
            cluster,
            key,
            queue,
            channels,
            metrics,
            node,
            condition,
            requests,
            caches,
            hub_trust: Mutex::default(),
            own_lease,
            peer_leases,
            pools,
            settings,
        }
    }

    pub async fn run(&self) {
        tokio::join!(
            self.node.synced(),
            self.condition.synced(),
            self.requests.synced(),
            // The agent must keep following its Node while a CRD is deleted.
            self.own_lease.synced_or_crd_missing(),
            self.peer_leases.synced_or_crd_missing(),
            self.pools.synced_or_crd_missing(),
            self.settings.synced_or_crd_missing(),
        );
        controller::run_with_queue(self, &self.queue).await;
    }

    /// While an input is missing, the host controller carries on with its last config.
    fn send_config(&self) -> Action {
        let node = self.node.get(&self.key);
        let mut last = self.last_config.lock();
        let planned = match &node {
            Some(node) => {
                let (settings, lease) = (self.settings.get(&config_key()), self.own_lease.get(&self.key));
                let (trust, requests) = (self.hub_trust(settings.as_deref()), self.requests.get(&self.key));
                let observed = config::Observed {
                    node,
                    settings: settings.as_deref(),
                    hub_authorities: trust.as_ref().map(|trust| trust.authorities.as_str()),
                    rotation: requests.as_ref().and_then(|requests| requests.rotation.as_deref()),
                    lease: lease.as_deref(),
                    pools: self.pools.all().iter().map(|pool| (**pool).clone()).collect(),
                    last: last.as_ref(),
                };
                config::plan(observed, |ranges| self.peer_watch.has_peer_in(ranges))
            }
            None => Err(format!("there is no Node {}; wait for its kubelet, or correct --node-name", self.key)),
        };
        self.awaited.lock().wait(planned.as_ref().err().cloned());
        if let Ok(config) = &planned {
            *last = Some(config.clone());
        }
        let announced = node.map_or_else(Announced::default, |node| annotations::announced(&node.annotations));
        self.channels.updates.send_config(planned.ok(), announced);
        Action::AwaitChange
    }

    /// Starts or ends the watch as the settings ask.
    fn hub_trust(&self, settings: Option<&Settings>) -> Option<Trust> {
        let (mut watch, key) = (self.hub_trust.lock(), self.cluster.own_key(TRUST_CONFIG_MAP));
        if !settings?.uses_hub_relay() {
            *watch = None;
            return None;
        }
        let (config_maps, _) = watch.get_or_insert_with(|| {
            let (config_maps, queue) = (self.caches.cache(Scope::one(&kind::CONFIG_MAP, &key)), self.queue.clone());
            let subscription = config_maps.subscribe(move |_| queue.add(Task::SendConfig));
            (config_maps, subscription)
        });
        Trust::from_data(config_maps.get(&key)?.data.as_ref()?)
    }

    async fn report_paths(&self) -> Result<Action, ApiError> {
        let request = self.requests.get(&self.key).and_then(|requests| requests.paths.clone());
        if let Some(request) = request {
            let paths = self.channels.engine.report().await;
            let answer = serde_json::to_string(&PathAnswer { version: path_report::VERSION, request, paths })?;
            let metadata = PatchMetadata {
                annotations: [(path_report::ANNOTATION, Some(answer))].into(),
                ..PatchMetadata::default()
            };
            self.requests.observe(&self.cluster.call(patch_node_status(&self.key, metadata, None)?).await?);
        }
        Ok(Action::AwaitChange)
    }

    async fn update_node(&self) -> Result<Action, ApiError> {
        let Some(node) = self.node.get(&self.key) else { return Ok(Action::AwaitChange) };
        let (host, probes) = (self.channels.status.borrow().clone(), self.channels.probe_results.borrow().clone());
        let condition = self.condition.get(&self.key);
        let Some(patch) = status::plan(&node, condition.as_deref(), host.as_ref(), probes, Timestamp::now()) else {
            return Ok(Action::AwaitChange);
        };
        let mut result = Ok(Action::AwaitChange);
        if !patch.is_empty() {
            // The annotations differ although the status is the same, so someone else has edited them.
            let is_repair = !patch.annotations.is_empty() && *self.last_published.lock() == host;
            let response = match patch.send(&self.cluster, &self.key).await {
                // The admission policy of release 0.1 refuses the report, which must not hold up the rest.
                Err(refusal @ ApiError::Refused(_)) if patch.has_more_than_report() => {
                    result = Err(refusal);
                    patch.without_report().send(&self.cluster, &self.key).await?
                }
                response => response?,
            };
            self.node.observe(&response);
            self.condition.observe(&response);
            self.metrics.count_repairs(Repair::Annotations, is_repair.into());
        }
        *self.last_published.lock() = host;
        result
    }

    async fn renew_claims(&self) -> Result<Action, ApiError> {
        let Some(lease) = self.granted_lease() else { return Ok(Action::AwaitChange) };
        claims::renew(&self.cluster, &lease.subnets).await?;
        let settings = self.settings.get(&config_key()).unwrap_or_else(|| Settings::default().into());
        let interval = claims::renewal_interval(settings.network.lease_duration.into(), lease.wants_heartbeats);
        Ok(Action::Requeue(jittered(interval)))
    }

    /// Tells the operator that the agent is stopping. If that fails, the peers' probes will show it.
    pub async fn announce_shutdown(&self) {
        if let Some(lease) = self.granted_lease() {
            let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, claims::mark_stopped(&self.cluster, &lease.subnets)).await;
        }
    }

    /// Only a granted lease has claims. The claim on a subnet that is in conflict belongs to another node.
    fn granted_lease(&self) -> Option<Arc<OwnLease>> {
        self.own_lease.get(&self.key).filter(|lease| lease.state == LeaseState::Granted)
    }
}
