//! A DnsProvider's status and finalizer, and the serials of its built-in zones.

use k8s_openapi::jiff::Timestamp;

use super::{FINALIZER, Leader, annotation_patch::Annotate};
use crate::{
    api::{DnsProviderStatus, ZoneStatus, reasons::dns::DnsReason},
    controller::{
        conditions,
        conditions::{ConditionUpdate, READY},
        queue::Outcome,
    },
    dns::{
        leftovers::Clock,
        model::{Model, Provider, Slot, holders, seniority, type_name},
        records::ProviderError,
        server::{Serials, Zones},
        sync::tracker::Ledger,
    },
    k8s::{key::ObjectKey, view},
    settings::OWNER_ID_ANNOTATION,
};

pub async fn reconcile(leader: &Leader<'_>, key: ObjectKey) -> Outcome {
    let Leader { shared, writer, .. } = leader;
    leader.supervise(&key.name);
    let Some(object) = shared.providers.get(&key) else {
        shared.metrics.forget(&key.name);
        return Ok(None);
    };
    let (owner, clock) = (shared.owner_id(&key.name).ok(), shared.clock());
    let planned = shared.with_ledger(|model, ledger| {
        let zones = numbered(shared.server.zones.read().as_ref()?, &object, &shared.serials, clock.now);
        plan(model, ledger, &object, Observed { zones, owner, clock })
    });
    let Some(Plan { status, finalizer, annotate }) = planned.flatten() else { return Ok(None) };
    if let Some(status) = &status {
        shared.metrics.set_up(&key.name, conditions::is_true(&status.conditions, READY));
    }
    // Each write brings the provider back here for the next.
    if finalizer != object.meta.has_finalizer(FINALIZER) && !(finalizer && object.meta.deleting) {
        writer.set_finalizer(&shared.providers, &object.meta, FINALIZER, finalizer).await?;
    } else if annotate.is_needed() {
        annotate.write(writer, &shared.providers, &object.meta).await?;
    } else if let Some(status) = status {
        writer.update_status(&shared.providers, &object, status).await?;
    }
    Ok(None)
}

struct Observed {
    zones: Vec<ZoneStatus>,
    /// `None` if the annotation that should give it cannot be used.
    owner: Option<String>,
    clock: Clock,
}

struct Plan {
    /// `None` until the provider has been tried.
    status: Option<DnsProviderStatus>,
    finalizer: bool,
    annotate: Annotate,
}

/// `None` if the model is behind `object`. It is queued again when the model catches up.
fn plan(model: &Model, ledger: &Ledger, object: &view::DnsProvider, observed: Observed) -> Option<Plan> {
    let Observed { zones, owner, clock } = observed;
    let (name, generation) = (&object.meta.key.name, object.meta.generation);
    let (ready, finalizer) = match Provider::of(object) {
        Err(message) => (
            Some(ConditionUpdate::new_false(DnsReason::Invalid, message)),
            object.meta.has_finalizer(FINALIZER) && !object.meta.deleting,
        ),
        Ok(provider) if model.providers.get(name).is_none_or(|known| !known.is_same(&provider)) => return None,
        Ok(Provider { flaw: Some(flaw), deleting: false, spec, .. }) => {
            (Some(ConditionUpdate::new_false(DnsReason::Invalid, flaw)), spec.builtin.is_none())
        }
        Ok(provider) if provider.is_builtin() => (Some(builtin(model, &provider)), false),
        Ok(provider) => outside(model, ledger, &provider, clock)?,
    };
    let book = ledger.book(name);
    let (mut owner_id, mut first_read) = (object.status.owner_id.clone(), object.status.first_read.clone());
    let mut annotate = Annotate::default();
    if let (Some(book), Some(owner)) = (book, owner) {
        first_read = book.leftovers.status(&owner, first_read.as_ref());
        annotate.set(&object.meta, OWNER_ID_ANNOTATION, Some(owner.clone()));
        owner_id = Some(owner);
    }
    if model.providers.shares_a_zone(name) {
        annotate.set(&object.meta, seniority::FIRST_CREATED, seniority::annotation(&object.meta));
    }
    let disputes = model.disputes(name);
    if model.awaited_holders(name).is_none_or(|awaited| disputes.covers(awaited)) {
        annotate.set(&object.meta, holders::HELD_BY, disputes.annotation(&object.meta.uid, holders::PROVIDER_BYTES));
    }
    let status = ready.map(|ready| DnsProviderStatus {
        observed_generation: Some(generation),
        type_: object.spec.as_ref().ok().map(|spec| type_name(spec).into()),
        record_count: model.claims.set_count(name) as u32,
        owner_id,
        first_read,
        zones,
        conditions: conditions::build(&object.status.conditions, generation, clock.now, [(READY, ready)]),
    });
    Some(Plan { status, finalizer, annotate })
}

const DRY_RUN: &str = "Nothing is changed until dryRun is unset. `moorline plan` shows what would be.";

fn builtin(model: &Model, provider: &Provider) -> ConditionUpdate<DnsReason> {
    if provider.spec.dry_run {
        return ConditionUpdate::new_true(DnsReason::DryRun, DRY_RUN);
    }
    let mut servers = provider.zones.iter().filter_map(|zone| Some((zone, &model.providers.serving(zone)?.name)));
    match servers.find(|(_, server)| **server != provider.name) {
        Some((zone, other)) => ConditionUpdate::new_false(
            DnsReason::Conflict,
            format!("DnsProvider {other} already serves {zone}. Remove the zone from one."),
        ),
        None => ConditionUpdate::new_true(DnsReason::Serving, "Every replica of the operator answers for its zones."),
    }
}

/// The verdict, and whether the finalizer must stay.
fn outside(
    model: &Model,
    ledger: &Ledger,
    provider: &Provider,
    clock: Clock,
) -> Option<(Option<ConditionUpdate<DnsReason>>, bool)> {
    let book = ledger.book(&provider.name)?;
    if provider.deleting {
        let stuck = book.health.iter().filter_map(|health| health.as_ref().err());
        let fault = stuck.chain(book.open.values().flatten().min_by_key(|fault| &fault.message)).next().cloned();
        let mut open = book.open.keys().map(|name| Slot { provider: provider.name.clone(), name: name.clone() });
        let handing_over = || {
            let message = "Another DnsProvider has yet to accept its names. If that lasts, mend that one.";
            open.any(|slot| ledger.awaits_successor(model, &slot))
                .then(|| ProviderError::new(DnsReason::ProviderError, message))
        };
        let way_out = "Deletion waits until its records are removed; to leave them, set deletionPolicy: Retain.";
        let verdict = fault
            .or_else(handing_over)
            .map(|fault| ConditionUpdate::new_false(fault.reason, format!("{way_out} {}", fault.message)));
        return Some((verdict, !book.retired));
    }
    let verdict = book.health.as_ref().map(|health| match health {
        Err(fault) => ConditionUpdate::new_false(fault.reason, &fault.message),
        Ok(_) if provider.spec.dry_run => ConditionUpdate::new_true(DnsReason::DryRun, DRY_RUN),
        Ok(remark) => {
            let spared = book.leftovers.remark(clock).map(|spared| spared + " ").unwrap_or_default();
            ConditionUpdate::new_true(DnsReason::Connected, format!("It can be reached. {spared}{remark}").trim_end())
        }
    });
    Some((verdict, true))
}

/// A serial moves only with the records, or to pass one that a restore of etcd has made the status forget. It starts
/// from the clock, so it grows even if the provider is made anew.
fn numbered(zones: &Zones, provider: &view::DnsProvider, serials: &Serials, now: Timestamp) -> Vec<ZoneStatus> {
    let own = zones.iter().filter(|zone| zone.provider.name == provider.meta.key.name).map(|zone| {
        let (digest, clock) = (zone.digest(), now.as_second() as u32);
        let earlier = provider.status.zones.iter().find(|status| *status.name == *zone.apex);
        let known = serials.highest(&zone.apex).into_iter().chain(earlier.map(|status| status.serial));
        let serial = match (earlier, known.reduce(Serials::later)) {
            (Some(status), Some(highest)) if status.digest == digest && status.serial == highest => highest,
            (_, Some(highest)) => Serials::later(highest.wrapping_add(2), clock),
            (_, None) => clock,
        };
        ZoneStatus { name: zone.apex.to_string(), serial, digest }
    });
    let mut statuses: Vec<_> = own.collect();
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    statuses
}
