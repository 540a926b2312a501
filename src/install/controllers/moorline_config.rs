//! Makes the MoorlineConfig if it is missing, keeps what it owns, and sums that up in its status.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        apps::v1::DaemonSet,
        core::v1::{Pod, Service},
    },
    jiff::Timestamp,
};
use parking_lot::Mutex;

use crate::install::{
    AGENT, DNS_SERVICE, HUB_SERVICE,
    owned::agent_health::{self, FailingPod},
    owned::{ROLLOUT_DELAY, Slot, daemon_set, policy, service},
    pod,
    settings_check::{self, ClusterFacts, FactSource},
    uninstall::signal,
};
use crate::{
    api::{AgentCounts, DnsConfig, MoorlineConfig, MoorlineConfigSpec, MoorlineConfigStatus},
    controller::{
        Queue, conditions,
        conditions::{ConditionUpdate, READY},
        queue::Outcome,
        writer::Writer,
    },
    k8s::{
        cache::{Cache, Scope, Subscription, list},
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        kind,
        owner::Identity,
        view,
    },
    operator::Operator,
    settings::{AgentSettings, LiveSettings, OWNER_ID_ANNOTATION, Settings, config_key, is_valid_owner_id},
};

const CRD_RECHECK: Duration = Duration::from_secs(1);

/// What this operator runs, and so what the MoorlineConfig must provide for.
#[derive(Clone, Copy)]
pub struct Serves {
    pub subnets: bool,
    pub dns_port: Option<u16>,
    pub hub_port: Option<u16>,
}

struct ConfigLoop<'a> {
    operator: &'a Operator,
    live: &'a LiveSettings,
    serves: Serves,
    agent_image: Mutex<Option<String>>,
    writer: Writer,
    queue: Queue<ObjectKey>,
    dns: Slot<Service>,
    hub: Slot<Service>,
    agents: Option<AgentSlots>,
    /// Followed only while a setting depends on them.
    facts: Mutex<Option<Arc<FactSource>>>,
}

struct AgentSlots {
    policy: Slot<ValidatingAdmissionPolicy>,
    binding: Slot<ValidatingAdmissionPolicyBinding>,
    daemon_set: Slot<DaemonSet>,
    /// Watched only while agents are enabled.
    failing_pods: Mutex<Option<(Cache<FailingPod>, Subscription)>>,
}

pub async fn run(operator: Operator, live: LiveSettings, serves: Serves, agent_image: Option<String>) {
    let (operator, live, agent_image) = (&operator, &live, &agent_image);
    let Operator { cache_factory, cluster, metrics, .. } = operator;
    let term = |writer| async move {
        let agents = serves.subnets.then(|| AgentSlots {
            policy: Slot::new(cache_factory, &kind::ADMISSION_POLICY, ObjectKey::global(AGENT)),
            binding: Slot::new(cache_factory, &kind::ADMISSION_POLICY_BINDING, ObjectKey::global(AGENT)),
            daemon_set: Slot::new(cache_factory, &kind::DAEMON_SET, cluster.own_key(AGENT)),
            failing_pods: Mutex::default(),
        });
        let [dns, hub] =
            [DNS_SERVICE, HUB_SERVICE].map(|name| Slot::new(cache_factory, &kind::SERVICE, cluster.own_key(name)));
        let (queue, agent_image) = (Queue::new("config", metrics), Mutex::new(agent_image.clone()));
        let this = ConfigLoop {
            operator,
            live,
            serves,
            agent_image,
            writer,
            queue: queue.clone(),
            dns,
            hub,
            agents,
            facts: Mutex::default(),
        };
        let _agents = this
            .agents
            .as_ref()
            .map(|slots| [slots.policy.wake(&queue), slots.binding.wake(&queue), slots.daemon_set.wake(&queue)]);
        let _services = [this.dns.wake(&queue), this.hub.wake(&queue)];
        let _config = live.configs.subscribe(move |change| queue.add(change.key.clone()));
        this.queue.add(config_key());
        this.queue.run(1, |key| this.reconcile(key)).await;
    };
    operator.while_leader(term).await;
}

/// A refusal's text may differ each time, and each new status wakes another pass. So the first message stands
/// for as long as the `opening` is the same.
fn steady(config: &view::MoorlineConfig, reason: &'static str, opening: &str, error: &ApiError) -> ConditionUpdate {
    let standing = conditions::find(&config.status.conditions, READY).filter(|ready| {
        ready.observed_generation == Some(config.meta.generation) && ready.message.starts_with(opening)
    });
    ConditionUpdate::new_false(
        reason,
        standing.map_or_else(|| format!("{opening}: {error}."), |ready| ready.message.clone()),
    )
}

fn write_failed(config: &view::MoorlineConfig, error: &ApiError) -> ConditionUpdate {
    let opening = match error.class() {
        ErrorClass::Permanent => "An object that it owns is refused",
        ErrorClass::Conflict | ErrorClass::Transient => "An object that it owns cannot be kept for now",
    };
    steady(config, "WriteFailed", opening, error)
}

impl ConfigLoop<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let configs = &self.live.configs;
        let Some(config) = configs.get(&key) else {
            let spec = self.spec_of_new_config().await?;
            self.writer.create(configs, &key, &MoorlineConfig::new(&key.name, spec)).await?;
            return Ok(None);
        };
        let is_retained = configs.is_retained(&key);
        let (mut settings, applied) = self.live.judge(&config);
        let facts = self.gather_facts(&settings).await;
        let flags = &self.live.flags;
        let last =
            config.status.effective.as_ref().map_or_else(|| flags.clone(), |effective| flags.overlaid(effective));
        let outage = settings_check::refuse_outage(&mut settings.network, &last.network, &facts);
        let uninstalled = signal::verdict(&config);
        let mut agents = None;
        let mut outcomes = Vec::new();
        if uninstalled.is_none() && !config.meta.deleting {
            let owner = (!is_retained).then(|| config.meta.identity(&kind::MOORLINE_CONFIG));
            let of_agents = self.keep_agents(owner, &settings.network.agent, &mut agents).await;
            outcomes.extend(self.keep_services(owner, &settings).await.into_iter().chain([of_agents]));
        }
        if is_retained {
            return self.restore(&config).await;
        }
        let error = outcomes.iter().find_map(|outcome| outcome.clone().err());
        // New settings must reach the agents, even if all else has to wait for the next pass.
        if let Some(error) = error.clone().filter(|error| error.class() == ErrorClass::Conflict)
            && config.status.effective == Some(settings.to_spec())
        {
            return Err(error.into());
        }
        let failed = error.as_ref().map(|error| write_failed(&config, error));
        let faults = failed.into_iter().chain(outcomes.into_iter().flatten().flatten());
        let ready = uninstalled
            .into_iter()
            .chain((!applied.is_true).then(|| applied.clone()))
            .chain(outage)
            .chain(faults)
            .next();
        let ready = ready.or_else(|| settings_check::without_effect(&settings, flags, self.serves, &facts));
        let generation = config.meta.generation;
        let status = |ready, effective| MoorlineConfigStatus {
            observed_generation: Some(generation),
            effective,
            agents,
            conditions: conditions::build(&config.status.conditions, generation, Timestamp::now(), [(READY, ready)]),
        };
        let in_force = status(ready.unwrap_or(applied), Some(settings.to_spec()));
        let written = self.writer.update_status(configs, &config, in_force).await;
        // `effective` has the spec's schema, which no flag has been held to.
        if let Err(refusal @ ApiError::Refused(_)) = &written {
            let invalid = steady(&config, "Invalid", "A flag of the operator cannot be used", refusal);
            self.writer.update_status(configs, &config, status(invalid, config.status.effective.clone())).await?;
        }
        written?;
        error.map_or(Ok(None), |error| Err(error.into()))
    }

    async fn gather_facts(&self, settings: &Settings) -> ClusterFacts {
        if !self.serves.subnets || !settings_check::depends_on_nodes(&settings.network) {
            *self.facts.lock() = None;
            return ClusterFacts::default();
        }
        let start = || Arc::new(FactSource::new(&self.operator.cache_factory, &self.queue));
        let source = self.facts.lock().get_or_insert_with(start).clone();
        source.gather().await
    }

    /// Makes the MoorlineConfig again as it was, as soon as its CRD is back.
    async fn restore(&self, lost: &view::MoorlineConfig) -> Outcome {
        let configs = &self.live.configs;
        if configs.crd_installed_at().is_some() {
            let spec = lost.spec.clone().unwrap_or_else(|_| self.live.current.borrow().to_spec());
            let mut config = MoorlineConfig::new(&lost.meta.key.name, spec);
            config.metadata.labels = Some(lost.meta.labels.clone().into_iter().collect());
            config.metadata.annotations = Some(lost.meta.annotations.clone().into_iter().collect());
            self.writer.create(configs, &lost.meta.key, &config).await?;
        }
        Ok(Some(CRD_RECHECK))
    }

    /// A new MoorlineConfig is empty but for the owner ID of the one that was lost, since under another ID every
    /// published name would be in conflict. After a restart only the DnsProviders remember that ID.
    async fn spec_of_new_config(&self) -> Result<MoorlineConfigSpec, ApiError> {
        let in_force = self.live.current.borrow().dns.clone();
        let mut owner_id = in_force.owner_id;
        if in_force.owner_id_is_default && self.serves.dns_port.is_some() {
            let providers = Scope::all(&kind::DNS_PROVIDER).metadata_only();
            let providers = match list::<view::Bare>(&self.operator.cluster, &providers).await {
                Err(ApiError::CrdsMissing) => Vec::new(),
                providers => providers?,
            };
            let recorded =
                providers.iter().filter_map(|provider| provider.metadata.annotations.get(OWNER_ID_ANNOTATION));
            let recorded: BTreeSet<_> = recorded.collect();
            if let Some(only) = recorded.first().filter(|only| recorded.len() == 1 && is_valid_owner_id(only)) {
                owner_id.clone_from(only);
            }
        }
        if owner_id == self.live.flags.dns.owner_id {
            return Ok(MoorlineConfigSpec::default());
        }
        let dns = DnsConfig { owner_id: Some(owner_id), ..DnsConfig::default() };
        Ok(MoorlineConfigSpec { dns: Some(dns), ..MoorlineConfigSpec::default() })
    }

    async fn keep_services(
        &self,
        owner: Option<Identity<'_>>,
        settings: &Settings,
    ) -> [Result<Option<ConditionUpdate>, ApiError>; 2] {
        let keep = async |slot: &Slot<Service>, wanted| {
            let fault = slot.keep(&self.writer, owner, wanted).await?;
            Ok(fault.or_else(|| service::awaited_address(&slot.present()?.object)))
        };
        [
            keep(&self.dns, self.serves.dns_port.map(|port| service::dns(settings.dns.service_type, port))).await,
            keep(&self.hub, self.serves.hub_port.map(|port| service::hub(settings.edge.service_type, port))).await,
        ]
    }

    async fn keep_agents(
        &self,
        owner: Option<Identity<'_>>,
        settings: &AgentSettings,
        counts: &mut Option<AgentCounts>,
    ) -> Result<Option<ConditionUpdate>, ApiError> {
        let Some(slots) = &self.agents else {
            let message =
                "Agents need the subnet loops. Add subnet to the operator's --controllers, or disable the agent.";
            return Ok(settings.enabled.then(|| ConditionUpdate::new_false("Invalid", message)));
        };
        let writer = &self.writer;
        // Once made, the policy stays: the tokens of agents that are being stopped are still good.
        let needs_policy = settings.enabled || slots.policy.present().is_some();
        let wanted_policy = needs_policy.then(|| policy::policy(&self.operator.cluster.namespace));
        let unguarded = match slots.policy.keep(writer, owner, wanted_policy).await? {
            None => slots.binding.keep(writer, owner, needs_policy.then(policy::binding)).await?,
            fault => fault,
        };
        if !settings.enabled {
            *slots.failing_pods.lock() = None;
            return slots.daemon_set.keep(writer, owner, None).await;
        }
        if unguarded.is_some() {
            return Ok(unguarded);
        }
        let Some(image) = self.agent_image().await? else {
            let message = "The operator does not run in a pod whose image the agents could use. Give it --agent-image.";
            return Ok(Some(ConditionUpdate::new_false("NoAgentImage", message)));
        };
        let fault = slots.daemon_set.keep(writer, owner, Some(daemon_set::wanted(settings, &image))).await?;
        let Some(set) = slots.daemon_set.present().filter(|_| fault.is_none()) else { return Ok(fault) };
        let failing = slots.failing_pods.lock().get_or_insert_with(|| self.watch_pods()).0.all();
        let (found, fault) = agent_health::health(&set.object, failing.first().map(|pod| &**pod));
        *counts = Some(found);
        Ok(fault)
    }

    fn watch_pods(&self) -> (Cache<FailingPod>, Subscription) {
        let Operator { cache_factory, cluster, .. } = self.operator;
        let scope =
            Scope::all(&kind::POD).in_namespace(Some(&cluster.namespace)).with_labels(&pod::selector_text("agent"));
        let (pods, queue) =
            (cache_factory.cache_with(scope, |key, json| FailingPod::decode(&key.name, json)), self.queue.clone());
        let subscription = pods.subscribe(move |_| queue.add_after(config_key(), ROLLOUT_DELAY));
        (pods, subscription)
    }

    /// By default the agents run the operator's own image, so that naming one image upgrades both.
    async fn agent_image(&self) -> Result<Option<String>, ApiError> {
        let cluster = &self.operator.cluster;
        if self.agent_image.lock().is_none()
            && let Ok(name) = std::env::var("POD_NAME")
        {
            let containers = cluster.get::<Pod>(&kind::POD, &cluster.own_key(&name)).await?.and_then(|pod| pod.spec);
            let own =
                containers.into_iter().flat_map(|spec| spec.containers).find(|container| container.name == "operator");
            *self.agent_image.lock() = own.and_then(|container| container.image);
        }
        Ok(self.agent_image.lock().clone())
    }
}
