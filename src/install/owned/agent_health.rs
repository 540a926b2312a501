//! The health of the agents, from their DaemonSet and their pods.

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::PodStatus};
use serde::Deserialize;

use crate::{api::AgentCounts, controller::conditions::ConditionUpdate, util::text::clipped};

/// An agent's pod that cannot run. Healthy ones are not kept.
#[derive(Debug, PartialEq)]
pub struct FailingPod {
    name: String,
    node: String,
    cause: String,
}

impl FailingPod {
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
        let cause = status.container_statuses.into_iter().flatten().filter(|container| !container.ready).find_map(
            |container| {
                let last_words = container.last_state.and_then(|state| state.terminated?.message);
                let last_line = last_words.as_deref().and_then(|words| words.trim().lines().last());
                let waiting = container.state?.waiting?.reason.filter(|reason| reason != "ContainerCreating")?;
                Some(last_line.map_or(waiting.clone(), |line| format!("{waiting}: {}", clipped(line, 400))))
            },
        );
        Ok(cause.map(|cause| Self { name: name.into(), node: spec.node_name, cause }))
    }
}

/// The counts, and what is wrong if anything is.
pub fn health(set: &DaemonSet, failing: Option<&FailingPod>) -> (AgentCounts, Option<ConditionUpdate>) {
    let status = set.status.clone().unwrap_or_default();
    let count = |number: i32| number.try_into().unwrap_or(0);
    let counts @ AgentCounts { desired, ready, updated } = AgentCounts {
        desired: count(status.desired_number_scheduled),
        ready: count(status.number_ready),
        updated: count(status.updated_number_scheduled.unwrap_or(0)),
    };
    let namespace = set.metadata.namespace.as_deref().unwrap_or_default();
    let look = format!("see `kubectl describe daemonset -n {namespace} {}`", crate::install::AGENT);
    let fault = if let Some(FailingPod { name, node, cause }) = failing {
        let message =
            format!("The agent on {node} cannot run ({cause}); see `kubectl describe pod -n {namespace} {name}`.");
        ConditionUpdate::new_false("AgentsFailing", message)
    } else if status.observed_generation < set.metadata.generation || updated < desired {
        ConditionUpdate::new_false("AgentsUpdating", format!("The agents are being rolled out. If that lasts, {look}."))
    } else if ready < desired {
        let message = format!(
            "{ready} of {desired} agents are ready. `moorline status` and the column Connected of \
             `kubectl get subnetleases` name the others' nodes; also {look}."
        );
        ConditionUpdate::new_false("AgentsNotReady", message)
    } else if desired == 0 {
        let message = "No node runs an agent. Check network.agent.nodeSelector and tolerations against the nodes.";
        ConditionUpdate::new_false("NoEffect", message)
    } else {
        return (counts, None);
    };
    (counts, Some(fault))
}
