//! Reconciles the MoorlineConfig, and creates it if it is missing.
//!
//! - Watches: the MoorlineConfig and the objects that it owns; the agents' pods, while agents are enabled; Nodes and
//!   SubnetPools, while a setting must be checked against them.
//! - Owns: the Services `moorline-dns` and `moorline-hub`, and the agents' DaemonSet, admission policy and binding.
//! - Writes: those objects, and the MoorlineConfig's status. Agents read their settings from `status.effective`.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    api::{Backend, MoorlineConfigStatus, reasons::config::ConfigReason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, READY},
        writer::Writer,
    },
    install::{
        EnabledComponents, missing_config,
        owned::{DesiredAgents, DesiredObjects, EnsureOutcome, OwnedObjects, service},
        repeated_error::RepeatedError,
        settings_check::{self, ClusterFacts, FactSource},
        uninstall::signal,
    },
    k8s::{
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        kind,
        view::MoorlineConfig,
    },
    operator::Operator,
    settings::{LiveSettings, Resolved, Settings, allows_disruption, config_key},
};

const CRD_RECHECK: Duration = Duration::from_secs(1);

/// The first error of each write that keeps failing. This outlives a leadership term.
#[derive(Default)]
pub struct WriteErrors {
    owned_objects: RepeatedError,
    status: RepeatedError,
}

pub struct MoorlineConfigReconciler<'a> {
    operator: &'a Operator,
    writer: Writer,
    live: &'a LiveSettings,
    components: EnabledComponents,
    /// Also filled by the watches that a reconcile starts: those on pods, Nodes and SubnetPools.
    pub queue: Queue<ObjectKey>,
    owned: OwnedObjects<'a>,
    fact_source: Mutex<Option<Arc<FactSource>>>,
    errors: &'a WriteErrors,
}

impl Reconciler for MoorlineConfigReconciler<'_> {
    const NAME: &'static str = "config";
    const CONCURRENCY: usize = 1;
    type Key = ObjectKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        // No watch reports a MoorlineConfig that has never existed.
        queue.add(config_key());
        let mut watches = self.owned.watches(queue);
        watches.push(Watch::objects(&self.live.configs, queue));
        watches
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let configs = &self.live.configs;
        let Some(config) = configs.get(&key) else {
            let runs_dns = self.components.dns_port.is_some();
            let empty = missing_config::empty(&self.operator.cluster, self.live, runs_dns).await?;
            self.writer.create(configs, &key, &empty).await?;
            return Ok(Action::AwaitChange);
        };
        // A MoorlineConfig that was deleted with its CRD exists only in the cache. Children that named it as their owner
        // would be garbage-collected.
        let was_deleted_with_crd = configs.was_deleted_with_crd(&key);
        let owner = if was_deleted_with_crd { None } else { Some(config.meta.identity(&kind::MOORLINE_CONFIG)) };

        let resolved = self.live.resolve(&config);
        let facts = self.gather_facts(&config, &resolved.settings).await;
        let plan = plan(&config, resolved, &self.live.flags, self.components, &facts);

        let outcome = match &plan.desired {
            Some(desired) => self.owned.ensure(&self.writer, owner, desired).await,
            None => EnsureOutcome::default(),
        };
        if was_deleted_with_crd {
            if configs.crd_installed_at().is_some() {
                self.writer.create(configs, &key, &missing_config::restored(&config, self.live)).await?;
            }
            return Ok(Action::Requeue(CRD_RECHECK));
        }
        // A write conflict is retried at once, so it is not worth a status. But new settings must reach the agents.
        let had_conflict = outcome.error.as_ref().is_some_and(|error| error.class() == ErrorClass::Conflict);
        if !had_conflict || config.status.effective != Some(plan.settings.to_spec()) {
            self.write_status(&config, &plan, outcome.clone()).await?;
        }
        match outcome.error {
            Some(error) => Err(error.into()),
            None => Ok(Action::AwaitChange),
        }
    }
}

impl<'a> MoorlineConfigReconciler<'a> {
    pub fn new(
        operator: &'a Operator,
        writer: Writer,
        live: &'a LiveSettings,
        components: EnabledComponents,
        agent_image: Option<String>,
        errors: &'a WriteErrors,
    ) -> Self {
        let queue = Self::new_queue(&operator.metrics);
        Self {
            operator,
            writer,
            live,
            components,
            owned: OwnedObjects::new(operator, &queue, components, agent_image),
            queue,
            fact_source: Mutex::default(),
            errors,
        }
    }

    /// Subscribes to Nodes and SubnetPools only for as long as a setting depends on them.
    async fn gather_facts(&self, config: &MoorlineConfig, settings: &Settings) -> ClusterFacts {
        let network = &settings.network;
        let needs_facts = settings_check::depends_on_nodes(network)
            || settings_check::may_change_encryption(effective_backend(config), network.backend);
        if !self.components.subnets || !needs_facts {
            *self.fact_source.lock() = None;
            return ClusterFacts::default();
        }
        let subscribe = || Arc::new(FactSource::new(&self.operator.cache_factory, &self.queue));
        let source = self.fact_source.lock().get_or_insert_with(subscribe).clone();
        source.gather().await
    }

    async fn write_status(
        &self,
        config: &MoorlineConfig,
        plan: &Plan,
        mut outcome: EnsureOutcome,
    ) -> Result<(), ApiError> {
        match &mut outcome.error {
            Some(error) => *error = self.errors.owned_objects.first_of_series(&config.meta, error),
            None => self.errors.owned_objects.clear(),
        }
        let (configs, now) = (&self.live.configs, Timestamp::now());
        let mut status = build_status(config, plan.ready(&outcome), &outcome, now);
        status.effective = Some(plan.settings.to_spec());
        let result = self.writer.update_status(configs, config, status).await;
        match &result {
            Ok(()) => self.errors.status.clear(),
            // The flags first meet the CRD's schema in `status.effective`, so a refusal means that a flag is invalid.
            Err(error @ ApiError::Refused(_)) => {
                let error = self.errors.status.first_of_series(&config.meta, error);
                let message = format!("A flag of the operator cannot be used: {error}.");
                let ready = ConditionUpdate::new_false(ConfigReason::Invalid, message);
                self.writer.update_status(configs, config, build_status(config, ready, &outcome, now)).await?;
            }
            Err(_) => {}
        }
        result
    }
}

struct Plan {
    /// The settings to publish in `status.effective`.
    settings: Settings,
    /// `None` leaves the owned objects alone.
    desired: Option<DesiredObjects>,
    /// Why the spec is not fully in effect. This outranks any problem with an owned object.
    spec_problem: Option<ConditionUpdate<ConfigReason>>,
    /// `Ready`, if neither the spec nor an owned object has a problem.
    default_ready: ConditionUpdate<ConfigReason>,
}

fn plan(
    config: &MoorlineConfig,
    resolved: Resolved,
    flags: &Settings,
    components: EnabledComponents,
    facts: &ClusterFacts,
) -> Plan {
    let Resolved { mut settings, problem } = resolved;
    let previous = match &config.status.effective {
        Some(effective) => flags.overlaid(effective).network,
        None => flags.network.clone(),
    };
    let outage = settings_check::prevent_outage(&mut settings.network, &previous, facts);
    let requested_backend = settings.network.backend;
    let held_back = settings_check::prevent_clear_text(
        &mut settings.network,
        &previous,
        effective_backend(config),
        allows_disruption(config),
        facts,
    );
    let uninstalled = signal::acknowledgement(config);

    let is_active = uninstalled.is_none() && !config.meta.deleting;
    let desired = is_active.then(|| DesiredObjects {
        dns_service: components.dns_port.map(|port| service::dns(settings.dns.service_type, port)),
        hub_service: components
            .runs_hub(&settings)
            .then(|| service::hub(settings.edge.service_type, components.hub_port)),
        agents: DesiredAgents {
            settings: settings.network.agent.clone(),
            // The agents must have the device before they can announce that they are able to switch.
            needs_tun: [requested_backend, settings.network.backend].contains(&Backend::Wireguard),
        },
    });
    let default_ready = if is_active && settings.network.agent.enabled && !components.subnets {
        let message =
            "Agents need the subnet controllers. Add subnet to the operator's --controllers, or disable the agent.";
        ConditionUpdate::new_false(ConfigReason::Invalid, message)
    } else if let Some(message) = settings_check::find_ineffective(&settings, flags, components, facts) {
        ConditionUpdate::new_false(ConfigReason::NoEffect, message)
    } else {
        ConditionUpdate::new_true(ConfigReason::Applied, "Every setting is in effect.")
    };
    Plan { settings, desired, spec_problem: uninstalled.or(problem).or(outage).or(held_back), default_ready }
}

fn effective_backend(config: &MoorlineConfig) -> Option<Backend> {
    config.status.effective.as_ref()?.network.as_ref()?.backend
}

impl Plan {
    /// The `Ready` condition, which reports the most important problem.
    fn ready(&self, outcome: &EnsureOutcome) -> ConditionUpdate<ConfigReason> {
        if let Some(problem) = &self.spec_problem {
            return problem.clone();
        }
        if let Some(error) = &outcome.error {
            let message = match error.class() {
                ErrorClass::Permanent => format!("A request for an owned object is refused: {error}."),
                _ => format!("An owned object cannot be updated for now: {error}."),
            };
            return ConditionUpdate::new_false(ConfigReason::WriteFailed, message);
        }
        outcome.problem.as_ref().unwrap_or(&self.default_ready).clone()
    }
}

/// The next status, with `effective` unchanged.
fn build_status(
    config: &MoorlineConfig,
    ready: ConditionUpdate<ConfigReason>,
    outcome: &EnsureOutcome,
    now: Timestamp,
) -> MoorlineConfigStatus {
    let generation = config.meta.generation;
    MoorlineConfigStatus {
        observed_generation: Some(generation),
        effective: config.status.effective.clone(),
        agents: outcome.agents,
        conditions: conditions::build(&config.status.conditions, generation, now, [(READY, ready)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{k8s::view::Meta, settings::resolve};

    const ALL: EnabledComponents = EnabledComponents { subnets: true, dns_port: Some(53), edge: true, hub_port: 443 };
    const DNS_ONLY: EnabledComponents = EnabledComponents { subnets: false, edge: false, ..ALL };

    fn config(spec: &str) -> MoorlineConfig {
        MoorlineConfig {
            meta: Meta::default(),
            spec: Ok(serde_yaml::from_str(spec).unwrap()),
            status: Default::default(),
        }
    }

    /// Plans in a cluster that has an IPv6 pool.
    fn plan_for(config: &MoorlineConfig, components: EnabledComponents) -> Plan {
        let flags = Settings::default();
        let facts = ClusterFacts { pool_ranges: vec!["fd00:80::/48".parse().unwrap()], ..ClusterFacts::default() };
        plan(config, resolve(&flags, &flags, Some(config)), &flags, components, &facts)
    }

    #[test]
    fn only_enabled_components_get_a_service() {
        let desired = plan_for(&config("dns: {serviceType: NodePort}"), DNS_ONLY).desired.unwrap();
        assert_eq!(desired.dns_service.unwrap().spec.unwrap().type_.unwrap(), "NodePort");
        assert_eq!(desired.hub_service, None);
    }

    #[test]
    fn agents_need_the_subnet_component() {
        let plan = plan_for(&config("network: {agent: {enabled: true}}"), DNS_ONLY);
        assert_eq!(plan.ready(&EnsureOutcome::default()).reason, ConfigReason::Invalid);
    }

    #[test]
    fn an_outage_falls_back_to_the_published_value() {
        let mut config = config("network: {mtu: 1300}");
        config.status.effective = Some(serde_yaml::from_str("network: {mtu: 1400}").unwrap());
        let plan = plan_for(&config, ALL);
        assert_eq!(plan.settings.network.mtu, Some(1400));
        assert_eq!(plan.ready(&EnsureOutcome::default()).reason, ConfigReason::WouldCutNodes);
    }

    #[test]
    fn an_uninstall_is_acknowledged_even_with_an_invalid_spec() {
        let mut config = config("dns: {zone: a..b}");
        config.meta.annotations.insert(signal::ANNOTATION.into(), "true".into());
        let plan = plan_for(&config, ALL);
        assert!(plan.desired.is_none());
        assert_eq!(plan.ready(&EnsureOutcome::default()).reason, ConfigReason::Uninstalled);
    }

    #[test]
    fn a_terminating_config_creates_nothing() {
        let mut config = config("{}");
        config.meta.deleting = true;
        assert!(plan_for(&config, ALL).desired.is_none());
    }

    #[test]
    fn ready_reports_the_most_important_problem() {
        let healthy = EnsureOutcome::default();
        let problem = Some(ConditionUpdate::new_false(ConfigReason::AgentsUpdating, ""));
        let updating = EnsureOutcome { problem, ..EnsureOutcome::default() };
        let failing = EnsureOutcome { error: Some(ApiError::Unauthorized), ..updating.clone() };
        let ineffective = "network: {backend: host-gw, directRouting: true}";
        for (spec, outcome, reason) in [
            ("dns: {zone: a..b}", &failing, ConfigReason::Invalid),
            (ineffective, &failing, ConfigReason::WriteFailed),
            (ineffective, &updating, ConfigReason::AgentsUpdating),
            (ineffective, &healthy, ConfigReason::NoEffect),
            ("{}", &healthy, ConfigReason::Applied),
        ] {
            let ready = plan_for(&config(spec), ALL).ready(outcome);
            assert_eq!((ready.reason, ready.is_true), (reason, reason == ConfigReason::Applied));
        }
    }
}
