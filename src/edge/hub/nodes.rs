//! The caches of the Nodes, and of their condition `MoorlineEdgeSynced`.

use k8s_openapi::jiff::Timestamp;

use crate::{
    controller::conditions::EDGE_SYNCED,
    k8s::{
        cache::{Cache, CacheFactory, Scope},
        kind::NODE,
        view,
    },
};

/// A Node's condition `MoorlineEdgeSynced`, as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct SyncedCondition {
    pub is_true: bool,
    /// Text, since a later release may have written a reason that this one does not know.
    pub reason: String,
    pub message: String,
    pub since: Option<Timestamp>,
}

pub struct NodeCaches {
    pub all: Cache<view::Node>,
    /// Only the Nodes that have the condition.
    pub conditions: Cache<SyncedCondition>,
}

impl NodeCaches {
    pub fn watch(cache_factory: &CacheFactory) -> Self {
        Self {
            all: cache_factory.cache(Scope::all(&NODE)),
            conditions: cache_factory.cache_with(Scope::all(&NODE), |_, json| decode(json)),
        }
    }
}

fn decode(json: &str) -> serde_json::Result<Option<SyncedCondition>> {
    // Most Nodes are not edge nodes, and a text search is cheaper than decoding.
    if !json.contains(EDGE_SYNCED) {
        return Ok(None);
    }
    let conditions = serde_json::from_str::<view::NodeConditions>(json)?;
    Ok(conditions.find(EDGE_SYNCED).cloned().map(|condition| SyncedCondition {
        is_true: condition.status == "True",
        reason: condition.reason.unwrap_or_default(),
        message: condition.message.unwrap_or_default(),
        since: condition.last_transition_time.map(|time| time.0),
    }))
}
