//! Tells an EdgeSync that has let a node go from one that is only absent.

use super::{Hub, node_selector};
use crate::{
    edge::origin::{Origin, is_young},
    k8s::key::ObjectKey,
};

/// What has become of an [`Origin`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Current,
    /// Someone deleted the EdgeSync or the Node, or changed the labels or the selector.
    Withdrawn,
    /// The EdgeSync was made again, and it or the Node is young, so other objects may still be on their way.
    Restoring,
    /// The EdgeSync, the Node or its labels are absent, and nothing shows that this was meant.
    Missing,
}

#[derive(Clone, Copy, PartialEq)]
enum Found {
    Absent,
    Same,
    /// Another object of that name, made so lately that it may be part of a restore.
    Young,
    Other,
}

#[derive(Clone, Copy)]
struct Facts {
    was_deleted: bool,
    sync: Found,
    node: Found,
    /// `None` if the EdgeSync cannot be read.
    selects: Option<bool>,
}

impl Fate {
    pub fn of(hub: &Hub, node: &str, origin: &Origin) -> Self {
        let key = ObjectKey::global(&*origin.sync);
        let (sync, node) = (hub.syncs.get(&key), hub.nodes().all.get(&ObjectKey::global(node)));
        let found = |uid: &str, noted: &str, created| match uid == noted {
            true => Found::Same,
            false if is_young(created) => Found::Young,
            false => Found::Other,
        };
        let selector = sync.as_deref().and_then(|sync| node_selector(sync).ok());
        let mut facts = Facts {
            was_deleted: sync.as_ref().is_some_and(|sync| sync.meta.deleting)
                || hub.deleted().uids().contains(&origin.sync_uid),
            sync: sync.map_or(Found::Absent, |sync| found(&sync.meta.uid, &origin.sync_uid, sync.meta.created)),
            node: node.as_ref().map_or(Found::Absent, |node| found(&node.uid, &origin.node_uid, node.created)),
            selects: selector.zip(node).map(|(selector, node)| selector.matches(&node.labels)),
        };
        // An EdgeSync that went with its CRD is no proof that the cluster is whole.
        if facts.node == Found::Absent && hub.syncs.is_retained(&key) {
            facts.sync = Found::Absent;
        }
        decide(facts)
    }
}

fn decide(Facts { was_deleted, sync, node, selects }: Facts) -> Fate {
    use Found::{Absent, Other, Same, Young};
    match (sync, node, selects) {
        _ if was_deleted => Fate::Withdrawn,
        // The EdgeSync has outlived the Node, so this is still the cluster in which the Node was deleted.
        (Same, Absent, _) | (Same | Other, Same, Some(false)) => Fate::Withdrawn,
        // Beside the same EdgeSync, a new Node is a machine that has joined again, and nothing else is on its way.
        (Young, _, Some(true)) | (Other, Young, Some(true)) => Fate::Restoring,
        (_, _, Some(true)) => Fate::Current,
        _ => Fate::Missing,
    }
}

#[cfg(test)]
mod tests {
    use super::{Fate::*, Found::*, *};

    #[test]
    fn only_a_deliberate_change_withdraws_an_origin() {
        for (story, was_deleted, sync, node, selects, expected) in [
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
            assert_eq!(decide(Facts { was_deleted, sync, node, selects }), expected, "{story}");
        }
    }
}
