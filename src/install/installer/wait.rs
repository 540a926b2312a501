//! Waits until the operator and the agents run the image that was applied.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::Pod,
};
use tokio::time::Instant;

use super::{Error, deployment};
use crate::{
    controller::{
        conditions::{self, READY},
        election,
    },
    install::{AGENT, OPERATOR, pod},
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::{ApiError, ErrorClass},
        kind,
        view::{MoorlineConfig, NodeConditions},
    },
    settings::config_key,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn wait_until_ready(cluster: &Cluster, timeout: Duration, progress: fn(&str)) -> Result<(), Error> {
    let (started, mut shown) = (Instant::now(), String::new());
    loop {
        let awaited = match what_is_awaited(cluster).await {
            Ok(None) => return Ok(()),
            Ok(Some(awaited)) => awaited,
            Err(error) if error.class() == ErrorClass::Permanent => return Err(error.into()),
            Err(error) => format!("Waiting for the API server: {error}."),
        };
        if started.elapsed() >= timeout {
            return Err(Error::NotReady(awaited));
        }
        if awaited != shown {
            progress(&awaited);
            shown = awaited;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn what_is_awaited(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    let operator: Deployment = cluster.get(&kind::DEPLOYMENT, &cluster.own_key(OPERATOR)).await?.unwrap_or_default();
    let wanted = operator.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or_default();
    let status = operator.status.clone().filter(|status| status.observed_generation >= operator.metadata.generation);
    let status = status.unwrap_or_default();
    let [all, updated, available] =
        [status.replicas, status.updated_replicas, status.available_replicas].map(Option::unwrap_or_default);
    if [all, updated, available] != [wanted; 3] {
        let mut failures = status.conditions.into_iter().flatten().filter(|found| found.type_ == "ReplicaFailure");
        let cause = failures.next().and_then(|failure| failure.message).or(pod_problem(cluster, "operator").await?);
        let new_and_ready = (available - (all - updated)).max(0);
        return Ok(Some(sentence(&format!("{new_and_ready} of {wanted} replicas of the operator are ready"), cause)));
    }

    let config: Option<MoorlineConfig> = cluster.get(&kind::MOORLINE_CONFIG, &config_key()).await?;
    let ready = config.as_ref().and_then(|config| conditions::find(&config.status.conditions, READY));
    let (Some(config), Some(ready), Some(_)) = (&config, ready, election::leader(cluster).await?) else {
        return Ok(Some("Waiting for a replica to become the leader.".into()));
    };
    let config_problem = (ready.status != "True").then(|| ready.message.clone());
    let Some(agents) = cluster.get::<DaemonSet>(&kind::DAEMON_SET, &cluster.own_key(AGENT)).await? else {
        let has_agents =
            config.status.effective.as_ref().and_then(|settings| settings.network.as_ref()?.agent.as_ref()?.enabled);
        let is_asked_for = deployment::container(&operator).and_then(|container| container.args.as_ref());
        let is_asked_for = is_asked_for.is_some_and(|words| words.iter().any(|word| word == "--agent-enabled"));
        let is_off =
            config.spec.as_ref().ok().and_then(|spec| spec.network.as_ref()?.agent.as_ref()?.enabled) == Some(false);
        let is_due = has_agents == Some(true) || (is_asked_for && !is_off);
        return Ok(config_problem.or(is_due.then(|| "Waiting for the operator to create the agents.".into())));
    };

    // Some edge nodes are always offline. Their agents are replaced when they return.
    let nodes: Vec<NodeConditions> = list(cluster, &Scope::all(&kind::NODE)).await?;
    let offline = nodes.iter().filter(|node| node.find("Ready").is_some_and(|ready| ready.status == "Unknown")).count();
    let status = agents.status.clone().filter(|status| status.observed_generation >= agents.metadata.generation);
    let Some(status) = status.filter(|_| runs_operators_image(&agents, &operator)) else {
        return Ok(Some(sentence("Waiting for the operator to update the agents", config_problem)));
    };
    let done = status.updated_number_scheduled.min(status.number_available).unwrap_or_default();
    let desired = status.desired_number_scheduled;
    if usize::try_from(desired - done).is_ok_and(|lacking| lacking > offline) {
        return Ok(Some(sentence(
            &format!("{done} of {desired} agents are ready"),
            pod_problem(cluster, "agent").await?.or(config_problem),
        )));
    }
    Ok(config_problem.filter(|_| done == desired))
}

fn runs_operators_image(agents: &DaemonSet, operator: &Deployment) -> bool {
    let Some(operator) = deployment::container(operator) else { return true };
    let has_own_image = operator.args.iter().flatten().any(|word| word.split('=').next() == Some("--agent-image"))
        || operator.env.iter().flatten().any(|variable| variable.name == "RELATED_IMAGE_AGENT");
    let containers = agents.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
    has_own_image || containers.into_iter().any(|agent| agent.image == operator.image)
}

async fn pod_problem(cluster: &Cluster, component: &str) -> Result<Option<String>, ApiError> {
    let scope =
        Scope::all(&kind::POD).in_namespace(Some(&cluster.namespace)).with_labels(&pod::selector_text(component));
    Ok(list::<Pod, _>(cluster, &scope).await?.iter().find_map(pod::why_not_running))
}

fn sentence(state: &str, cause: Option<String>) -> String {
    match cause {
        Some(cause) => format!("{state}. {}.", cause.trim().trim_end_matches('.')),
        None => format!("{state}."),
    }
}
