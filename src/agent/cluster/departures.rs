//! Finds out whether the Nodes of peers with no lease still exist. It is the only time that the agent asks about them.
//!
//! A lease usually goes because its Node has, and one request confirms that. When a Node outlives its lease, or many
//! leases go at once, one list and one watch of the Nodes' metadata serve for all of them.

use std::{sync::Arc, time::Duration};

use serde::de::IgnoredAny;
use tokio::time::Instant;

use super::{Connection, Job};
use crate::{
    controller::queue::Outcome,
    k8s::{
        cache,
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind,
    },
};

/// A running operator makes a deleted lease again within this time, and then nothing needs to be asked.
const SETTLE: Duration = Duration::from_millis(500);
const MAX_SINGLE_REQUESTS: usize = 16;
/// The watch outlasts the last missing lease, so that leases which are deleted one by one need only one list.
const WATCH_LINGER: Duration = Duration::from_secs(60);
const LIST_POLL: Duration = Duration::from_secs(2);

pub struct NodeWatch {
    nodes: Cache<()>,
    last_needed: Instant,
    _subscription: Subscription,
}

impl Connection {
    /// Passes the saved peers and every lease to the keeper, and then each change.
    pub(super) fn follow_peers(&self) -> Subscription {
        let (roster, inbox, queue) = (self.roster.clone(), self.inbox.clone(), self.queue.clone());
        roster.lock().peers().for_each(|(name, peer)| inbox.post_peer(name.clone(), Some(peer.clone())));
        self.queue.add_after(Job::CheckNodes, SETTLE);
        self.peers.subscribe(move |change| {
            let (name, old, new) = (&change.key.name, change.old.map(Arc::as_ref), change.new.map(Arc::as_ref));
            let mut roster = roster.lock();
            if !roster.keeps(name, old, new, Instant::now()) {
                inbox.post_peer(name.clone(), new.map(|lease| lease.peer.clone()));
            }
            if !roster.is_empty() {
                queue.add_after(Job::CheckNodes, SETTLE);
            }
        })
    }

    pub(super) async fn check_nodes(&self) -> Outcome {
        if self.roster.lock().is_empty() {
            let mut watch = self.node_watch.lock();
            watch.take_if(|watch| watch.last_needed.elapsed() >= WATCH_LINGER);
            return Ok(watch.as_ref().map(|_| WATCH_LINGER));
        }
        let settled = Instant::now() - SETTLE;
        let due = self.roster.lock().kept_since(settled);
        // While this machine's own Node is missing, the Nodes may be in the middle of a restore.
        let outcome = if self.node.get(&self.own).is_some() { self.release_deleted(&due).await } else { Ok(None) };
        if !self.roster.lock().kept_since(settled).is_empty() {
            let leases = self.peers.all();
            let superseded = self.roster.lock().superseded(leases.iter().flat_map(|lease| lease.subnets()).collect());
            superseded.iter().for_each(|name| self.release(name));
        }
        let roster = self.roster.lock();
        if roster.is_empty() || roster.peers().count() > roster.kept_since(settled).len() {
            self.queue.add_after(Job::CheckNodes, SETTLE / 5);
        }
        Ok(outcome?)
    }

    /// Returns when to look again.
    async fn release_deleted(&self, names: &[Arc<str>]) -> Result<Option<Duration>, ApiError> {
        if self.node_watch.lock().is_none()
            && names.len() <= MAX_SINGLE_REQUESTS
            && self.release_one_by_one(names).await?
        {
            return Ok(None);
        }
        let nodes = self.watched_nodes();
        if !nodes.is_synced() {
            return Ok(Some(LIST_POLL));
        }
        for name in names.iter().filter(|name| nodes.get(&ObjectKey::global((*name).clone())).is_none()) {
            self.release(name);
        }
        Ok(Some(WATCH_LINGER))
    }

    /// Stops at the first Node that exists. Returns whether all were gone.
    async fn release_one_by_one(&self, names: &[Arc<str>]) -> Result<bool, ApiError> {
        for name in names {
            let scope = Scope::one(&kind::NODE, &ObjectKey::global(name.clone())).metadata_only();
            if !cache::list::<IgnoredAny>(&self.cluster, &scope).await?.is_empty() {
                return Ok(false);
            }
            self.release(name);
        }
        Ok(true)
    }

    fn watched_nodes(&self) -> Cache<()> {
        let mut watch = self.node_watch.lock();
        let watch = watch.get_or_insert_with(|| {
            tracing::warn!("some peers have no SubnetLease; their routes stay for as long as their Nodes exist");
            let nodes = self.cache_factory.cache_with(Scope::all(&kind::NODE).metadata_only(), |_, _| Ok(Some(())));
            let queue = self.queue.clone();
            let subscription = nodes.subscribe(move |_| queue.add_after(Job::CheckNodes, SETTLE / 5));
            NodeWatch { nodes, last_needed: Instant::now(), _subscription: subscription }
        });
        watch.last_needed = Instant::now();
        watch.nodes.clone()
    }

    /// From now on the peer is what its lease says, if it has one.
    fn release(&self, name: &Arc<str>) {
        let mut roster = self.roster.lock();
        if roster.release(name) {
            let lease = self.peers.get(&ObjectKey::global(name.clone()));
            self.inbox.post_peer(name.clone(), lease.map(|lease| lease.peer.clone()));
            // It may have been the last node of a deleted pool.
            self.queue.add(Job::Follow);
        }
    }
}
