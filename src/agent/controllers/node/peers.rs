//! Sends the peers to the host controller, and removes a peer only once its Node is known to be deleted.
//!
//! A missing SubnetLease is the only reason for which the agent asks about another Node. Usually the lease is gone
//! because the Node is, and one request confirms that. If a Node outlives its lease, or many leases go at once, a
//! single watch of all Nodes' metadata is used instead.

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Task, retained::RetainedPeers, views::PeerLease};
use crate::{
    agent::{controllers::channels::UpdateChannel, desired::Peers},
    controller::{Action, Queue},
    k8s::{
        cache::{self, Cache, CacheFactory, Scope, Subscription},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
        view::MetadataOnly,
    },
};

/// A running operator creates a deleted lease again within this time, and then no request is needed.
const GRACE: Duration = Duration::from_millis(500);
const RECHECK_DELAY: Duration = Duration::from_millis(100);
const MAX_SINGLE_REQUESTS: usize = 16;
/// The watch stays open this long after its last use, so that leases which are deleted one by one need only one list.
const WATCH_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const LIST_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct PeerWatch {
    cluster: Cluster,
    caches: CacheFactory,
    leases: Cache<PeerLease>,
    updates: Arc<UpdateChannel>,
    queue: Queue<Task>,
    retained: Arc<Mutex<RetainedPeers>>,
    node_watch: Mutex<Option<NodeWatch>>,
}

struct NodeWatch {
    nodes: Cache<()>,
    last_used: Instant,
    _subscription: Subscription,
}

impl PeerWatch {
    pub fn new(
        cluster: Cluster,
        caches: CacheFactory,
        leases: Cache<PeerLease>,
        saved: Peers,
        updates: Arc<UpdateChannel>,
        queue: &Queue<Task>,
    ) -> Self {
        let retained = Arc::new(Mutex::new(RetainedPeers::new(saved, Instant::now())));
        Self { cluster, caches, leases, updates, queue: queue.clone(), retained, node_watch: Mutex::default() }
    }

    /// Sends the saved peers and every lease to the host controller, and then each change. Changes bypass the queue, so
    /// that a route follows its lease at once.
    pub fn subscribe(&self) -> Subscription {
        let (retained, updates, queue) = (self.retained.clone(), self.updates.clone(), self.queue.clone());
        for (name, peer) in retained.lock().iter() {
            updates.send_peer(name.clone(), Some(peer.clone()));
        }
        queue.add_after(Task::CheckDepartures, GRACE);
        self.leases.subscribe(move |change| {
            let (name, old, new) = (&change.key.name, change.old.map(Arc::as_ref), change.new.map(Arc::as_ref));
            let mut retained = retained.lock();
            let is_retained = retained.on_lease_change(name, old, new, Instant::now());
            if !is_retained {
                updates.send_peer(name.clone(), new.map(|lease| lease.peer.clone()));
            }
            if !retained.is_empty() {
                queue.add_after(Task::CheckDepartures, GRACE);
            }
        })
    }

    /// Whether any peer, with or without a lease, has a subnet in one of `ranges`.
    pub fn has_peer_in(&self, ranges: &[IpNet]) -> bool {
        let is_inside = |subnet: IpNet| ranges.iter().any(|range| range.contains(&subnet));
        self.retained.lock().iter().any(|(_, peer)| peer.subnets().any(is_inside))
            || self.leases.all().iter().any(|lease| lease.subnets().any(is_inside))
    }

    /// Releases the retained peers whose Node is deleted, or whose subnet another node holds.
    pub async fn check_departures(&self, own_node_exists: bool) -> Result<Action, ApiError> {
        if self.retained.lock().is_empty() {
            let mut watch = self.node_watch.lock();
            watch.take_if(|watch| watch.last_used.elapsed() >= WATCH_IDLE_TIMEOUT);
            return Ok(if watch.is_some() { Action::Requeue(WATCH_IDLE_TIMEOUT) } else { Action::AwaitChange });
        }
        let cutoff = Instant::now() - GRACE;
        let overdue = self.retained.lock().retained_since(cutoff);
        // While this machine's own Node is missing, the Nodes may be in the middle of a restore.
        let result = if own_node_exists { self.release_deleted(&overdue).await } else { Ok(Action::AwaitChange) };
        if !self.retained.lock().retained_since(cutoff).is_empty() {
            let held = self.leases.all().iter().flat_map(|lease| lease.subnets()).collect();
            let superseded = self.retained.lock().superseded(held);
            superseded.iter().for_each(|name| self.release(name));
        }
        // Come back to start the watch's idle timeout, or for the peers that are still within their grace period.
        let retained = self.retained.lock();
        if retained.is_empty() || retained.iter().count() > retained.retained_since(cutoff).len() {
            self.queue.add_after(Task::CheckDepartures, RECHECK_DELAY);
        }
        result
    }

    async fn release_deleted(&self, names: &[Arc<str>]) -> Result<Action, ApiError> {
        let use_single_requests = self.node_watch.lock().is_none() && names.len() <= MAX_SINGLE_REQUESTS;
        if use_single_requests && self.release_one_by_one(names).await? {
            return Ok(Action::AwaitChange);
        }
        let nodes = self.watch_nodes();
        if !nodes.is_synced() {
            return Ok(Action::Requeue(LIST_POLL_INTERVAL));
        }
        for name in names {
            if nodes.get(&ObjectKey::global(name.clone())).is_none() {
                self.release(name);
            }
        }
        Ok(Action::Requeue(WATCH_IDLE_TIMEOUT))
    }

    /// Stops at the first Node that exists. Returns whether all of the Nodes were deleted.
    async fn release_one_by_one(&self, names: &[Arc<str>]) -> Result<bool, ApiError> {
        for name in names {
            let scope = Scope::one(&kind::NODE, &ObjectKey::global(name.clone())).metadata_only();
            if !cache::list::<MetadataOnly, _>(&self.cluster, &scope).await?.is_empty() {
                return Ok(false);
            }
            self.release(name);
        }
        Ok(true)
    }

    /// Starts the watch of all Nodes, or keeps it open.
    fn watch_nodes(&self) -> Cache<()> {
        let mut watch = self.node_watch.lock();
        let watch = watch.get_or_insert_with(|| {
            tracing::warn!("some peers have no SubnetLease; their routes stay for as long as their Nodes exist");
            let nodes = self.caches.cache_with(Scope::all(&kind::NODE).metadata_only(), |_, _| Ok(Some(())));
            let queue = self.queue.clone();
            let subscription = nodes.subscribe(move |_| queue.add_after(Task::CheckDepartures, RECHECK_DELAY));
            NodeWatch { nodes, last_used: Instant::now(), _subscription: subscription }
        });
        watch.last_used = Instant::now();
        watch.nodes.clone()
    }

    /// Stops retaining the peer. It then follows its lease, or is removed if it has none.
    fn release(&self, name: &Arc<str>) {
        let mut retained = self.retained.lock();
        if retained.release(name) {
            let lease = self.leases.get(&ObjectKey::global(name.clone()));
            self.updates.send_peer(name.clone(), lease.map(|lease| lease.peer.clone()));
            // The peer may have been the last node of a deleted pool.
            self.queue.add(Task::SendConfig);
        }
    }
}
