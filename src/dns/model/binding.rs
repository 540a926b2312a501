//! What the model keeps of one binding.

use std::{collections::BTreeMap, sync::Arc};

use super::{FINALIZER, claims::Slot, holders::Holders, nodes::GroupId};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, DnsBindingStatus, reasons::dns::DnsReason},
    dns::records::ProviderError,
    k8s::{key::ObjectKey, view},
};

pub struct Binding {
    pub object: Arc<view::DnsBinding>,
    /// Under `None`, what comes of its plain names; under a node, of its `{node}` names.
    pub parts: BTreeMap<Option<Arc<str>>, Part>,
    /// No node is Ready, so all are published.
    pub falls_back: bool,
    /// What counts against the limits.
    pub size: AdmittedSize,
    /// Why it is held at `size`.
    pub refusal: Option<Box<ProviderError>>,
    /// The spec of `object` is the one in force.
    pub(super) is_current: bool,
    /// Otherwise this one is, if it is known.
    pub(super) earlier: Option<Box<DnsBindingSpec>>,
    /// A release without limits published it, so it is admitted at whatever size it has.
    pub(super) predates_limits: bool,
    /// Its Service or an EndpointSlice was too large to be cached.
    pub(super) source_unread: bool,
    /// The object is gone, and its claims are still being given up.
    pub(super) gone: bool,
    /// It has more nodes than are given names.
    pub(super) overflows: bool,
    pub(super) group: Option<GroupId>,
    /// Those that its present spec and its spec in force name.
    pub(super) services: Box<[ObjectKey]>,
    /// The object that this one replaced, as after a deleted CRD. Its status counts until this one has its own.
    pub(super) predecessor: Option<Arc<view::DnsBinding>>,
    /// For a restored binding: the names that others held when the backup was made.
    pub(super) yields: Option<Box<Holders>>,
    /// It is new, so it may have been restored before its Service or its nodes. For ten minutes it leaves alone what
    /// the provider has at each name for which it has not had a value.
    pub(super) may_be_restored: bool,
}

#[derive(Default)]
pub struct Part {
    pub slots: Vec<Slot>,
    pub faults: Vec<(String, ProviderError)>,
}

impl Binding {
    pub(super) fn new(object: Arc<view::DnsBinding>) -> Self {
        Self {
            object,
            parts: BTreeMap::new(),
            falls_back: false,
            size: AdmittedSize::default(),
            refusal: None,
            is_current: false,
            earlier: None,
            predates_limits: false,
            source_unread: false,
            gone: false,
            overflows: false,
            group: None,
            services: Box::default(),
            predecessor: None,
            yields: None,
            may_be_restored: false,
        }
    }

    /// The spec in force. With none, the binding keeps what its status lists.
    pub fn spec(&self) -> Option<&DnsBindingSpec> {
        match (self.gone, self.is_current) {
            (true, _) => None,
            (false, true) => self.object.spec.as_ref().ok(),
            (false, false) => self.earlier.as_deref(),
        }
    }

    /// Whether what the providers have must stay as it is.
    pub fn is_frozen(&self) -> bool {
        let is_suspended = self.object.spec.as_ref().is_ok_and(|spec| spec.suspend);
        is_suspended || self.source_unread || self.spec().is_none_or(|spec| spec.suspend)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.spec().or(self.object.spec.as_ref().ok()).is_some_and(|spec| spec.shared)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.gone || self.object.meta.deleting
    }

    /// The status that says which names it holds.
    pub(super) fn holdings(&self) -> &DnsBindingStatus {
        &self.predecessor.as_ref().unwrap_or(&self.object).status
    }

    /// Whether it was restored with the finalizer and has yet to reach its provider. It had records in the backup.
    pub fn came_with_finalizer(&self) -> bool {
        let status = self.holdings();
        let lacks_provider = status.problems.iter().any(|problem| problem.reason == DnsReason::NoProvider.as_str());
        self.object.meta.has_finalizer(FINALIZER) && (status.conditions.is_empty() || lacks_provider)
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.parts.values().flat_map(|part| &part.slots)
    }

    /// For a restored binding, the holders that it still gives way to.
    pub fn awaited_holders(&self) -> Option<&Holders> {
        self.yields.as_deref()
    }
}
