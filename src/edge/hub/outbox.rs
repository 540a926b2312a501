//! What one connected node may still have to be told.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::batch::{Turn, Update};
use crate::edge::{item::Item, object::Id, origin::ORIGIN};

const FIRST_RETRY: Duration = Duration::from_secs(3);
const LONGEST_RETRY: Duration = Duration::from_secs(120);
/// A transaction that fails waits one more second for each of these, and twice that after each further failure.
const RETRY_BYTES_PER_SECOND: usize = 256 << 10;

pub struct Outbox {
    /// Wakes the session, and tells it from a later one of the same node.
    pub session: Arc<Notify>,
    /// For each object that may have changed, the hash of what the node has.
    pub dirty: BTreeMap<Id, Option<u64>>,
    /// Of those, the objects that may be absent from the node's set although the hub saw no one delete them.
    pub unexplained: BTreeSet<Id>,
    pub turn: Turn,
}

/// Whether a node keeps the objects whose absence is unexplained.
#[derive(Default)]
pub struct Spared {
    /// The origins for whose sake it does. They are kept too, so that the next session comes to the same.
    pub origins: BTreeSet<Id>,
    /// One of them is not back yet.
    pub awaits_origin: bool,
}

impl Outbox {
    pub fn new(session: Arc<Notify>, dirty: BTreeMap<Id, Option<u64>>) -> Self {
        Self { session, dirty, unexplained: BTreeSet::new(), turn: Turn::default() }
    }

    /// Takes out all that differs, but for the deletions that are spared. `is_unread` tells the kinds that the hub
    /// could not list, and `is_replaced` the objects whose successor has another name.
    pub fn take<'a>(
        &mut self,
        spared: &Spared,
        is_unread: impl Fn(&Id) -> bool,
        is_replaced: impl Fn(&Id) -> bool,
        find: impl Fn(&Id) -> Option<&'a Arc<Item>>,
    ) -> Vec<Update> {
        let mut updates = Vec::new();
        let (mut unexplained, mut origins) = (std::mem::take(&mut self.unexplained), Vec::new());
        for (id, held) in std::mem::take(&mut self.dirty) {
            let item = find(&id);
            if item.map(|item| item.object.hash) == held {
                continue;
            }
            let is_in_doubt = item.is_none() && unexplained.remove(&id) && !is_replaced(&id);
            if is_in_doubt && spared.origins.contains(&id) {
                origins.push(Update { id, held, item: None });
            } else if is_in_doubt && !id.is(&ORIGIN) && (!spared.origins.is_empty() || is_unread(&id)) {
                self.keep(id, held);
            } else {
                updates.push(Update { item: item.cloned(), id, held });
            }
        }
        // Once everything is back the restore is over, and later deletions need not wait.
        if spared.awaits_origin || !self.unexplained.is_empty() {
            origins.into_iter().for_each(|origin| self.keep(origin.id, origin.held));
        } else {
            updates.extend(origins);
        }
        updates
    }

    fn keep(&mut self, id: Id, held: Option<u64>) {
        self.unexplained.insert(id.clone());
        self.dirty.insert(id, held);
    }
}

/// What failed transactions have shown of the free space on a node's disk.
#[derive(Clone, Copy)]
pub struct DiskSpace {
    bytes: usize,
    failures: u32,
    /// When what did not fit is tried again.
    pub retry_at: Instant,
}

impl DiskSpace {
    /// Halving finds out in a few steps which objects do fit.
    pub fn after_failure(earlier: Option<Self>, bytes: usize) -> Self {
        let failures = earlier.map_or(0, |earlier| earlier.failures + 1).min(16);
        let for_size = Duration::from_secs((bytes / RETRY_BYTES_PER_SECOND) as u64).saturating_mul(1 << failures);
        Self { bytes: bytes / 2, failures, retry_at: Instant::now() + (FIRST_RETRY + for_size).min(LONGEST_RETRY) }
    }

    pub fn limit(space: Option<Self>) -> usize {
        space.filter(|space| Instant::now() < space.retry_at).map_or(usize::MAX, |space| space.bytes)
    }
}
