//! The desired records of every provider, as a function of the cluster. It does no I/O, and every replica has one.
//!
//! ```text
//! Inputs ─▶ ingest ─▶ jobs ─▶ step ──┬─▶ admission   does the binding fit the limits?
//!                                    ├─▶ resolve     its names and its source give a Candidate for each RecordKey
//!                                    └─▶ candidates  each RecordKey gets a holder and DesiredRecords ─▶ ModelChanges
//! ```
//!
//! The work is incremental. [`Model::ingest`] uses indexes to queue only the bindings that a change affects, and
//! [`Model::step`] does a bounded part of the queued work. `query.rs` has the questions that others ask of the result.
//!
//! Some terms:
//!
//! - A *plain name* is a name of a spec as it is written. A *per-member name* is made from a template such as
//!   `{node}.example.com`. A member is a node, or an endpoint of a headless Service.
//! - Several bindings may want one name. Its *holder* is the binding that gets it, and the others have a conflict
//!   unless they get their records all the same.
//! - A binding is *suspended* while its published records must stay as they are: by `spec.suspend`, or because its
//!   spec or its source cannot be read.
//! - For the *grace period* of ten minutes after its creation, an object may be part of a restore from a backup, whose
//!   other objects have yet to arrive.

mod admission;
mod binding;
mod candidates;
mod delegation;
mod fixed;
mod hash_ring;
pub mod holders;
mod ingest;
mod jobs;
mod members;
mod nodes;
mod precedence;
pub mod providers;
mod query;
mod quota;
mod refresh;
mod resolve;
mod routing;
pub mod seniority;
mod services;
mod shape;
mod size;
mod source;
mod step;
mod suspend;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

pub use admission::{last_admitted_spec, status_admits_spec, status_is_current};
pub use binding::Binding;
use candidates::CandidateIndex;
pub use fixed::parse_records;
use holders::Holders;
use jobs::JobQueue;
use k8s_openapi::jiff::Timestamp;
use nodes::NodeIndex;
pub use providers::{ProviderConfig, Providers, type_name};
use quota::Quota;
use services::ServiceIndex;
pub use suspend::status_lists_all_values;

use super::{
    name::Name,
    records::Records,
    views::{CachedBinding, EndpointSlice, Namespace, Service},
};
use crate::{
    k8s::{key::ObjectKey, view},
    settings::dns_limits::DnsLimits,
};

/// Blocks the deletion of a binding or a provider until its records are gone from external servers.
pub const FINALIZER: &str = "moorline.dev/dns-records";

/// One name at one provider.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordKey {
    pub provider: Arc<str>,
    pub name: Name,
}

impl RecordKey {
    pub fn new(provider: &Arc<str>, name: &Name) -> Self {
        Self { provider: provider.clone(), name: name.clone() }
    }
}

/// What a provider should have at one name.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredRecords {
    pub records: Arc<Records>,
    pub holder: ObjectKey,
    /// Empty if the holder was deleted with its CRD.
    pub holder_uid: Arc<str>,
    /// What the provider has must stay as it is, because the holder is suspended or waits for the rest of a restore.
    pub suspended: bool,
    /// The other providers that should have this name too. Records that one of them has marked must not be adopted.
    pub other_providers: Vec<Arc<str>>,
}

/// The latest state of each object that has changed; `None` if the object is gone.
pub type Changed<T> = BTreeMap<ObjectKey, Option<Arc<T>>>;

/// What has changed in the cluster.
#[derive(Default)]
pub struct Inputs {
    pub now: Timestamp,
    pub is_leader: bool,
    /// The built-in server's own zone. `None` if it is unchanged.
    pub default_zone: Option<String>,
    /// `None` if they are unchanged. A model that was never given limits has none.
    pub limits: Option<DnsLimits>,
    pub providers: Changed<view::DnsProvider>,
    pub bindings: Changed<CachedBinding>,
    pub namespaces: Changed<Namespace>,
    pub services: Changed<Service>,
    pub ingresses: Changed<Service>,
    pub gateways: Changed<Service>,
    pub slices: Changed<EndpointSlice>,
    pub nodes: Changed<view::Node>,
}

/// What has changed in the model as a result.
#[derive(Default)]
pub struct ModelChanges {
    /// The names whose desired records have changed.
    pub changed: Vec<RecordKey>,
    /// Those of `changed` that had no desired records before. Only the leader fills it, and only for external providers.
    pub added: BTreeSet<RecordKey>,
    /// The names that a binding no longer wants.
    pub dropped: Vec<(ObjectKey, RecordKey)>,
    /// The names that were dropped before they had a value. Whatever the provider has there is a leftover.
    pub abandoned: Vec<RecordKey>,
    /// The bindings whose status may have changed.
    pub bindings: BTreeSet<ObjectKey>,
    /// The providers at which a conflict between namespaces may have begun or ended.
    pub conflicts_changed_at: BTreeSet<Arc<str>>,
    /// A provider was added or removed, or its spec has changed, so any name may go to another provider.
    pub providers_changed: bool,
}

#[derive(Default)]
pub struct Model {
    pub providers: Providers,
    pub bindings: BTreeMap<ObjectKey, Binding>,
    pub candidates: CandidateIndex,
    nodes: NodeIndex,
    services: ServiceIndex,
    namespaces: HashMap<Arc<str>, Arc<Namespace>>,
    quota: Quota,
    jobs: JobQueue,
    /// The names whose holder must be chosen again at the end of the step.
    dirty_names: BTreeSet<RecordKey>,
    now: Timestamp,
    is_leader: bool,
    /// The providers that were restored from a backup and are in their grace period.
    restored_providers: HashMap<Arc<str>, RestoredProvider>,
    /// When each binding that waits for the rest of a restore stops waiting.
    grace_timers: BTreeSet<(Timestamp, ObjectKey)>,
    /// The names at which bindings have NS records.
    delegations: BTreeSet<RecordKey>,
    /// The bindings whose NS records at a name would hide another namespace's names.
    barred_delegations: BTreeMap<RecordKey, Vec<ObjectKey>>,
    /// When the bindings that exceed a limit are measured again.
    remeasure_at: Option<Timestamp>,
}

#[derive(Clone, PartialEq)]
struct RestoredProvider {
    grace_ends: Timestamp,
    /// Who held the names that several namespaces wanted, when the backup was made.
    holders: Holders,
}

impl Model {
    /// Ingests the inputs, and does all the work that follows.
    pub fn apply(&mut self, inputs: Inputs) -> ModelChanges {
        let mut delta = self.ingest(inputs);
        self.finish(&mut delta);
        delta
    }
}
