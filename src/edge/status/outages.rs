//! When each node fell out of sync. Two controllers share this, so that a Node's condition and an EdgeSync's
//! `status.lagging` give the same time.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    controller::conditions,
    edge::hub::{Hub, Name},
    k8s::key::ObjectKey,
};

/// The time is `None` for a node that was in sync when this leader last saw it.
#[derive(Default)]
pub struct Outages(Mutex<HashMap<Name, Option<Timestamp>>>);

impl Outages {
    /// The start of a node's outage. Call this only for a node that is out of sync: the first call records the time.
    pub fn get_or_record_start(&self, hub: &Hub, node: &Name) -> Timestamp {
        let mut outages = self.0.lock();
        let known = outages.get(node).copied();
        if let Some(Some(since)) = known {
            return since;
        }
        let condition = hub.nodes().conditions.get(&ObjectKey::global(node.clone()));
        let mut since = condition.filter(|condition| !condition.is_true).and_then(|condition| condition.since);
        if since.is_none() && known.is_none() {
            // An earlier leader may have listed the node as lagging without having written its condition.
            let syncs = hub.syncs.all();
            let listed = syncs.iter().flat_map(|sync| &sync.status.lagging).find(|lagging| *lagging.name == **node);
            since = listed.map(|lagging| lagging.since.0);
        }
        let since = since.unwrap_or_else(|| conditions::stored(Timestamp::now()).0);
        outages.insert(node.clone(), Some(since));
        since
    }

    pub fn end(&self, node: &Name) {
        self.0.lock().insert(node.clone(), None);
    }

    pub fn forget(&self, node: &str) {
        self.0.lock().remove(node);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
