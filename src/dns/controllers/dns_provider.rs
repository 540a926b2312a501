//! The DnsProvider controller.
//!
//! - Watches: DnsProviders and their sync state, through the model and the [`SyncTracker`]; the settings, for the
//!   owner ID; and the serials and refusals of secondary servers.
//! - Owns: one [`Publisher`] task for each external provider.
//! - Writes: a DnsProvider's status, which includes the serials of its built-in zones; its finalizer; and the
//!   annotations `moorline.dev/owner-id`, `moorline.dev/first-created` and `moorline.dev/held-by`.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::annotation_patch::AnnotationPatch;
use crate::{
    api::{DnsProviderStatus, ZoneStatus, reasons::dns::DnsReason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, READY},
        writer::Writer,
    },
    dns::{
        context::Context,
        leftovers::Clock,
        model::{FINALIZER, Model, ProviderConfig, RecordKey, holders, seniority, type_name},
        name::Name,
        server::{Serials, Zones, next_serial},
        sync::{provider_state::ProviderState, publisher::Publisher, tracker::SyncTracker},
    },
    k8s::{key::ObjectKey, view},
    settings::OWNER_ID_ANNOTATION,
    wellknown::DNS_SERVICE,
};

pub struct DnsProviderReconciler<'a> {
    context: &'a Arc<Context>,
    writer: &'a Writer,
    /// By the provider's name.
    publishers: Mutex<HashMap<Arc<str>, RunningPublisher>>,
}

struct RunningPublisher {
    provider: Arc<ProviderConfig>,
    _task: AbortOnDropHandle<()>,
}

impl Reconciler for DnsProviderReconciler<'_> {
    const NAME: &'static str = "dnsprovider";
    const CONCURRENCY: usize = 8;
    type Key = ObjectKey;

    /// A DnsProvider is also queued by the model's updater when the object changes, and by the tracker when its
    /// health or its records change.
    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        let queue_all = move || {
            for provider in self.context.providers.all() {
                queue.add(provider.meta.key.clone());
            }
        };
        vec![
            Watch::channel(self.context.operator.settings.clone(), queue_all),
            Watch::task(async move {
                loop {
                    tokio::select! {
                        () = self.context.serials.raised.notified() => {}
                        () = self.context.notify_refusals.changed.notified() => {}
                    }
                    queue_all();
                }
            }),
        ]
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let Self { context, writer, .. } = self;
        self.ensure_publisher(&key.name);
        let Some(object) = context.providers.get(&key) else {
            context.provider_metrics.forget(&key.name);
            return Ok(Action::AwaitChange);
        };
        let (owner_id, clock) = (context.owner_id(&key.name).ok(), context.clock());
        let planned = context.with_tracker(|model, tracker| {
            let served = context.server.zones.read();
            let zones = zone_statuses(served.as_ref()?, &object, &context.serials, clock.now);
            let provider = model.providers.get(&key.name).filter(|provider| provider.is_served());
            let server_problem = provider.and_then(|provider| server_problem(served.as_ref()?, provider, context));
            drop(served);
            plan(model, tracker, &object, Observed { zones, server_problem, owner_id, clock })
        });
        let Some(plan) = planned.flatten() else { return Ok(Action::AwaitChange) };
        if let Some(status) = &plan.status {
            context.provider_metrics.set_up(&key.name, conditions::is_true(&status.conditions, READY));
        }

        // Each write triggers another reconcile, which makes the next write.
        if writer.sync_finalizer(&context.providers, &object.meta, FINALIZER, plan.needs_finalizer).await? {
            return Ok(Action::AwaitChange);
        }
        if !plan.annotations.is_empty() {
            plan.annotations.write(writer, &context.providers, &object.meta).await?;
        } else if let Some(status) = plan.status {
            writer.update_status(&context.providers, &object, status).await?;
        }
        Ok(Action::AwaitChange)
    }
}

impl<'a> DnsProviderReconciler<'a> {
    pub fn new(context: &'a Arc<Context>, writer: &'a Writer) -> Self {
        Self { context, writer, publishers: Mutex::default() }
    }

    /// Keeps exactly one publisher running for the present version of an external provider.
    fn ensure_publisher(&self, name: &Arc<str>) {
        let current = self.context.with_tracker(|_, tracker| Some(tracker.state(name)?.provider.clone())).flatten();
        let mut publishers = self.publishers.lock();
        let Some(provider) = current else {
            publishers.remove(name);
            return;
        };
        if publishers.get(name).is_some_and(|running| Arc::ptr_eq(&running.provider, &provider)) {
            return;
        }
        let publisher =
            Publisher { context: self.context.clone(), writer: self.writer.clone(), provider: provider.clone() };
        let span = tracing::info_span!(parent: None, "publish", provider = %name);
        let task = tokio::spawn(publisher.run().instrument(span));
        publishers.insert(name.clone(), RunningPublisher { provider, _task: AbortOnDropHandle::new(task) });
    }
}

struct Observed {
    zones: Vec<ZoneStatus>,
    /// What keeps others from using a built-in provider's zones.
    server_problem: Option<Ready>,
    /// `None` if the annotation that should give the ID cannot be used.
    owner_id: Option<String>,
    clock: Clock,
}

struct Plan {
    /// `None` until the provider has been tried, and while it is being deleted without a problem.
    status: Option<DnsProviderStatus>,
    needs_finalizer: bool,
    annotations: AnnotationPatch,
}

type Ready = ConditionUpdate<DnsReason>;

/// Returns `None` if the model is behind `object`. The provider is queued again when the model catches up.
fn plan(model: &Model, tracker: &SyncTracker, object: &view::DnsProvider, observed: Observed) -> Option<Plan> {
    let Observed { zones, server_problem, owner_id, clock } = observed;
    let (meta, name) = (&object.meta, &object.meta.key.name);
    let state = tracker.state(name);
    let (ready, needs_finalizer) = match ProviderConfig::of(object) {
        Err(message) => {
            (Some(Ready::new_false(DnsReason::Invalid, message)), meta.has_finalizer(FINALIZER) && !meta.deleting)
        }
        Ok(provider) if model.providers.get(name).is_none_or(|known| **known != provider) => return None,
        Ok(ProviderConfig { invalid_entry: Some(message), deleting: false, spec, .. }) => {
            (Some(Ready::new_false(DnsReason::Invalid, message)), spec.builtin.is_none())
        }
        Ok(provider) if provider.is_builtin() => (Some(builtin_ready(model, &provider, server_problem)), false),
        Ok(provider) if provider.deleting => (deletion_blocked(model, tracker, state?), !state?.is_cleaned_up),
        Ok(_) => (external_ready(state?, clock), true),
    };

    let mut annotations = AnnotationPatch::default();
    let mut status_owner_id = object.status.owner_id.clone();
    let mut first_read = object.status.first_read.clone();
    if let (Some(state), Some(owner_id)) = (state, owner_id) {
        first_read = state.leftovers.status(&owner_id, first_read.as_ref());
        annotations.set(meta, OWNER_ID_ANNOTATION, Some(owner_id.clone()));
        status_owner_id = Some(owner_id);
    }
    if model.providers.shares_a_zone(name) {
        annotations.set(meta, seniority::FIRST_CREATED, seniority::annotation(meta));
    }
    // A restored annotation is replaced only once each name in it has a holder again.
    let holders = model.cross_namespace_holders(name);
    if model.restored_holders(name).is_none_or(|restored| holders.covers(restored)) {
        annotations.set(meta, holders::HELD_BY, holders.annotation(&meta.uid, holders::PROVIDER_BYTES));
    }

    let stored_zones = &object.status.managed_zones;
    let status = ready.map(|ready| DnsProviderStatus {
        observed_generation: Some(meta.generation),
        type_: object.spec.as_ref().ok().map(|spec| type_name(spec).into()),
        record_count: model.candidates.record_set_count(name) as u32,
        owner_id: status_owner_id,
        first_read,
        managed_zones: state.map(|state| state.managed_zones(stored_zones, clock)).unwrap_or_default(),
        zones,
        conditions: conditions::build(&object.status.conditions, meta.generation, clock.now, [(READY, ready)]),
    });
    Some(Plan { status, needs_finalizer, annotations })
}

const DRY_RUN_MESSAGE: &str = "Nothing is changed until dryRun is unset. `moorline plan` shows what would be.";

fn builtin_ready(model: &Model, provider: &ProviderConfig, server_problem: Option<Ready>) -> Ready {
    if provider.spec.dry_run {
        return Ready::new_true(DnsReason::DryRun, DRY_RUN_MESSAGE);
    }
    for zone in &provider.zones {
        if let Some(other) = model.providers.serving(zone).filter(|serving| serving.name != provider.name) {
            let message =
                format!("DnsProvider {} already serves {zone}. Remove the zone from one of the two.", other.name);
            return Ready::new_false(DnsReason::Conflict, message);
        }
    }
    let mut message = String::from("Every replica of the operator answers for the provider's zones.");
    if provider.nameservers.is_empty() {
        message +=
            " Before a zone is delegated to them, builtin.nameservers must be set to the names in the delegation.";
    }
    server_problem.unwrap_or_else(|| Ready::new_true(DnsReason::Serving, message))
}

fn server_problem(zones: &Zones, provider: &ProviderConfig, context: &Context) -> Option<Ready> {
    let is_own = |host: &&Name| zones.containing(host).is_some_and(|zone| zone.provider.name == provider.name);
    if let Some(host) =
        provider.nameservers.iter().filter(is_own).find(|host| zones.addresses_of(host).next().is_none())
    {
        let message = format!(
            "The name server {host} has no address, so resolvers that follow a delegation fail. Create a DnsBinding \
             that points it at the Service {DNS_SERVICE}."
        );
        return Some(Ready::new_false(DnsReason::NoNameserverAddress, message));
    }
    context.notify_refusals.describe(provider).map(|message| Ready::new_false(DnsReason::NotifyRefused, message))
}

/// `None` until the provider has been tried.
fn external_ready(state: &ProviderState, clock: Clock) -> Option<Ready> {
    Some(match state.health.as_ref()? {
        Err(error) => Ready::new_false(error.reason, &error.message),
        Ok(_) if state.provider.spec.dry_run => Ready::new_true(DnsReason::DryRun, DRY_RUN_MESSAGE),
        Ok(remark) => {
            let spared = state.leftovers.remark(clock).map(|spared| spared + " ").unwrap_or_default();
            Ready::new_true(DnsReason::Connected, format!("The provider is reachable. {spared}{remark}").trim_end())
        }
    })
}

/// Why the deletion of an external provider is stuck. `None` while it is making progress.
fn deletion_blocked(model: &Model, tracker: &SyncTracker, state: &ProviderState) -> Option<Ready> {
    let blocked = |reason, cause: &str| {
        let remedy = "Deletion waits until the records are removed; to leave them, set deletionPolicy: Retain.";
        Some(Ready::new_false(reason, format!("{remedy} {cause}")))
    };
    if let Some(Err(error)) = &state.health {
        return blocked(error.reason, &error.message);
    }
    // The map has no order, and the status must be the same each time.
    if let Some(error) = state.unsynced.values().flatten().min_by_key(|error| &error.message) {
        return blocked(error.reason, &error.message);
    }
    if state.unsynced.keys().any(|name| tracker.awaits_handover(model, &RecordKey::new(&state.provider.name, name))) {
        let cause = "Another DnsProvider has yet to accept its names. If that lasts, fix the other provider.";
        return blocked(DnsReason::ProviderError, cause);
    }
    None
}

/// The serial and digest of each built-in zone that the provider serves.
fn zone_statuses(zones: &Zones, provider: &view::DnsProvider, serials: &Serials, now: Timestamp) -> Vec<ZoneStatus> {
    let mut statuses = Vec::new();
    for zone in zones.iter().filter(|zone| zone.provider.name == provider.meta.key.name) {
        let digest = zone.digest();
        let stored = provider.status.zones.iter().find(|status| *status.name == *zone.apex);
        let serial = next_serial(stored, serials.highest(&zone.apex), &digest, now);
        statuses.push(ZoneStatus { name: zone.apex.to_string(), serial, digest });
    }
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    statuses
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::dns::{
        records::ProviderError,
        testing::{CLOCK, Entry, Leader, binding, edited, external_provider, pointing, provider},
    };

    fn plan_for(leader: &Leader, (_, object): &Entry<view::DnsProvider>) -> Option<Plan> {
        let observed =
            Observed { zones: Vec::new(), server_problem: None, owner_id: Some("east".into()), clock: CLOCK };
        plan(&leader.model, &leader.tracker, object.as_ref().unwrap(), observed)
    }

    /// `Ready` as `True/Serving`, if the status is to be written, and whether the finalizer is needed.
    fn summary(leader: &Leader, provider: &Entry<view::DnsProvider>) -> (Option<String>, bool) {
        let plan = plan_for(leader, provider).unwrap();
        let ready = plan.status.as_ref().map(|status| &status.conditions[0]);
        (ready.map(|ready| format!("{}/{}", ready.status, ready.reason)), plan.needs_finalizer)
    }

    #[test]
    fn ready_follows_an_external_providers_health() {
        let (mut leader, corp) = (Leader::new(), external_provider("corp"));
        assert_eq!(summary(&leader, &corp), (None, true));
        leader.report_health("corp", Err(ProviderError::new(DnsReason::Unauthorized, "No.")));
        assert_eq!(summary(&leader, &corp), (Some("False/Unauthorized".into()), true));
        leader.report_health("corp", Ok(String::new()));
        assert_eq!(summary(&leader, &corp), (Some("True/Connected".into()), true));
    }

    #[test]
    fn an_external_provider_records_its_owner_id() {
        let plan = plan_for(&Leader::new(), &external_provider("corp")).unwrap();
        assert_eq!(plan.annotations.0, [(OWNER_ID_ANNOTATION, Some("east".into()))].into());
    }

    #[test]
    fn a_former_zone_stays_in_the_status_until_its_records_are_deleted() {
        let mut leader = Leader::new();
        leader.set_binding(binding("web", pointing(&["web.example.com"], "192.0.2.1")));
        leader.send("corp", Ok(()));
        let moved = edited(external_provider("corp"), |object| {
            object.spec.as_mut().unwrap().zones = vec!["example.net".into()];
            object.status.managed_zones = vec!["example.com".into()];
        });
        leader.set_provider(moved.clone());
        leader.report_health("corp", Ok(String::new()));
        let managed = |leader: &Leader| plan_for(leader, &moved).unwrap().status.unwrap().managed_zones;
        assert_eq!(managed(&leader), ["example.net", "example.com"]);
        leader.send("corp", Err(ProviderError::new(DnsReason::ProviderError, "No.")));
        leader.tracker.report_verified(&"corp".into());
        assert_eq!(managed(&leader), ["example.net", "example.com"]);
        leader.tracker.end_round(
            &leader.model,
            &"corp".into(),
            &[(Name::parse("web.example.com").unwrap(), Ok(()))],
            true,
        );
        assert_eq!(managed(&leader), ["example.net"]);
    }

    #[test]
    fn nothing_is_planned_while_the_model_is_behind() {
        let newer = edited(external_provider("corp"), |object| object.spec.as_mut().unwrap().dry_run = true);
        assert!(plan_for(&Leader::new(), &newer).is_none());
    }

    #[test]
    fn the_finalizer_stays_until_the_publisher_has_cleaned_up() {
        let (mut leader, deleted) = (Leader::new(), edited(external_provider("corp"), |o| o.meta.deleting = true));
        leader.set_provider(deleted.clone());
        leader.report_health("corp", Err(ProviderError::new(DnsReason::Unreachable, "No.")));
        assert_eq!(summary(&leader, &deleted), (Some("False/Unreachable".into()), true));
        leader.report_health("corp", Ok(String::new()));
        leader.tracker.report_cleaned_up(&"corp".into());
        assert_eq!(summary(&leader, &deleted), (None, false));
    }

    #[test]
    fn the_newer_of_two_built_in_providers_of_a_zone_is_in_conflict() {
        let builtin = |name| provider(name, json!({"zones": ["example.org"], "builtin": {}}));
        let (older, newer) = (builtin("b"), edited(builtin("a"), |object| object.meta.created = Timestamp::MAX));
        let mut leader = Leader::new();
        leader.set_provider(older.clone());
        leader.set_provider(newer.clone());
        assert_eq!(summary(&leader, &older), (Some("True/Serving".into()), false));
        assert_eq!(summary(&leader, &newer), (Some("False/Conflict".into()), false));
    }
}
