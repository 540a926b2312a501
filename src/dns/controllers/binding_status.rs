//! Builds a DnsBinding's status from its names, for the planner in [`dns_binding`](super::dns_binding).

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{AdmittedSize, DnsBindingStatus, NameProblem, PublishedRecord, reasons::dns::DnsReason},
    controller::conditions::{self, ConditionUpdate, READY},
    dns::{
        model::{Binding, FINALIZER, Model, RecordKey, holders::Holders, status_lists_all_values},
        name,
        records::{ProviderError, Records},
        sources::children,
        sync::tracker::{SyncStatus, SyncTracker},
    },
    util::text::clipped,
};

const MAX_PROBLEMS: usize = 64;
const MAX_HELD_NAMES: usize = 512;

/// How much of the published records the status lists.
struct ListLimit {
    record_sets: usize,
    values_per_set: usize,
}

const USUAL_LIMIT: ListLimit = ListLimit { record_sets: 64, values_per_set: 32 };
/// The status of a suspended binding is the only record of what the built-in server must go on answering.
const SUSPENDED_LIMIT: ListLimit = ListLimit { record_sets: 8192, values_per_set: 2000 };
// With these two limits, the status fits into etcd beside any spec.
const MAX_LISTED_BYTES: usize = 900 << 10;
const MAX_ADMITTED_SPEC_BYTES: usize = 256 << 10;

pub struct StatusBuilder<'a> {
    model: &'a Model,
    tracker: &'a SyncTracker,
    binding: &'a Binding,
    status: DnsBindingStatus,
    /// An estimate of the size of `status.records` as JSON.
    listed_bytes: usize,
    held_names: BTreeSet<String>,
    /// The first [`MAX_PROBLEMS`] of the `problem_count` problems, each with its name.
    problems: Vec<(String, ProviderError)>,
    problem_count: usize,
    /// The first names of a generated binding that are in no provider's zone. They are listed, but are no problem:
    /// an Ingress often has hosts whose DNS is somebody else's.
    out_of_zone: Vec<(String, ProviderError)>,
    has_pending_change: bool,
    uses_dns_endpoints: bool,
    /// The limit on addresses, if it has left any out.
    capped_at: Option<u32>,
    /// The bindings that hold the names which this binding has lost.
    pub lost_to: Holders,
    /// An external provider has, or may have, some of the binding's records.
    pub has_external_records: bool,
}

impl<'a> StatusBuilder<'a> {
    pub fn new(model: &'a Model, tracker: &'a SyncTracker, binding: &'a Binding) -> Self {
        Self {
            model,
            tracker,
            binding,
            status: DnsBindingStatus::default(),
            listed_bytes: 0,
            held_names: BTreeSet::new(),
            problems: Vec::new(),
            problem_count: 0,
            out_of_zone: Vec::new(),
            has_pending_change: false,
            uses_dns_endpoints: false,
            capped_at: None,
            lost_to: Holders::default(),
            has_external_records: false,
        }
    }

    /// Whether the status must wait for a provider's answer. An exceeded limit is reported without waiting.
    pub fn awaits_provider(&self) -> bool {
        self.has_pending_change && self.rejection().is_none()
    }

    pub fn has_problems(&self) -> bool {
        self.problem_count > 0
    }

    pub fn lacks_provider(&self) -> bool {
        !self.out_of_zone.is_empty() || self.problems.iter().any(|(_, error)| error.reason == DnsReason::NoProvider)
    }

    /// The limits do not matter to a binding that is being deleted.
    fn rejection(&self) -> Option<&'a ProviderError> {
        if self.binding.object.meta.deleting { None } else { self.binding.rejection.as_deref() }
    }

    pub fn add_problem(&mut self, name: &str, error: &ProviderError) {
        if error.reason == DnsReason::NoProvider
            && self.binding.spec().is_some_and(|spec| spec.provider.is_none())
            && children::parent_of(&self.binding.object).is_some()
        {
            if self.out_of_zone.len() < MAX_PROBLEMS {
                self.out_of_zone.push((name.into(), error.clone()));
            }
            return;
        }
        self.problem_count += 1;
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push((name.into(), error.clone()));
        }
    }

    /// Adds a name that the binding wants.
    pub fn add_name(&mut self, key: &RecordKey) {
        let (model, binding_key) = (self.model, &self.binding.object.meta.key);
        let Some(provider) = model.providers.get(&key.provider) else { return };
        let Some(candidates) = model.candidates.get(key) else { return };
        let (Some(candidate), Some(desired)) = (candidates.of(binding_key), &candidates.desired) else { return };
        let held_by_other = candidates.has_lost(binding_key);
        if held_by_other {
            if self.lost_to.get(candidate.spec_name()).is_none()
                && let Some(holder) = model.recorded_holder(key)
            {
                self.lost_to.insert(candidate.spec_name(), holder);
            }
            if let Some(conflict) = model.conflict(binding_key, key) {
                return self.add_problem(&key.name, &conflict);
            }
        } else {
            if !self.held_names.contains(&*candidate.held_name) {
                self.held_names.insert(candidate.held_name.to_string());
            }
            self.has_external_records |= !provider.is_builtin() && !provider.spec.dry_run;
        }
        self.uses_dns_endpoints |= provider.spec.dns_endpoint.is_some();
        if candidate.is_capped {
            self.capped_at.get_or_insert(candidate.address_limit);
        }
        if provider.is_builtin() && provider.spec.dry_run {
            let message = format!("DnsProvider {} is in dry run, so this name is not served.", key.provider);
            self.add_problem(&key.name, &ProviderError::new(DnsReason::DryRun, message));
        } else if let Some(error) = model.delegated_away(key) {
            self.add_problem(&key.name, &error);
        } else if desired.suspended || self.check_synced(key) {
            self.list_records(key, &candidate.records, held_by_other);
        } else if !held_by_other {
            self.list_earlier_records(key);
        }
    }

    /// Adds a name whose records must be removed.
    pub fn add_removal(&mut self, key: &RecordKey) {
        // Without its Secret the provider can remove nothing, so the deletion does not wait. If the Secret comes
        // back, the records are removed as leftovers.
        let lacks_secret = self.tracker.state(&key.provider).is_some_and(|state| state.lacks_secret);
        if lacks_secret && self.binding.object.meta.deleting {
            return;
        }
        if self.model.providers.get(&key.provider).is_none_or(|provider| provider.spec.dry_run) {
            return;
        }
        if self.tracker.awaits_handover(self.model, key) || !self.check_synced(key) {
            self.has_external_records = true;
        }
    }

    /// Returns whether the provider has the desired records at a name, and notes the cause if it does not.
    fn check_synced(&mut self, key: &RecordKey) -> bool {
        match self.tracker.sync_status(key) {
            SyncStatus::Synced => return true,
            SyncStatus::Pending => self.has_pending_change = true,
            SyncStatus::Failed(mut error) => {
                // Only DnsProviders have the reason `ZoneRefused`.
                if error.reason == DnsReason::ZoneRefused {
                    error.reason = DnsReason::ProviderError;
                }
                self.add_problem(&key.name, &error);
            }
        }
        false
    }

    fn list_records(&mut self, key: &RecordKey, records: &Records, held_by_other: bool) {
        let limit = if self.binding.is_suspended() { SUSPENDED_LIMIT } else { USUAL_LIMIT };
        for (type_, values) in records.sets() {
            self.status.record_count += 1;
            self.status.value_count += values.len() as u32;
            if self.status.records.len() < limit.record_sets && self.listed_bytes < MAX_LISTED_BYTES {
                let listed: Vec<_> = values.iter().take(limit.values_per_set).map(ToString::to_string).collect();
                self.listed_bytes += 80 + key.name.len() + key.provider.len();
                self.listed_bytes += listed.iter().map(|value| value.len() + 3).sum::<usize>();
                self.status.records.push(PublishedRecord {
                    name: key.name.to_string(),
                    type_: type_.as_str().into(),
                    provider: key.provider.to_string(),
                    ttl: records.ttl,
                    values: listed,
                    count: values.len() as u32,
                    held_by_other,
                });
            }
        }
    }

    /// A change that failed has left the earlier records in place, unless someone else has taken the name.
    fn list_earlier_records(&mut self, key: &RecordKey) {
        if self.status.records.len() >= USUAL_LIMIT.record_sets
            || matches!(self.tracker.sync_status(key), SyncStatus::Failed(error) if error.reason == DnsReason::Conflict)
        {
            return;
        }
        for record in &self.binding.object.status.records {
            if *record.name == *key.name && *record.provider == *key.provider {
                self.status.record_count += 1;
                self.status.value_count += record.count;
                self.status.records.push(record.clone());
            }
        }
    }

    pub fn build(mut self, now: Timestamp) -> DnsBindingStatus {
        let (binding, ready) = (self.binding, self.ready_condition());
        let (meta, previous) = (&binding.object.meta, &binding.object.status);
        if meta.deleting {
            self.status = previous.clone();
        } else {
            self.finish_held_names_and_records();
        }
        let is_rejected = self.rejection().is_some();
        let mut status = self.status;
        // If a later spec is rejected, a restarted replica needs this one to rebuild what was published.
        status.admitted_spec = None;
        if is_rejected || !status_lists_all_values(&status) {
            let json = binding.spec().and_then(|spec| serde_json::to_string(spec).ok());
            status.admitted_spec = json.filter(|json| json.len() <= MAX_ADMITTED_SPEC_BYTES);
        }
        let has_size = binding.size != AdmittedSize::default() || status.record_count > 0;
        status.admitted = has_size.then_some(binding.size);
        let problem = |(name, error): (String, ProviderError)| NameProblem {
            name: clipped(&name, 1024),
            reason: error.reason.as_str().into(),
            message: clipped(&error.message, 2048),
        };
        status.problems = self.problems.into_iter().chain(self.out_of_zone).take(MAX_PROBLEMS).map(problem).collect();
        status.observed_generation = Some(meta.generation);
        status.conditions = conditions::build(&previous.conditions, meta.generation, now, [(READY, ready)]);
        status
    }

    /// Carries over from the previous status what belongs to a provider that is missing at the moment.
    fn finish_held_names_and_records(&mut self) {
        let (providers, object) = (&self.model.providers, &self.binding.object);
        if self.binding.is_suspended() {
            self.status.held_names.clone_from(&object.status.held_names);
            self.status.displaced_names.clone_from(&object.status.displaced_names);
            // These records are served again if their provider comes back.
            let lacks_provider =
                |record: &&PublishedRecord| providers.get(&record.provider).is_none_or(|provider| provider.deleting);
            self.status.records.extend(object.status.records.iter().filter(lacks_provider).cloned());
            return;
        }
        // A name stays held while its provider is missing, so that it does not pass to an older binding afterwards.
        if self.lacks_provider() && object.status.observed_generation == Some(object.meta.generation) {
            for held_name in &object.status.held_names {
                if held_name.split_once('/').is_some_and(|(provider, _)| providers.get(provider).is_none()) {
                    self.held_names.insert(held_name.clone());
                }
            }
        }
        self.status.displaced_names = self.displaced_names();
        self.status.held_names = std::mem::take(&mut self.held_names).into_iter().take(MAX_HELD_NAMES).collect();
    }

    /// The names that were held at a provider which is gone, and that are now held at another.
    fn displaced_names(&self) -> Vec<String> {
        let previous = &self.binding.object.status;
        let Some(spec) = self.binding.spec().filter(|spec| spec.provider.is_none()) else { return Vec::new() };
        let is_displaced = |entry: &&String| {
            let Some((provider, spec_name)) = entry.split_once('/') else { return false };
            let is_in_spec = |written: &String| name::normalized(written).as_deref() == Ok(spec_name);
            self.model.providers.get(provider).is_none_or(|provider| provider.deleting)
                && !self.held_names.contains(*entry)
                && spec.names.iter().any(is_in_spec)
        };
        let entries: BTreeSet<_> =
            previous.displaced_names.iter().chain(&previous.held_names).filter(is_displaced).collect();
        entries.into_iter().take(MAX_HELD_NAMES).cloned().collect()
    }

    fn ready_condition(&self) -> ConditionUpdate<DnsReason> {
        let binding = self.binding;
        if let Some(rejection) = self.rejection() {
            return ConditionUpdate::new_false(rejection.reason, &rejection.message);
        }
        if let Some((name, error)) = self.problems.first() {
            let mut message = format!("{name}: {}", error.message);
            if self.problem_count > 1 {
                message += &format!(" status.problems has {} more.", self.problem_count - 1);
            }
            if binding.object.meta.deleting {
                message = format!(
                    "Deletion waits until the records are removed; to leave them, remove the finalizer {FINALIZER}. \
                     {message}"
                );
            }
            return ConditionUpdate::new_false(error.reason, message);
        }
        if let Err(message) = &binding.object.spec {
            ConditionUpdate::new_false(DnsReason::Invalid, message)
        } else if binding.is_suspended() && self.status.record_count == 0 && binding.object.status.records.is_empty() {
            let message = "The status lists no records to keep, as after a restore. The built-in server answers for none \
                           of the names, and other providers keep what they have. Unset suspend to publish.";
            ConditionUpdate::new_true(DnsReason::Suspended, message)
        } else if binding.is_suspended() {
            ConditionUpdate::new_true(DnsReason::Suspended, "The records stay as they are until suspend is unset.")
        } else if !self.out_of_zone.is_empty() && binding.record_keys().next().is_none() {
            ConditionUpdate::new_true(DnsReason::OutOfZone, "No name is in a DnsProvider's zone, so none is published.")
        } else if self.status.record_count == 0 {
            let message = "The source has no address to publish. Check its selector and addressType, and that something is Ready.";
            ConditionUpdate::new_false(DnsReason::NoAddresses, message)
        } else if binding.publishes_unready_nodes {
            let message =
                "No matching node is Ready, so all are published. Set whenNoneReady: Withdraw to publish none.";
            ConditionUpdate::new_true(DnsReason::NoneReady, message)
        } else if let Some(limit) = self.capped_at {
            let message =
                format!("A stable subset of {limit} addresses per name and family is published. See maxAddresses.");
            ConditionUpdate::new_true(DnsReason::Capped, message)
        } else if self.uses_dns_endpoints {
            ConditionUpdate::new_true(DnsReason::Delegated, "The records are in DNSEndpoints, for external-dns.")
        } else if !self.out_of_zone.is_empty() {
            let message = "Every name in a DnsProvider's zone is published. status.problems lists the other names.";
            ConditionUpdate::new_true(DnsReason::Published, message)
        } else {
            ConditionUpdate::new_true(DnsReason::Published, "Every record is published.")
        }
    }
}
