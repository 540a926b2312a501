//! The health of the agents, from their DaemonSet and their pods.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ContainerStatus, PodStatus},
};
use serde::Deserialize;

use crate::{
    api::{AgentCounts, reasons::config::ConfigReason},
    controller::conditions::ConditionUpdate,
    install::AGENT,
    util::text::clipped,
};

/// An agent's pod that cannot run.
#[derive(Debug, PartialEq)]
pub struct FailingPod {
    name: String,
    node: String,
    cause: String,
}

impl FailingPod {
    /// Returns `None` for a healthy pod, which then takes no room in the cache.
    pub fn decode(name: &str, json: &str) -> serde_json::Result<Option<Self>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Pod {
            spec: Spec,
            status: PodStatus,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Spec {
            node_name: String,
        }
        let Pod { spec, status } = serde_json::from_str(json)?;
        let cause = status.container_statuses.into_iter().flatten().find_map(cause_of_failure);
        Ok(cause.map(|cause| Self { name: name.into(), node: spec.node_name, cause }))
    }
}

/// Why the container is waiting, with the last line that it logged before it exited.
fn cause_of_failure(container: ContainerStatus) -> Option<String> {
    let reason = container.state?.waiting?.reason?;
    if container.ready || reason == "ContainerCreating" {
        return None;
    }
    let termination_message = container.last_state.and_then(|state| state.terminated?.message).unwrap_or_default();
    Some(match termination_message.trim().lines().last() {
        Some(line) => format!("{reason}: {}", clipped(line, 400)),
        None => reason,
    })
}

pub fn counts(daemon_set: &DaemonSet) -> AgentCounts {
    let Some(status) = &daemon_set.status else { return AgentCounts::default() };
    let count = |number: i32| number.try_into().unwrap_or(0);
    AgentCounts {
        desired: count(status.desired_number_scheduled),
        ready: count(status.number_ready),
        updated: count(status.updated_number_scheduled.unwrap_or(0)),
    }
}

/// What is wrong with the agents, if anything.
pub fn problem(daemon_set: &DaemonSet, failing: Option<&FailingPod>) -> Option<ConditionUpdate<ConfigReason>> {
    let AgentCounts { desired, ready, updated } = counts(daemon_set);
    let observed_generation = daemon_set.status.as_ref().and_then(|status| status.observed_generation);
    let namespace = daemon_set.metadata.namespace.as_deref().unwrap_or_default();
    let describe = format!("`kubectl describe daemonset -n {namespace} {AGENT}`");
    let (reason, message) = if let Some(FailingPod { name, node, cause }) = failing {
        let message =
            format!("The agent on {node} cannot run ({cause}); see `kubectl describe pod -n {namespace} {name}`.");
        (ConfigReason::AgentsFailing, message)
    } else if observed_generation < daemon_set.metadata.generation || updated < desired {
        (ConfigReason::AgentsUpdating, format!("The agents are being rolled out. If that hangs, see {describe}."))
    } else if ready < desired {
        let message = format!(
            "{ready} of {desired} agents are ready. To find the others, see `moorline status`, the Connected column \
             of `kubectl get subnetleases`, or {describe}."
        );
        (ConfigReason::AgentsNotReady, message)
    } else if desired == 0 {
        let message = "No node runs an agent. Check network.agent.nodeSelector and tolerations against the nodes.";
        (ConfigReason::NoEffect, message.into())
    } else {
        return None;
    };
    Some(ConditionUpdate::new_false(reason, message))
}
