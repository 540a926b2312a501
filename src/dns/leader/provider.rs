//! A DnsProvider's status and finalizer, and the serials of its built-in zones.

use k8s_openapi::jiff::Timestamp;

use super::{FINALIZER, Leader};
use crate::{
    api::{DnsProviderStatus, ZoneStatus},
    dns::{
        ledger::Ledger,
        model::{Model, Provider, Slot, type_name},
        records::Fault,
        server::Zones,
    },
    runtime::{
        conditions::{self, READY, Verdict},
        key::ObjectKey,
        queue::Outcome,
        view,
    },
};

pub async fn reconcile(leader: &Leader<'_>, key: ObjectKey) -> Outcome {
    let Leader { shared, writer, .. } = leader;
    leader.supervise(&key.name);
    let Some(object) = shared.providers.get(&key) else {
        shared.metrics.forget(&key.name);
        return Ok(None);
    };
    let planned = shared.with_ledger(|model, ledger| {
        plan(model, ledger, shared.server.zones.read().as_ref()?, &object, Timestamp::now())
    });
    let Some(Plan { status, finalizer }) = planned.flatten() else { return Ok(None) };
    if finalizer != object.meta.has_finalizer(FINALIZER) && !(finalizer && object.meta.deleting) {
        writer.set_finalizer(&shared.providers, &object.meta, FINALIZER, finalizer).await?;
    } else if let Some(status) = status {
        shared.metrics.set_up(&key.name, conditions::holds(&status.conditions, READY));
        writer.set_status(&shared.providers, &object, status).await?;
    }
    Ok(None)
}

struct Plan {
    /// `None` until the provider has been tried.
    status: Option<DnsProviderStatus>,
    finalizer: bool,
}

/// `None` if the model is behind `object`. It is queued again when the model catches up.
fn plan(model: &Model, ledger: &Ledger, zones: &Zones, object: &view::DnsProvider, now: Timestamp) -> Option<Plan> {
    let (name, generation) = (&object.meta.key.name, object.meta.generation);
    let (ready, finalizer) = match Provider::of(object) {
        Err(message) => {
            (Some(Verdict::no("Invalid", message)), object.meta.has_finalizer(FINALIZER) && !object.meta.deleting)
        }
        Ok(provider) if model.providers.get(name).is_none_or(|known| !known.is_same(&provider)) => return None,
        Ok(Provider { flaw: Some(flaw), deleting: false, spec, .. }) => {
            (Some(Verdict::no("Invalid", flaw)), spec.builtin.is_none())
        }
        Ok(provider) if provider.is_builtin() => (Some(builtin(model, &provider)), false),
        Ok(provider) => outside(model, ledger, &provider)?,
    };
    let status = ready.map(|ready| DnsProviderStatus {
        observed_generation: Some(generation),
        type_: object.spec.as_ref().ok().map(|spec| type_name(spec).into()),
        record_count: model.claims.set_count(name) as u32,
        zones: numbered(zones, name, &object.status.zones, now),
        conditions: conditions::build(&object.status.conditions, generation, now, [(READY, ready)]),
    });
    Some(Plan { status, finalizer })
}

const DRY_RUN: &str = "Nothing is changed until dryRun is unset. `moorline plan` shows what would be.";

fn builtin(model: &Model, provider: &Provider) -> Verdict {
    if provider.spec.dry_run {
        return Verdict::yes("DryRun", DRY_RUN);
    }
    let mut servers = provider.zones.iter().filter_map(|zone| Some((zone, &model.providers.serving(zone)?.name)));
    match servers.find(|(_, server)| **server != provider.name) {
        Some((zone, other)) => {
            Verdict::no("Conflict", format!("DnsProvider {other} already serves {zone}. Remove the zone from one."))
        }
        None => Verdict::yes("Serving", "Every replica of the operator answers for its zones."),
    }
}

/// The verdict, and whether the finalizer must stay.
fn outside(model: &Model, ledger: &Ledger, provider: &Provider) -> Option<(Option<Verdict>, bool)> {
    let book = ledger.book(&provider.name)?;
    if provider.deleting {
        let stuck = book.health.iter().filter_map(|health| health.as_ref().err());
        let fault = stuck.chain(book.open.values().flatten().min_by_key(|fault| &fault.message)).next().cloned();
        let mut open = book.open.keys().map(|name| Slot { provider: provider.name.clone(), name: name.clone() });
        let handing_over = || {
            let message = "Another DnsProvider has yet to accept its names. If that lasts, mend that one.";
            open.any(|slot| ledger.awaits_successor(model, &slot)).then(|| Fault::new("ProviderError", message))
        };
        let way_out = "Deletion waits until its records are removed; to leave them, set deletionPolicy: Retain.";
        let verdict =
            fault.or_else(handing_over).map(|fault| Verdict::no(fault.reason, format!("{way_out} {}", fault.message)));
        return Some((verdict, !book.retired));
    }
    let verdict = book.health.as_ref().map(|health| match health {
        Err(fault) => Verdict::no(fault.reason, &fault.message),
        Ok(_) if provider.spec.dry_run => Verdict::yes("DryRun", DRY_RUN),
        Ok(remark) => Verdict::yes("Connected", format!("It can be reached. {remark}").trim_end()),
    });
    Some((verdict, true))
}

/// A serial moves only with the records. It starts from the clock, so it grows even if the provider is made anew.
fn numbered(zones: &Zones, provider: &str, earlier: &[ZoneStatus], now: Timestamp) -> Vec<ZoneStatus> {
    let own = zones.iter().filter(|zone| *zone.provider.name == *provider).map(|zone| {
        let (digest, clock) = (zone.digest(), now.as_second() as u32);
        let serial = match earlier.iter().find(|status| *status.name == *zone.apex) {
            Some(status) if status.digest == digest => status.serial,
            Some(status) => status.serial.wrapping_add(2).max(clock),
            None => clock,
        };
        ZoneStatus { name: zone.apex.to_string(), serial, digest }
    });
    let mut statuses: Vec<_> = own.collect();
    statuses.sort_by(|a, b| a.name.cmp(&b.name));
    statuses
}
