//! The changes that one connected node has not been sent yet.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio::sync::Notify;

use super::batch::{RoundRobin, Update};
use crate::edge::{
    item::Item,
    object::Id,
    origin::ORIGIN,
    protocol::stream::{MAX_STREAMS_PER_NODE, Ticket},
};

pub struct Outbox {
    /// Wakes the session.
    pub session: Arc<Notify>,
    /// For each object that may have changed, the hash of the version that the node has.
    pub dirty: BTreeMap<Id, Option<u64>>,
    /// The dirty objects that may be missing from the node's set although the hub saw no deletion. A restore may
    /// still bring them back.
    pub unexplained: BTreeSet<Id>,
    pub round_robin: RoundRobin,
    /// The callers that wait for a stream to the node's kubelet.
    pub calls: Vec<Ticket>,
}

/// Says whether a node keeps the objects whose absence is unexplained.
#[derive(Default)]
pub struct Retention {
    /// The origins that may be being restored. If there is any, the node keeps those objects. It keeps these origins
    /// too, so that its next session reaches the same decision.
    pub origins: BTreeSet<Id>,
    /// One of these origins has not been restored yet.
    pub awaits_origin: bool,
}

impl Outbox {
    pub fn new(session: Arc<Notify>, dirty: BTreeMap<Id, Option<u64>>) -> Self {
        Self { session, dirty, unexplained: BTreeSet::new(), round_robin: RoundRobin::default(), calls: Vec::new() }
    }

    pub fn queue_call(&mut self, ticket: Ticket) {
        // While a session is stuck, the oldest callers have long given up.
        if self.calls.len() >= MAX_STREAMS_PER_NODE {
            self.calls.remove(0);
        }
        self.calls.push(ticket);
        self.session.notify_one();
    }

    /// False if a later session of the same node has taken over.
    pub fn belongs_to(&self, session: &Arc<Notify>) -> bool {
        Arc::ptr_eq(&self.session, session)
    }

    /// Takes out every change, except the deletions that must wait.
    ///
    /// `is_unreadable` says that the hub could not list an object's kind. `is_superseded` says that an object has a
    /// successor under another name. `find` looks an object up in the node's set.
    pub fn take_updates<'a>(
        &mut self,
        retention: &Retention,
        is_unreadable: impl Fn(&Id) -> bool,
        is_superseded: impl Fn(&Id) -> bool,
        find: impl Fn(&Id) -> Option<&'a Arc<Item>>,
    ) -> Vec<Update> {
        let (mut updates, mut origin_deletions) = (Vec::new(), Vec::new());
        let mut unexplained = std::mem::take(&mut self.unexplained);
        for (id, old_hash) in std::mem::take(&mut self.dirty) {
            let item = find(&id);
            if item.map(|item| item.object.hash) == old_hash {
                continue;
            }
            let may_come_back = item.is_none() && unexplained.remove(&id) && !is_superseded(&id);
            if may_come_back && retention.origins.contains(&id) {
                origin_deletions.push(Update { id, old_hash, item: None });
            } else if may_come_back && !id.is(&ORIGIN) && (!retention.origins.is_empty() || is_unreadable(&id)) {
                self.defer_deletion(id, old_hash);
            } else {
                updates.push(Update { item: item.cloned(), id, old_hash });
            }
        }
        // Once everything is back, the restore is over. Its origins are deleted, so later deletions need not wait.
        if retention.awaits_origin || !self.unexplained.is_empty() {
            origin_deletions.into_iter().for_each(|origin| self.defer_deletion(origin.id, origin.old_hash));
        } else {
            updates.extend(origin_deletions);
        }
        updates
    }

    fn defer_deletion(&mut self, id: Id, old_hash: Option<u64>) {
        self.unexplained.insert(id.clone());
        self.dirty.insert(id, old_hash);
    }
}
