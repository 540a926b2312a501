//! Tells an EdgeSync that has deliberately released a node from one that is merely absent.

use k8s_openapi::jiff::Timestamp;

use super::Hub;
use crate::{
    edge::{
        origin::{Origin, is_in_restore_grace},
        spec::node_selector,
    },
    k8s::key::ObjectKey,
};

/// What has become of an [`Origin`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OriginState {
    Current,
    /// Someone deleted the EdgeSync or the Node, or changed the labels or the selector.
    Withdrawn,
    /// The EdgeSync was recreated, and it or the Node is young, so other objects may not have been restored yet.
    Restoring,
    /// The EdgeSync, the Node or its labels are absent, and nothing shows that this is deliberate.
    Missing,
}

/// How the cluster's object of some name compares with the UID in the origin.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    Absent,
    Same,
    /// It has another UID, and is so new that it may be part of a restore.
    Young,
    /// It has another UID, and is not new.
    Other,
}

impl Found {
    fn compare(uid: &str, created: Timestamp, origin_uid: &str) -> Self {
        if uid == origin_uid {
            Self::Same
        } else if is_in_restore_grace(created) {
            Self::Young
        } else {
            Self::Other
        }
    }
}

#[derive(Clone, Copy)]
struct Evidence {
    was_deleted: bool,
    sync: Found,
    node: Found,
    /// Whether the EdgeSync selects the Node. `None` if either is absent, or the EdgeSync is invalid.
    selects: Option<bool>,
}

impl OriginState {
    pub fn of(hub: &Hub, node: &str, origin: &Origin) -> Self {
        let sync_key = ObjectKey::global(&*origin.sync);
        let (sync, node) = (hub.syncs.get(&sync_key), hub.nodes().all.get(&ObjectKey::global(node)));
        let was_deleted = sync.as_ref().is_some_and(|sync| sync.meta.deleting)
            || hub.deleted_syncs().uids().contains(&origin.sync_uid);
        let mut evidence = Evidence { was_deleted, sync: Found::Absent, node: Found::Absent, selects: None };
        if let Some(node) = &node {
            evidence.node = Found::compare(&node.uid, node.created, &origin.node_uid);
        }
        // An EdgeSync that was deleted with its CRD stays in the cache. It is no proof that a missing Node was deleted.
        if let Some(sync) = &sync
            && (node.is_some() || !hub.syncs.was_deleted_with_crd(&sync_key))
        {
            evidence.sync = Found::compare(&sync.meta.uid, sync.meta.created, &origin.sync_uid);
        }
        if let (Some(sync), Some(node)) = (&sync, &node) {
            evidence.selects = node_selector(sync).ok().map(|selector| selector.matches(&node.labels));
        }
        decide(evidence)
    }
}

fn decide(Evidence { was_deleted, sync, node, selects }: Evidence) -> OriginState {
    use Found::{Absent, Other, Same, Young};
    match (sync, node, selects) {
        _ if was_deleted => OriginState::Withdrawn,
        // The EdgeSync has outlived the Node, so this is still the cluster in which the Node was deleted.
        (Same, Absent, _) => OriginState::Withdrawn,
        (Same | Other, Same, Some(false)) => OriginState::Withdrawn,
        // A young Node under the same EdgeSync is not a restore, but a machine that has joined again.
        (Young, _, Some(true)) | (Other, Young, Some(true)) => OriginState::Restoring,
        (_, _, Some(true)) => OriginState::Current,
        _ => OriginState::Missing,
    }
}

#[cfg(test)]
mod tests {
    use super::{Found::*, OriginState::*, *};

    #[test]
    fn only_a_deliberate_change_withdraws_an_origin() {
        for (scenario, was_deleted, sync, node, selects, expected) in [
            ("nothing changed", false, Same, Same, Some(true), Current),
            ("the EdgeSync was deleted", true, Absent, Same, None, Withdrawn),
            ("the label was removed", false, Same, Same, Some(false), Withdrawn),
            ("the Node was deleted", false, Same, Absent, None, Withdrawn),
            ("the EdgeSync cannot be read", false, Same, Same, None, Missing),
            ("an empty cluster", false, Absent, Absent, None, Missing),
            ("only the Node is back", false, Absent, Young, None, Missing),
            ("only the EdgeSync is back", false, Young, Absent, None, Missing),
            ("the Node is late", false, Other, Absent, None, Missing),
            ("the labels are not back", false, Young, Young, Some(false), Missing),
            ("the labels are late", false, Other, Other, Some(false), Missing),
            ("both are back", false, Young, Young, Some(true), Restoring),
            ("the Node came last", false, Other, Young, Some(true), Restoring),
            ("the node joined again", false, Same, Young, Some(true), Current),
            ("the restore is long over", false, Other, Other, Some(true), Current),
            ("a new EdgeSync has long left the Node out", false, Other, Same, Some(false), Withdrawn),
        ] {
            assert_eq!(decide(Evidence { was_deleted, sync, node, selects }), expected, "{scenario}");
        }
    }
}
