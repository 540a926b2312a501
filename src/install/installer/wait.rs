//! Waits until the operator and the agents run the image that was applied.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::Pod,
};
use tokio::time::Instant;

use super::{Error, deployment};
use crate::{
    api::reasons::config::ConfigReason::{AgentsNotReady, AgentsUpdating, NoEffect},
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

enum State {
    Waiting(String),
    /// With the MoorlineConfig's complaint about a setting that does no harm.
    Ready(Option<String>),
}

/// Returns a warning, if there is one.
pub async fn wait_until_ready(
    cluster: &Cluster,
    timeout: Duration,
    progress: fn(&str),
) -> Result<Option<String>, Error> {
    let (started, mut shown) = (Instant::now(), String::new());
    loop {
        let asked = Instant::now();
        let awaited = match state(cluster).await {
            Ok(State::Ready(warning)) => return Ok(warning),
            Ok(State::Waiting(awaited)) => awaited,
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
        // In a large cluster a poll lists thousands of Nodes and pods, which must not keep the API server busy.
        let pause = POLL_INTERVAL.max(4 * asked.elapsed());
        tokio::time::sleep(pause.min(timeout.saturating_sub(started.elapsed()))).await;
    }
}

async fn state(cluster: &Cluster) -> Result<State, ApiError> {
    let operator: Deployment = cluster.get(&kind::DEPLOYMENT, &cluster.own_key(OPERATOR)).await?.unwrap_or_default();
    if let Some(awaited) = awaited_replicas(cluster, &operator).await? {
        return Ok(State::Waiting(awaited));
    }
    let flags = deployment::container(&operator).and_then(|container| container.args.as_deref()).unwrap_or_default();
    let has_election = !flags.join("=").contains("--leader-elect=false");
    let has_leader = !has_election || election::leader(cluster).await?.is_some();
    let config: Option<MoorlineConfig> = cluster.get(&kind::MOORLINE_CONFIG, &config_key()).await?;
    let ready = config.as_ref().and_then(|config| conditions::find(&config.status.conditions, READY));
    let (Some(config), Some(ready), true) = (&config, ready, has_leader) else {
        return Ok(State::Waiting("Waiting for a replica to become the leader.".into()));
    };

    let agents = cluster.get::<DaemonSet>(&kind::DAEMON_SET, &cluster.own_key(AGENT)).await?;
    let in_config = config.spec.as_ref().ok().and_then(|spec| spec.network.as_ref()?.agent.as_ref()?.enabled);
    let awaited = match &agents {
        Some(agents) => awaited_agents(cluster, agents, &operator).await?,
        None if in_config.unwrap_or(flags.iter().any(|flag| flag == "--agent-enabled")) => {
            Some("Waiting for the operator to create the agents.".into())
        }
        None => None,
    };
    let problem = (ready.status != "True").then(|| ready.message.clone());
    // With every agent that is online done, these can only be about the nodes that are offline.
    let is_harmless = matches!(ready.reason.parse(), Ok(NoEffect | AgentsUpdating | AgentsNotReady));
    Ok(match (awaited, problem) {
        (_, Some(problem)) if !is_harmless => State::Waiting(problem),
        (Some(awaited), _) => State::Waiting(awaited),
        // The operator has yet to notice that the last agent is ready.
        (None, Some(problem))
            if ready.reason.parse() != Ok(NoEffect)
                && agents.as_ref().is_some_and(|agents| lacking(agents) == Some(0)) =>
        {
            State::Waiting(problem)
        }
        (None, problem) => State::Ready(problem),
    })
}

async fn awaited_replicas(cluster: &Cluster, operator: &Deployment) -> Result<Option<String>, ApiError> {
    let wanted = operator.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or_default();
    let status = operator.status.clone().filter(|status| status.observed_generation >= operator.metadata.generation);
    let status = status.unwrap_or_default();
    let [all, updated, available] =
        [status.replicas, status.updated_replicas, status.available_replicas].map(Option::unwrap_or_default);
    if [all, updated, available] == [wanted; 3] {
        return Ok(None);
    }
    let mut failures = status.conditions.into_iter().flatten().filter(|found| found.type_ == "ReplicaFailure");
    let of_pods = pods(cluster, "operator").await?.iter().find_map(pod::why_not_running);
    let cause = failures.next().and_then(|failure| failure.message).or(of_pods);
    let new_and_ready = (available - (all - updated)).max(0);
    Ok(Some(sentence(&format!("{new_and_ready} of {wanted} replicas of the operator are ready"), cause)))
}

/// How many agents are not both updated and ready. `None` while the DaemonSet's status is out of date.
fn lacking(agents: &DaemonSet) -> Option<usize> {
    let status = agents.status.as_ref().filter(|status| status.observed_generation >= agents.metadata.generation)?;
    let done = status.updated_number_scheduled.min(status.number_available).unwrap_or_default();
    Some(usize::try_from(status.desired_number_scheduled - done).unwrap_or_default())
}

async fn awaited_agents(
    cluster: &Cluster,
    agents: &DaemonSet,
    operator: &Deployment,
) -> Result<Option<String>, ApiError> {
    let Some(lacking) = lacking(agents).filter(|_| runs_operators_image(agents, operator)) else {
        return Ok(Some("Waiting for the operator to update the agents.".into()));
    };
    if lacking == 0 {
        return Ok(None);
    }
    // Some edge nodes are always offline. Their agents are replaced when they return.
    let nodes: Vec<NodeConditions> = list(cluster, &Scope::all(&kind::NODE)).await?;
    let is_offline = |node: &&NodeConditions| node.find("Ready").is_some_and(|ready| ready.status == "Unknown");
    let offline: HashSet<&str> = nodes.iter().filter(is_offline).map(|node| &*node.key.name).collect();
    let pods = pods(cluster, "agent").await?;
    let node_of = |pod: &Pod| pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
    let (excused, online): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| offline.contains(&*node_of(pod)));
    let cause = online.into_iter().find_map(pod::why_not_running);
    let desired = agents.status.as_ref().map_or(0, |status| status.desired_number_scheduled);
    Ok((lacking > excused.len()).then(|| sentence(&format!("{lacking} of {desired} agents are not ready yet"), cause)))
}

fn runs_operators_image(agents: &DaemonSet, operator: &Deployment) -> bool {
    let Some(operator) = deployment::container(operator) else { return true };
    let has_own_image = operator.args.iter().flatten().any(|word| word.split('=').next() == Some("--agent-image"))
        || operator.env.iter().flatten().any(|variable| variable.name == "RELATED_IMAGE_AGENT");
    let containers = agents.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
    has_own_image || containers.into_iter().any(|agent| agent.image == operator.image)
}

async fn pods(cluster: &Cluster, component: &str) -> Result<Vec<Pod>, ApiError> {
    let scope = Scope::all(&kind::POD).in_namespace(Some(&cluster.namespace));
    list(cluster, &scope.with_labels(&pod::selector_text(component))).await
}

fn sentence(state: &str, cause: Option<String>) -> String {
    match cause {
        Some(cause) => format!("{state}. {}.", cause.trim().trim_end_matches('.')),
        None => format!("{state}."),
    }
}
