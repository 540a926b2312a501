//! Writes this node's annotations, its report and its `NetworkUnavailable` condition, in one patch.

use ipnet::IpNet;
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
    agent::{fault::Fault, keeper::Report, probe::Findings},
    controller::{queue::Outcome, writer::PatchType},
    k8s::{
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind,
        view::Node,
    },
    wellknown::{agent_report, agent_report::AgentReport},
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

#[derive(Clone, Serialize)]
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

/// Until the first probes have ended, those of the last run stand, so that a restart writes nothing.
fn full_report(node: &Node, report: &Report, findings: Option<Findings>) -> AgentReport {
    let mut full = report.details.clone();
    match findings {
        Some(Findings { peers, fault }) => {
            (full.peers, full.fault) = (peers, full.fault.or(fault.map(|fault| fault.to_report())))
        }
        None => full.peers = node.agent_report.as_ref().and_then(|last| last.peers.clone()),
    }
    full
}

impl Connection {
    /// `announced` is the last report that the Node was seen to show.
    pub(super) async fn announce(
        &self,
        report: Option<Report>,
        findings: Option<Findings>,
        announced: &Mutex<Option<Report>>,
    ) -> Outcome {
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
        let details = report.as_ref().map(|report| full_report(&node, report, findings));
        let details = details.filter(|details| node.agent_report.as_deref() != Some(details));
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
        let mut outcome = Ok(None);
        if !changes.is_empty() || condition.is_some() || details.is_some() {
            let is_repair = !changes.is_empty() && *announced.lock() == report;
            let mut with_details = changes.clone();
            if let Some(details) = details {
                with_details.insert(agent_report::ANNOTATION, Some(details.to_json().map_err(ApiError::from)?));
            }
            let answer = match patch(&self.cluster, &self.own, with_details, condition.clone()).await {
                // The admission policy of release 0.1 refuses the report, which must not hold up the announcement.
                Err(refusal @ ApiError::Refused(_)) if !changes.is_empty() || condition.is_some() => {
                    outcome = Err(refusal.into());
                    patch(&self.cluster, &self.own, changes, condition).await?
                }
                answer => answer?,
            };
            self.node.observe(&answer);
            self.condition.observe(&answer);
            self.meters.count_repairs("annotations", is_repair.into());
        }
        *announced.lock() = report;
        outcome
    }
}

/// Removes the report, the announcement and the condition from the Node, unless flannel has taken the node since.
/// Returns the Node's subnets, which are none if it is gone.
pub async fn retract(cluster: &Cluster, node: &str) -> Result<Vec<IpNet>, ApiError> {
    let key = ObjectKey::global(node);
    let json = match cluster.call(Call::get(&kind::NODE, kind::NODE.object_path(&key))).await {
        Err(ApiError::NotFound(_)) => return Ok(Vec::new()),
        answer => answer?,
    };
    let mut changes = Changes::from([(agent_report::ANNOTATION, None)]);
    let mut condition = None;
    if views::network_condition(&json)?.is_some_and(|present| present.reason.starts_with(REASON_PREFIX)) {
        condition = Some(ConditionPatch::Remove { r#type: NETWORK_UNAVAILABLE, directive: "delete" });
        changes.extend(annotations::WRITTEN.map(|key| (key, None)));
    }
    patch(cluster, &key, changes, condition).await?;
    Ok(serde_json::from_str::<Node>(&json)?.pod_cidrs)
}
