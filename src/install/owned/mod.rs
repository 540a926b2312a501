//! The objects that the MoorlineConfig owns.

mod agent_health;
mod agents;
mod daemon_set;
mod object;
mod policy;
pub mod service;

use agents::AgentObjects;
use k8s_openapi::api::core::v1::Service;
use object::{EnsureResult, OwnedObject};

use super::{EnabledComponents, HUB_SERVICE};
use crate::{
    api::{AgentCounts, reasons::config::ConfigReason},
    controller::{Queue, Watch, conditions::ConditionUpdate, writer::Writer},
    k8s::{error::ApiError, key::ObjectKey, kind, owner::Identity},
    operator::Operator,
    settings::AgentSettings,
    wellknown::DNS_SERVICE,
};

/// A Service that is `None` must not exist.
pub struct DesiredObjects {
    pub dns_service: Option<Service>,
    pub hub_service: Option<Service>,
    pub agents: DesiredAgents,
}

pub struct DesiredAgents {
    pub settings: AgentSettings,
    /// Their pods get `/dev/net/tun`, which only the backend wireguard needs.
    pub needs_tun: bool,
}

/// The state of the owned objects after [`OwnedObjects::ensure`].
#[derive(Clone, Default)]
pub struct EnsureOutcome {
    /// The first request that failed.
    pub error: Option<ApiError>,
    /// The first object that is not as desired, or not healthy.
    pub problem: Option<ConditionUpdate<ConfigReason>>,
    pub agents: Option<AgentCounts>,
}

pub struct OwnedObjects<'a> {
    dns_service: OwnedObject<Service>,
    hub_service: OwnedObject<Service>,
    /// `None` without the subnet component, as the operator may then have no permission to watch these objects.
    agents: Option<AgentObjects<'a>>,
}

impl<'a> OwnedObjects<'a> {
    pub fn new(
        operator: &'a Operator,
        queue: &Queue<ObjectKey>,
        components: EnabledComponents,
        agent_image: Option<String>,
    ) -> Self {
        let service = |name| OwnedObject::new(&operator.cache_factory, &kind::SERVICE, operator.cluster.own_key(name));
        Self {
            dns_service: service(DNS_SERVICE),
            hub_service: service(HUB_SERVICE),
            agents: components.subnets.then(|| AgentObjects::new(operator, queue.clone(), agent_image)),
        }
    }

    pub fn watches(&self, queue: &Queue<ObjectKey>) -> Vec<Watch<'static>> {
        let mut watches = vec![self.dns_service.watch(queue), self.hub_service.watch(queue)];
        if let Some(agents) = &self.agents {
            watches.extend(agents.watches(queue));
        }
        watches
    }

    /// Ensures each Service and the agents separately, so that one failure does not hold up the others.
    pub async fn ensure(
        &self,
        writer: &Writer,
        owner: Option<Identity<'_>>,
        desired: &DesiredObjects,
    ) -> EnsureOutcome {
        let mut observed = EnsureOutcome::default();
        let agents = match &self.agents {
            Some(agents) => agents.ensure(writer, owner, &desired.agents, &mut observed.agents).await,
            None => Ok(None),
        };
        let dns = ensure_service(&self.dns_service, writer, owner, desired.dns_service.as_ref()).await;
        let hub = ensure_service(&self.hub_service, writer, owner, desired.hub_service.as_ref()).await;
        for result in [dns, hub, agents] {
            match result {
                Ok(problem) => observed.problem = observed.problem.or(problem),
                Err(error) => observed.error = observed.error.or(Some(error)),
            }
        }
        observed
    }
}

async fn ensure_service(
    owned: &OwnedObject<Service>,
    writer: &Writer,
    owner: Option<Identity<'_>>,
    desired: Option<&Service>,
) -> EnsureResult {
    let problem = owned.ensure(writer, owner, desired).await?;
    Ok(problem.or_else(|| service::missing_load_balancer(&owned.get()?.object)))
}
