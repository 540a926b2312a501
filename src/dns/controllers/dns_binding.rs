//! A DnsBinding's status and finalizer.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::{FINALIZER, Leader, annotation_patch::Annotate};
use crate::{
    api::{DnsBindingStatus, NameProblem, PublishedRecord, reasons::dns::DnsReason},
    controller::{
        conditions,
        conditions::{ConditionUpdate, READY},
        queue::Outcome,
    },
    dns::{
        budget,
        budget::MAX_CACHED_FINALIZERS,
        model::{Binding, Model, Slot, holders, holders::Holders},
        records::{ProviderError, Records},
        sync::tracker::{Ledger, Progress, STATUS_DELAY},
    },
    k8s::{key::ObjectKey, kind, view::Bare},
    util::text::clipped,
};

const MAX_PROBLEMS: usize = 64;
/// How many record sets, and how many values of each, the status lists.
const LISTED: (usize, usize) = (64, 32);
/// The status of a frozen binding is the only record of what the built-in server must go on saying.
const LISTED_WHILE_FROZEN: (usize, usize) = (8192, 2000);
/// With these two, the status fits into etcd beside any spec that it holds.
const MAX_LISTED_BYTES: usize = 900 << 10;
const MAX_SPEC_BYTES: usize = 256 << 10;

pub async fn reconcile(leader: &Leader<'_>, key: ObjectKey) -> Outcome {
    let Leader { shared, writer, .. } = leader;
    let Some(object) = shared.bindings.get(&key) else {
        shared.binding_metrics.set_failure(&key, None);
        return Ok(None);
    };
    if shared.with_ledger(|model, _| model.is_busy_with(&key)) == Some(true) {
        return Ok(Some(STATUS_DELAY));
    }
    let planned = shared.with_ledger(|model, ledger| {
        // If the model is behind the cache, this binding is queued again when it catches up.
        let binding = model.bindings.get(&key).filter(|binding| binding.object.meta == object.meta)?;
        Some(plan(model, ledger, binding, Timestamp::now()))
    });
    let Some(Plan { status, finalizer, annotate }) = planned.flatten() else { return Ok(None) };
    let ready = conditions::find(&status.as_ref().unwrap_or(&object.status).conditions, READY);
    let failure = ready.filter(|ready| ready.status == "False").map(|ready| ready.reason.as_str());
    shared.binding_metrics.set_failure(&key, failure);

    // Each write brings the binding back here for the next.
    if finalizer != object.meta.has_finalizer(FINALIZER) && !(finalizer && object.meta.deleting) {
        let mut meta = object.meta.clone();
        if meta.finalizers.len() >= MAX_CACHED_FINALIZERS {
            let whole: Option<Bare> = shared.operator.cluster.get(&kind::DNS_BINDING, &key).await?;
            meta.finalizers = whole.map_or(meta.finalizers, |whole| whole.metadata.finalizers);
        }
        writer.set_finalizer(&shared.bindings, &meta, FINALIZER, finalizer).await?;
        return Ok(None);
    }
    // A tenant can leave no room for the annotation, and must get a status all the same.
    let annotated =
        if annotate.is_needed() { annotate.write(writer, &shared.bindings, &object.meta).await } else { Ok(()) };
    if let Some(status) = status.filter(|_| !annotate.is_needed() || annotated.is_err()) {
        writer.update_status(&shared.bindings, &object, status).await?;
    }
    annotated?;
    Ok(None)
}

struct Plan {
    /// `None` while a provider's answer is awaited, so that `Ready` does not flap with each change.
    status: Option<DnsBindingStatus>,
    finalizer: bool,
    annotate: Annotate,
}

#[derive(Default)]
struct Tally {
    status: DnsBindingStatus,
    listed_bytes: usize,
    held: BTreeSet<String>,
    lost: Holders,
    /// The first `MAX_PROBLEMS`.
    faults: Vec<(String, ProviderError)>,
    fault_count: usize,
    pending: bool,
    /// An outside provider holds, or may hold, some of its records.
    outside: bool,
    delegated: bool,
    capped_at: Option<u32>,
}

fn plan(model: &Model, ledger: &Ledger, binding: &Binding, now: Timestamp) -> Plan {
    let (object, mut tally) = (&binding.object, Tally::default());
    let slots: BTreeSet<_> = binding.slots().collect();
    let refusal = binding.refusal.as_deref().filter(|_| !object.meta.deleting);
    if !object.meta.deleting {
        binding.parts.values().flat_map(|part| &part.faults).for_each(|(name, fault)| tally.fail(name, fault));
        for slot in &slots {
            tally.claimed(model, ledger, binding, slot);
            if tally.pending && tally.outside && refusal.is_none() {
                return Plan { status: None, finalizer: true, annotate: Annotate::default() };
            }
        }
    }
    let given_up = slots.iter().copied().filter(|slot| object.meta.deleting && model.wanted(slot).is_none());
    for slot in given_up.chain(ledger.leaving(&object.meta.key)) {
        // With no Secret nothing can be removed. The records go as leftovers if the Secret comes back.
        let is_lost = object.meta.deleting && ledger.book(&slot.provider).is_some_and(|book| book.lacks_secret);
        let is_real = !is_lost && model.providers.get(&slot.provider).is_some_and(|provider| !provider.spec.dry_run);
        tally.outside |= is_real && (ledger.awaits_successor(model, slot) || !tally.is_accepted(ledger, slot));
    }
    let is_unrouted = tally.faults.iter().any(|(_, fault)| fault.reason == DnsReason::NoProvider);
    // Until its provider is restored too, the finalizer may be all that shows that this binding held its names.
    let finalizer = tally.outside || (is_unrouted && binding.came_with_finalizer());
    let (generation, mut annotate) = (object.meta.generation, Annotate::default());
    if (tally.pending && refusal.is_none()) || (object.meta.deleting && tally.faults.is_empty()) {
        return Plan { status: None, finalizer, annotate };
    }
    if !budget::is_left_out(object) && binding.awaited_holders().is_none_or(|awaited| tally.lost.covers(awaited)) {
        let lost = std::mem::take(&mut tally.lost).annotation(&object.meta.uid, holders::BINDING_BYTES);
        annotate.set(&object.meta, holders::HELD_BY, lost);
    }
    let ready = refusal
        .map_or_else(|| tally.verdict(binding), |fault| ConditionUpdate::new_false(fault.reason, &fault.message));
    let mut status = if object.meta.deleting { object.status.clone() } else { tally.status };
    if binding.is_frozen() {
        status.held_names.clone_from(&object.status.held_names);
        // They are frozen again if their provider comes back.
        let is_away =
            |record: &&PublishedRecord| model.providers.get(&record.provider).is_none_or(|found| found.deleting);
        status.records.extend(object.status.records.iter().filter(|_| !object.meta.deleting).filter(is_away).cloned());
    } else if !object.meta.deleting {
        // A name stays held while its provider is away, so that it does not pass to an older binding afterwards.
        let is_away =
            |title: &&String| title.split_once('/').is_some_and(|(name, _)| model.providers.get(name).is_none());
        if is_unrouted && object.status.observed_generation == Some(generation) {
            tally.held.extend(object.status.held_names.iter().filter(is_away).cloned());
        }
        status.held_names = tally.held.into_iter().take(512).collect();
    }
    let is_cut_short =
        status.records.iter().map(|record| record.values.len()).sum::<usize>() < status.value_count as usize;
    let spec = binding.spec().filter(|_| refusal.is_some() || is_cut_short);
    status.admitted_spec =
        spec.and_then(|spec| serde_json::to_string(spec).ok()).filter(|json| json.len() <= MAX_SPEC_BYTES);
    status.admitted = Some(binding.size).filter(|size| *size != Default::default() || status.record_count > 0);
    let problem = |(name, fault): (String, ProviderError)| NameProblem {
        name: clipped(&name, 1024),
        reason: fault.reason.as_str().into(),
        message: clipped(&fault.message, 2048),
    };
    status.problems = tally.faults.into_iter().map(problem).collect();
    status.observed_generation = Some(generation);
    status.conditions = conditions::build(&object.status.conditions, generation, now, [(READY, ready)]);
    Plan { status: Some(status), finalizer, annotate }
}

impl Tally {
    fn fail(&mut self, name: &str, fault: &ProviderError) {
        self.fault_count += 1;
        if self.faults.len() < MAX_PROBLEMS {
            self.faults.push((name.into(), fault.clone()));
        }
    }

    fn is_accepted(&mut self, ledger: &Ledger, slot: &Slot) -> bool {
        match ledger.progress(slot) {
            Progress::Accepted => return true,
            Progress::Pending => self.pending = true,
            Progress::Failed(ProviderError { reason: DnsReason::ZoneRefused, message }) => {
                self.fail(&slot.name, &ProviderError::new(DnsReason::ProviderError, message));
            }
            Progress::Failed(fault) => self.fail(&slot.name, &fault),
        }
        false
    }

    fn claimed(&mut self, model: &Model, ledger: &Ledger, binding: &Binding, slot: &Slot) {
        let key = &binding.object.meta.key;
        let (Some(contest), Some(provider)) = (model.claims.get(slot), model.providers.get(&slot.provider)) else {
            return;
        };
        let (Some(claim), Some(wanted)) = (contest.claim_of(key), &contest.wanted) else { return };
        if let Some(fault) = model.loss(key, slot) {
            if self.lost.get(claim.written()).is_none()
                && let Some(holder) = model.recorded_holder(slot)
            {
                self.lost.insert(claim.written(), holder);
            }
            return self.fail(&slot.name, &fault);
        }
        if !self.held.contains(&*claim.title) {
            self.held.insert(claim.title.to_string());
        }
        self.outside |= !provider.is_builtin() && !provider.spec.dry_run;
        self.delegated |= provider.spec.dns_endpoint.is_some();
        self.capped_at = self.capped_at.or(claim.capped.then_some(claim.limit));
        if provider.is_builtin() && provider.spec.dry_run {
            let message = format!("DnsProvider {} is in dry run, so this name is not served.", slot.provider);
            self.fail(&slot.name, &ProviderError::new(DnsReason::DryRun, message));
        } else if wanted.frozen || self.is_accepted(ledger, slot) {
            self.list(slot, &claim.records, if binding.is_frozen() { LISTED_WHILE_FROZEN } else { LISTED });
        } else if self.status.records.len() < LISTED.0
            && !matches!(ledger.progress(slot), Progress::Failed(ProviderError { reason: DnsReason::Conflict, .. }))
        {
            // A change that failed has left the earlier records in place.
            let earlier = binding.object.status.records.iter();
            let here = earlier.filter(|record| *record.name == *slot.name && *record.provider == *slot.provider);
            for record in here {
                self.status.record_count += 1;
                self.status.value_count += record.count;
                self.status.records.push(record.clone());
            }
        }
    }

    fn list(&mut self, slot: &Slot, records: &Records, (max_sets, max_values): (usize, usize)) {
        for (type_, values) in records.sets() {
            self.status.record_count += 1;
            self.status.value_count += values.len() as u32;
            if self.status.records.len() < max_sets && self.listed_bytes < MAX_LISTED_BYTES {
                let listed: Vec<_> = values.iter().take(max_values).map(ToString::to_string).collect();
                self.listed_bytes += 80 + slot.name.len() + slot.provider.len();
                self.listed_bytes += listed.iter().map(|value| value.len() + 3).sum::<usize>();
                self.status.records.push(PublishedRecord {
                    name: slot.name.to_string(),
                    type_: type_.as_str().into(),
                    provider: slot.provider.to_string(),
                    ttl: records.ttl,
                    values: listed,
                    count: values.len() as u32,
                });
            }
        }
    }

    fn verdict(&self, binding: &Binding) -> ConditionUpdate<DnsReason> {
        let object = &binding.object;
        if let Some((name, fault)) = self.faults.first() {
            let mut message = format!("{name}: {}", fault.message);
            if self.fault_count > 1 {
                message += &format!(" status.problems has {} more.", self.fault_count - 1);
            }
            if object.meta.deleting {
                message = format!(
                    "Deletion waits until the records are removed; to leave them, remove the finalizer {FINALIZER}. \
                     {message}"
                );
            }
            return ConditionUpdate::new_false(fault.reason, message);
        }
        match (&object.spec, self.capped_at) {
            (Err(message), _) => ConditionUpdate::new_false(DnsReason::Invalid, message),
            _ if binding.is_frozen() => {
                ConditionUpdate::new_true(DnsReason::Suspended, "Its records stay as they are until suspend is unset.")
            }
            _ if self.status.record_count == 0 => ConditionUpdate::new_false(
                DnsReason::NoAddresses,
                "The source has no address to publish. Check its selector and addressType, and that something is Ready.",
            ),
            _ if binding.falls_back => ConditionUpdate::new_true(
                DnsReason::NoneReady,
                "No matching node is Ready, so all are published. Set whenNoneReady: Withdraw to publish none.",
            ),
            (_, Some(limit)) => ConditionUpdate::new_true(
                DnsReason::Capped,
                format!("A stable subset of {limit} addresses per name and family is published. See maxAddresses."),
            ),
            _ if self.delegated => {
                ConditionUpdate::new_true(DnsReason::Delegated, "The records are in DNSEndpoints, for external-dns.")
            }
            _ => ConditionUpdate::new_true(DnsReason::Published, "Every record is published."),
        }
    }
}
