//! Runs the agents: first the admission policy that restricts them, and then their DaemonSet.

use std::sync::Arc;

use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    apps::v1::DaemonSet,
    core::v1::Pod,
};
use parking_lot::Mutex;

use super::{
    DesiredAgents,
    agent_health::{self, FailingPod},
    daemon_set,
    object::{EnsureResult, OwnedObject, ROLLOUT_DELAY},
    policy,
};
use crate::{
    api::{AgentCounts, reasons::config::ConfigReason},
    controller::{Queue, Watch, conditions::ConditionUpdate, writer::Writer},
    install::{AGENT, pod},
    k8s::{
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind,
        owner::Identity,
    },
    operator::Operator,
    settings::config_key,
};

pub struct AgentObjects<'a> {
    operator: &'a Operator,
    queue: Queue<ObjectKey>,
    /// From `--agent-image`, or else from the operator's own pod once that has been read.
    image: Mutex<Option<String>>,
    policy: OwnedObject<ValidatingAdmissionPolicy>,
    binding: OwnedObject<ValidatingAdmissionPolicyBinding>,
    daemon_set: OwnedObject<DaemonSet>,
    /// Watched only while agents are enabled.
    failing_pods: Mutex<Option<(Cache<FailingPod>, Subscription)>>,
}

impl<'a> AgentObjects<'a> {
    pub fn new(operator: &'a Operator, queue: Queue<ObjectKey>, image: Option<String>) -> Self {
        let Operator { cache_factory, cluster, .. } = operator;
        Self {
            operator,
            queue,
            image: Mutex::new(image),
            policy: OwnedObject::new(cache_factory, &kind::ADMISSION_POLICY, ObjectKey::global(AGENT)),
            binding: OwnedObject::new(cache_factory, &kind::ADMISSION_POLICY_BINDING, ObjectKey::global(AGENT)),
            daemon_set: OwnedObject::new(cache_factory, &kind::DAEMON_SET, cluster.own_key(AGENT)),
            failing_pods: Mutex::default(),
        }
    }

    pub fn watches(&self, queue: &Queue<ObjectKey>) -> [Watch<'static>; 3] {
        [self.policy.watch(queue), self.binding.watch(queue), self.daemon_set.watch(queue)]
    }

    /// Sets `counts` if the DaemonSet is as desired.
    pub async fn ensure(
        &self,
        writer: &Writer,
        owner: Option<Identity<'_>>,
        DesiredAgents { settings, needs_tun }: &DesiredAgents,
        counts: &mut Option<AgentCounts>,
    ) -> EnsureResult {
        let policy_problem = self.ensure_policy(writer, owner, settings.enabled).await?;
        if !settings.enabled {
            *self.failing_pods.lock() = None;
            return self.daemon_set.ensure(writer, owner, None).await;
        }
        // Without the policy, every agent could change every Node.
        if policy_problem.is_some() {
            return Ok(policy_problem);
        }
        let Some(image) = self.image().await? else {
            let message = "The operator does not run in a pod whose image the agents could use. Set --agent-image.";
            return Ok(Some(ConditionUpdate::new_false(ConfigReason::NoAgentImage, message)));
        };
        let desired = daemon_set::desired(settings, &image, *needs_tun);
        if let Some(problem) = self.daemon_set.ensure(writer, owner, Some(&desired)).await? {
            return Ok(Some(problem));
        }
        let Some(daemon_set) = self.daemon_set.get() else { return Ok(None) };
        *counts = Some(agent_health::counts(&daemon_set.object));
        Ok(agent_health::problem(&daemon_set.object, self.first_failing_pod().as_deref()))
    }

    async fn ensure_policy(&self, writer: &Writer, owner: Option<Identity<'_>>, agents_enabled: bool) -> EnsureResult {
        // The policy outlives the DaemonSet, because the tokens of terminating agents are still valid.
        let is_needed = agents_enabled || self.policy.get().is_some();
        let policy = is_needed.then(|| policy::policy(&self.operator.cluster.namespace));
        if let Some(problem) = self.policy.ensure(writer, owner, policy.as_ref()).await? {
            return Ok(Some(problem));
        }
        self.binding.ensure(writer, owner, is_needed.then(policy::binding).as_ref()).await
    }

    /// Starts the watch on the agents' pods if it is not running.
    fn first_failing_pod(&self) -> Option<Arc<FailingPod>> {
        let Operator { cache_factory, cluster, .. } = self.operator;
        let mut failing_pods = self.failing_pods.lock();
        let (pods, _) = failing_pods.get_or_insert_with(|| {
            let scope =
                Scope::all(&kind::POD).in_namespace(Some(&cluster.namespace)).with_labels(&pod::selector_text("agent"));
            let pods = cache_factory.cache_with(scope, |key, json| FailingPod::decode(&key.name, json));
            let queue = self.queue.clone();
            let subscription = pods.subscribe(move |_| queue.add_after(config_key(), ROLLOUT_DELAY));
            (pods, subscription)
        });
        pods.all().into_iter().next()
    }

    /// By default the agents run the operator's own image, so that changing one image upgrades both.
    async fn image(&self) -> Result<Option<String>, ApiError> {
        let cluster = &self.operator.cluster;
        if self.image.lock().is_none()
            && let Ok(pod_name) = std::env::var("POD_NAME")
            && let Some(Pod { spec: Some(spec), .. }) = cluster.get(&kind::POD, &cluster.own_key(&pod_name)).await?
        {
            let operator = spec.containers.into_iter().find(|container| container.name == "operator");
            *self.image.lock() = operator.and_then(|container| container.image);
        }
        Ok(self.image.lock().clone())
    }
}
