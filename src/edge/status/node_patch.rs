//! The patch that sets or removes a Node's condition `MoorlineEdgeSynced`.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use crate::{
    controller::conditions::{self, EDGE_SYNCED},
    edge::hub::SyncedCondition,
};

#[derive(Serialize)]
pub struct Patch<'a> {
    metadata: Metadata<'a>,
    status: Status<'a>,
}

#[derive(Serialize)]
struct Metadata<'a> {
    /// The UID is immutable, so the patch fails on another Node of the same name.
    uid: &'a str,
}

#[derive(Serialize)]
struct Status<'a> {
    conditions: [Entry<'a>; 1],
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Entry<'a> {
    Set {
        r#type: &'a str,
        status: &'a str,
        reason: &'a str,
        message: &'a str,
        last_heartbeat_time: Timestamp,
        last_transition_time: Option<Timestamp>,
    },
    Remove {
        r#type: &'a str,
        #[serde(rename = "$patch")]
        directive: &'a str,
    },
}

/// A strategic merge patch leaves the kubelet's conditions alone, as the kubelet's patches leave this one.
pub fn condition_patch<'a>(uid: &'a str, condition: Option<&'a SyncedCondition>, now: Timestamp) -> Patch<'a> {
    let entry = match condition {
        Some(condition) => Entry::Set {
            r#type: EDGE_SYNCED,
            status: if condition.is_true { "True" } else { "False" },
            reason: &condition.reason,
            message: &condition.message,
            last_heartbeat_time: conditions::stored(now).0,
            last_transition_time: condition.since,
        },
        None => Entry::Remove { r#type: EDGE_SYNCED, directive: "delete" },
    };
    Patch { metadata: Metadata { uid }, status: Status { conditions: [entry] } }
}
