//! Writes this node's annotations and its `NetworkUnavailable` condition, in one patch.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    Connection,
    annotations::{self, Changes},
    follow::no_subnet,
    views::{self, NETWORK_UNAVAILABLE, NetworkCondition},
};
use crate::{
    agent::{fault::Fault, keeper::Report},
    runtime::{
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind,
        queue::Outcome,
        writer::PatchType,
    },
};

/// Starts each of the agent's reasons, which tells its condition from another program's.
const REASON_PREFIX: &str = "Moorline";

#[derive(Serialize)]
struct Patch {
    metadata: Metadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

#[derive(Serialize)]
struct Metadata {
    annotations: Changes,
}

#[derive(Serialize)]
struct Status {
    conditions: [ConditionPatch; 1],
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum ConditionPatch {
    Set {
        r#type: &'static str,
        status: &'static str,
        reason: String,
        message: String,
        last_heartbeat_time: Time,
        #[serde(skip_serializing_if = "Option::is_none")]
        last_transition_time: Option<Time>,
    },
    Remove {
        r#type: &'static str,
        #[serde(rename = "$patch")]
        directive: &'static str,
    },
}

async fn patch(
    cluster: &Cluster,
    node: &ObjectKey,
    annotations: Changes,
    condition: Option<ConditionPatch>,
) -> Result<String, ApiError> {
    let status = condition.map(|condition| Status { conditions: [condition] });
    let (path, patch) =
        (kind::NODE.object_path(node) + "/status", Patch { metadata: Metadata { annotations }, status });
    cluster.call(PatchType::Strategic.call(&kind::NODE, path, &patch)?).await
}

fn condition(fault: Option<&Fault>) -> NetworkCondition {
    let (reason, message) = fault.map_or(("IsUp", "the pod network is up"), |fault| (fault.reason, &fault.message));
    NetworkCondition {
        unavailable: fault.is_some(),
        reason: format!("{REASON_PREFIX}{reason}"),
        message: message.into(),
    }
}

impl Connection {
    /// `announced` is the last report that the Node was seen to show.
    pub(super) async fn announce(&self, report: Option<Report>, announced: &Mutex<Option<Report>>) -> Outcome {
        let Some(node) = self.node.get(&self.own) else { return Ok(None) };
        let (changes, wanted) = match &report {
            _ if node.pod_cidrs.is_empty() => {
                (Changes::new(), condition(Some(&Fault::new("NoSubnet", no_subnet(&node)))))
            }
            Some(report) if report.subnets == node.pod_cidrs => {
                (annotations::changes(&node.annotations, report), condition(report.fault.as_ref()))
            }
            _ => return Ok(None),
        };
        let present = self.condition.get(&self.own);
        let now = Time(Timestamp::now());
        let condition = (present.as_deref() != Some(&wanted)).then(|| ConditionPatch::Set {
            r#type: NETWORK_UNAVAILABLE,
            status: if wanted.unavailable { "True" } else { "False" },
            last_transition_time: present.is_none_or(|was| was.unavailable != wanted.unavailable).then(|| now.clone()),
            last_heartbeat_time: now,
            reason: wanted.reason,
            message: wanted.message,
        });
        if !changes.is_empty() || condition.is_some() {
            let is_repair = !changes.is_empty() && *announced.lock() == report;
            let answer = patch(&self.cluster, &self.own, changes, condition).await?;
            self.node.observe(&answer);
            self.condition.observe(&answer);
            self.meters.count_repairs("annotations", is_repair.into());
        }
        *announced.lock() = report;
        Ok(None)
    }
}

/// Removes the announcement and the condition from the Node, unless flannel has taken the node since.
pub async fn retract(cluster: &Cluster, node: &str) -> Result<(), ApiError> {
    let key = ObjectKey::global(node);
    let json = match cluster.call(Call::get(&kind::NODE, kind::NODE.object_path(&key))).await {
        Err(ApiError::NotFound(_)) => return Ok(()),
        answer => answer?,
    };
    if views::network_condition(&json)?.is_some_and(|present| present.reason.starts_with(REASON_PREFIX)) {
        let condition = ConditionPatch::Remove { r#type: NETWORK_UNAVAILABLE, directive: "delete" };
        patch(cluster, &key, annotations::WRITTEN.map(|key| (key, None)).into(), Some(condition)).await?;
    }
    Ok(())
}
