//! A DnsBinding's status and finalizer.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::{FINALIZER, Leader};
use crate::{
    api::{DnsBindingStatus, NameProblem, PublishedRecord},
    dns::{
        ledger::{Ledger, Progress},
        model::{Binding, Model, Slot, is_frozen},
        records::{Fault, Records},
    },
    runtime::{
        conditions::{self, READY, Verdict, clipped},
        key::ObjectKey,
        queue::Outcome,
    },
};

const MAX_PROBLEMS: usize = 64;
/// How many record sets, and how many values of each, the status lists.
const LISTED: (usize, usize) = (64, 32);
/// The status of a frozen binding is the only record of what the built-in server must go on saying.
const LISTED_WHILE_FROZEN: (usize, usize) = (8192, 2000);

pub async fn reconcile(leader: &Leader<'_>, key: ObjectKey) -> Outcome {
    let Leader { shared, writer, .. } = leader;
    let Some(object) = shared.bindings.get(&key) else { return Ok(None) };
    let planned = shared.with_ledger(|model, ledger| {
        // If the model is behind the cache, this binding is queued again when it catches up.
        let binding = model.bindings.get(&key).filter(|binding| binding.object.meta == object.meta)?;
        Some(plan(model, ledger, binding, Timestamp::now()))
    });
    let Some(Plan { status, finalizer }) = planned.flatten() else { return Ok(None) };
    if finalizer != object.meta.has_finalizer(FINALIZER) && !(finalizer && object.meta.deleting) {
        writer.set_finalizer(&shared.bindings, &object.meta, FINALIZER, finalizer).await?;
    } else if let Some(status) = status {
        writer.set_status(&shared.bindings, &object, status).await?;
    }
    Ok(None)
}

struct Plan {
    /// `None` while a provider's answer is awaited, so that `Ready` does not flap with each change.
    status: Option<DnsBindingStatus>,
    finalizer: bool,
}

#[derive(Default)]
struct Tally {
    status: DnsBindingStatus,
    held: BTreeSet<String>,
    faults: Vec<(String, Fault)>,
    pending: bool,
    /// An outside provider holds, or may hold, some of its records.
    outside: bool,
    delegated: bool,
    capped_at: Option<u32>,
}

fn plan(model: &Model, ledger: &Ledger, binding: &Binding, now: Timestamp) -> Plan {
    let (object, mut tally) = (&binding.object, Tally::default());
    let slots: BTreeSet<_> = binding.parts.values().flat_map(|part| &part.slots).collect();
    if !object.meta.deleting {
        tally.faults.extend(binding.parts.values().flat_map(|part| &part.faults).cloned());
        slots.iter().for_each(|slot| tally.claimed(model, ledger, binding, slot));
    }
    let given_up = slots.iter().copied().filter(|slot| object.meta.deleting && model.wanted(slot).is_none());
    for slot in given_up.chain(ledger.leaving(&object.meta.key)) {
        let is_real = model.providers.get(&slot.provider).is_some_and(|provider| !provider.spec.dry_run);
        tally.outside |= is_real && (ledger.awaits_successor(model, slot) || !tally.is_accepted(ledger, slot));
    }
    let (generation, finalizer) = (object.meta.generation, tally.outside);
    if tally.pending || (object.meta.deleting && tally.faults.is_empty()) {
        return Plan { status: None, finalizer };
    }
    let ready = tally.verdict(binding);
    let mut status = if object.meta.deleting { object.status.clone() } else { tally.status };
    if is_frozen(object) {
        status.held_names.clone_from(&object.status.held_names);
        // They are frozen again if their provider comes back.
        let is_away =
            |record: &&PublishedRecord| model.providers.get(&record.provider).is_none_or(|found| found.deleting);
        status.records.extend(object.status.records.iter().filter(|_| !object.meta.deleting).filter(is_away).cloned());
    } else if !object.meta.deleting {
        status.held_names = tally.held.into_iter().take(512).collect();
    }
    let problem = |(name, fault): (String, Fault)| NameProblem {
        name: clipped(&name, 1024),
        reason: fault.reason.into(),
        message: clipped(&fault.message, 2048),
    };
    status.problems = tally.faults.into_iter().take(MAX_PROBLEMS).map(problem).collect();
    status.observed_generation = Some(generation);
    status.conditions = conditions::build(&object.status.conditions, generation, now, [(READY, ready)]);
    Plan { status: Some(status), finalizer }
}

impl Tally {
    fn is_accepted(&mut self, ledger: &Ledger, slot: &Slot) -> bool {
        match ledger.progress(slot) {
            Progress::Accepted => return true,
            Progress::Pending => self.pending = true,
            Progress::Failed(Fault { reason: "ZoneRefused", message }) => {
                self.faults.push((slot.name.to_string(), Fault::new("ProviderError", message)));
            }
            Progress::Failed(fault) => self.faults.push((slot.name.to_string(), fault)),
        }
        false
    }

    fn claimed(&mut self, model: &Model, ledger: &Ledger, binding: &Binding, slot: &Slot) {
        let key = &binding.object.meta.key;
        let (Some(contest), Some(provider)) = (model.claims.get(slot), model.providers.get(&slot.provider)) else {
            return;
        };
        let own = contest.claims.iter().find(|((claimant, _), _)| claimant == key);
        let (Some((_, claim)), Some(wanted)) = (own, &contest.wanted) else { return };
        if let Some(fault) = model.loss(key, slot) {
            return self.faults.push((slot.name.to_string(), fault));
        }
        self.held.insert(claim.title.to_string());
        self.outside |= !provider.is_builtin() && !provider.spec.dry_run;
        self.delegated |= provider.spec.dns_endpoint.is_some();
        self.capped_at = self.capped_at.or(claim.capped.then_some(claim.limit));
        if provider.is_builtin() && provider.spec.dry_run {
            let message = format!("DnsProvider {} is in dry run, so this name is not served.", slot.provider);
            self.faults.push((slot.name.to_string(), Fault::new("DryRun", message)));
        } else if wanted.frozen || self.is_accepted(ledger, slot) {
            self.list(slot, &claim.records, if is_frozen(&binding.object) { LISTED_WHILE_FROZEN } else { LISTED });
        } else if self.status.records.len() < LISTED.0 {
            // A change that failed has left the earlier records in place.
            let earlier = binding.object.status.records.iter();
            let here = earlier.filter(|record| *record.name == *slot.name && *record.provider == *slot.provider);
            for record in here.filter(|_| self.faults.last().is_some_and(|(_, fault)| fault.reason != "Conflict")) {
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
            if self.status.records.len() < max_sets {
                self.status.records.push(PublishedRecord {
                    name: slot.name.to_string(),
                    type_: type_.as_str().into(),
                    provider: slot.provider.to_string(),
                    ttl: records.ttl,
                    values: values.iter().take(max_values).map(ToString::to_string).collect(),
                    count: values.len() as u32,
                });
            }
        }
    }

    fn verdict(&self, binding: &Binding) -> Verdict {
        let object = &binding.object;
        if let Some((name, fault)) = self.faults.first() {
            let mut message = format!("{name}: {}", fault.message);
            if self.faults.len() > 1 {
                message += &format!(" status.problems has {} more.", self.faults.len() - 1);
            }
            if object.meta.deleting {
                message = format!(
                    "Deletion waits until the records are removed; to leave them, remove the finalizer {FINALIZER}. \
                     {message}"
                );
            }
            return Verdict::no(fault.reason, message);
        }
        match (&object.spec, self.capped_at) {
            (Err(message), _) => Verdict::no("Invalid", message),
            _ if is_frozen(object) => Verdict::yes("Suspended", "Its records stay as they are until suspend is unset."),
            _ if self.status.record_count == 0 => Verdict::no(
                "NoAddresses",
                "The source has no address to publish. Check its selector and addressType, and that something is Ready.",
            ),
            _ if binding.falls_back => Verdict::yes(
                "NoneReady",
                "No matching node is Ready, so all are published. Set whenNoneReady: Withdraw to publish none.",
            ),
            (_, Some(limit)) => Verdict::yes(
                "Capped",
                format!("A stable subset of {limit} addresses per name and family is published. See maxAddresses."),
            ),
            _ if self.delegated => Verdict::yes("Delegated", "The records are in DNSEndpoints, for external-dns."),
            _ => Verdict::yes("Published", "Every record is published."),
        }
    }
}
