//! What the model keeps of one DnsBinding.

use std::{collections::BTreeMap, sync::Arc};

use super::{FINALIZER, RecordKey, holders::Holders, nodes::GroupId, services::SourceKey};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, DnsBindingStatus, reasons::dns::DnsReason},
    dns::{
        records::{ProviderError, Records},
        views::CachedBinding,
    },
};

pub struct Binding {
    pub object: Arc<CachedBinding>,
    /// The plain names under `None`, and each member's names under that member.
    pub(super) name_groups: BTreeMap<Option<Arc<str>>, NameGroup>,
    /// No matching node is Ready, so all of them are published.
    pub publishes_unready_nodes: bool,
    /// What counts against the limits.
    pub size: AdmittedSize,
    /// The limit that keeps the binding at `size`.
    pub rejection: Option<Box<ProviderError>>,
    /// The spec of `object` has been admitted, and so is in force.
    pub(super) is_admitted: bool,
    /// The spec that is in force otherwise, if it is known.
    pub(super) last_admitted_spec: Option<Box<DnsBindingSpec>>,
    /// A release without limits published the binding, so it is admitted at whatever size it has.
    pub(super) predates_limits: bool,
    /// The binding's Service, or an EndpointSlice of it, is cached only as a stub.
    pub(super) source_is_stub: bool,
    /// The object has been deleted, and its names are still being dropped.
    pub(super) is_gone: bool,
    /// The source has more members than may get names.
    pub(super) has_too_many_members: bool,
    pub(super) node_group: Option<GroupId>,
    /// The objects that the present spec and the spec in force name as their source.
    pub(super) sources: Box<[SourceKey]>,
    /// The object that this one replaced, as after the CRD was deleted. Its status counts until this one has its own.
    pub(super) predecessor: Option<Arc<CachedBinding>>,
    /// For a restored binding in its grace period: who held the names that it had lost when the backup was made.
    pub(super) restored_holders: Option<Box<Holders>>,
    /// The binding is in its grace period, so it may have been restored before its Service or its nodes.
    pub(super) may_be_restored: bool,
}

/// Names that are resolved together: a binding's plain names, or its names for one member.
#[derive(Default)]
pub struct NameGroup {
    pub keys: Vec<RecordKey>,
    /// Each name that cannot be published, with the cause.
    pub problems: Vec<(String, ProviderError)>,
}

impl Binding {
    pub(super) fn new(object: Arc<CachedBinding>) -> Self {
        Self {
            object,
            name_groups: BTreeMap::new(),
            publishes_unready_nodes: false,
            size: AdmittedSize::default(),
            rejection: None,
            is_admitted: false,
            last_admitted_spec: None,
            predates_limits: false,
            source_is_stub: false,
            is_gone: false,
            has_too_many_members: false,
            node_group: None,
            sources: Box::default(),
            predecessor: None,
            restored_holders: None,
            may_be_restored: false,
        }
    }

    /// The spec in force. Without one, the binding keeps the records that its status lists.
    pub fn spec(&self) -> Option<&DnsBindingSpec> {
        if self.is_gone {
            None
        } else if self.is_admitted {
            self.object.readable_spec()
        } else {
            self.last_admitted_spec.as_deref()
        }
    }

    pub fn name_groups(&self) -> impl Iterator<Item = &NameGroup> {
        self.name_groups.values()
    }

    /// Every name that the binding wants, whether or not it holds the name.
    pub fn record_keys(&self) -> impl Iterator<Item = &RecordKey> {
        self.name_groups().flat_map(|group| &group.keys)
    }

    pub fn problems(&self) -> impl Iterator<Item = &(String, ProviderError)> {
        self.name_groups().flat_map(|group| &group.problems)
    }

    /// Whether the published records must stay as they are.
    pub fn is_suspended(&self) -> bool {
        self.object.readable_spec().is_some_and(|spec| spec.suspend)
            || self.source_is_stub
            || self.spec().is_none_or(|spec| spec.suspend)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.spec().or(self.object.readable_spec()).is_some_and(|spec| spec.shared)
    }

    pub(super) fn share_group(&self) -> &str {
        self.spec().or(self.object.readable_spec()).map_or("", |spec| &spec.share_group)
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.is_gone || self.object.meta.deleting
    }

    /// Whether `records` may be empty only because the binding's source has not been restored yet. If so, the
    /// provider's records at that name are left alone.
    pub(super) fn awaits_first_value(&self, records: &Records) -> bool {
        self.may_be_restored && records.values.is_empty()
    }

    /// The status that says which names the binding holds.
    pub(super) fn effective_status(&self) -> &DnsBindingStatus {
        &self.predecessor.as_ref().unwrap_or(&self.object).status
    }

    /// Whether the binding has our finalizer but has not reached its provider. If so, it had records in a backup.
    pub fn was_restored_with_finalizer(&self) -> bool {
        let status = self.effective_status();
        let lacks_provider = status.problems.iter().any(|problem| problem.reason == DnsReason::NoProvider.as_str());
        self.object.meta.has_finalizer(FINALIZER) && (status.conditions.is_empty() || lacks_provider)
    }

    /// For a restored binding in its grace period: the holders to which it gives way.
    pub fn restored_holders(&self) -> Option<&Holders> {
        self.restored_holders.as_deref()
    }
}
