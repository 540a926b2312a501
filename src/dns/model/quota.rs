//! How much each namespace and the cluster use of their limits, and which bindings wait for room.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::nodes::GroupId;
use crate::{
    api::{AdmittedSize, reasons::dns::DnsReason},
    dns::records::ProviderError,
    k8s::key::ObjectKey,
    settings::dns_limits::DnsLimits,
};

/// A node in a group takes several times the memory of a value.
const VALUES_PER_SELECTED_NODE: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub names: u64,
    pub values: u64,
    /// The nodes that selectors match. Equal selectors in one namespace count once.
    pub selected_nodes: u64,
}

impl Usage {
    /// What `needed` has beyond `admitted`.
    pub fn growth(admitted: AdmittedSize, needed: AdmittedSize, selected_nodes: u64) -> Self {
        Self {
            names: needed.names.saturating_sub(admitted.names).into(),
            values: needed.values.saturating_sub(admitted.values).into(),
            selected_nodes,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            names: self.names + other.names,
            values: self.values + other.values,
            selected_nodes: self.selected_nodes + other.selected_nodes,
        }
    }

    fn replace(&mut self, old: AdmittedSize, new: AdmittedSize) {
        self.names = self.names + u64::from(new.names) - u64::from(old.names);
        self.values = self.values + u64::from(new.values) - u64::from(old.values);
    }
}

/// One limit, with the words for its message.
struct Limit {
    max: u64,
    unit: &'static str,
    scope: &'static str,
    /// The field of `spec.dns.limits` that raises it.
    setting: &'static str,
}

/// One namespace's use of one group of nodes.
#[derive(Default)]
struct GroupUsage {
    bindings: u32,
    /// The group's size when it was last seen.
    nodes: u64,
}

#[derive(Default)]
pub struct Quota {
    /// `None` for no limits.
    limits: Option<DnsLimits>,
    total: Usage,
    namespaces: HashMap<Arc<str>, Usage>,
    /// By namespace and group.
    groups: BTreeMap<(Arc<str>, GroupId), GroupUsage>,
    /// The rejected bindings, each with the growth that it needs.
    waiting: BTreeMap<ObjectKey, Usage>,
    /// Room may have been freed since the waiting bindings were last looked at.
    may_have_room: bool,
}

impl Quota {
    /// Returns whether the limits have changed.
    pub fn set_limits(&mut self, limits: DnsLimits) -> bool {
        self.limits.replace(limits) != Some(limits)
    }

    fn used_by(&self, namespace: &str) -> Usage {
        self.namespaces.get(namespace).copied().unwrap_or_default()
    }

    pub fn check(&self, namespace: &str, growth: Usage) -> Result<(), ProviderError> {
        let exceeded = self.exceeded_limit(self.used_by(namespace), self.total, growth);
        let Some(Limit { max, unit, scope, setting }) = exceeded else { return Ok(()) };
        let message = format!(
            "The binding would take {scope} past the limit of {max} {unit}. Published records are kept. Make the \
             bindings smaller, or raise spec.dns.limits.{setting} in the MoorlineConfig."
        );
        Err(ProviderError::new(DnsReason::LimitExceeded, message))
    }

    /// A limit that is already exceeded, as when it has been lowered, stops only what would add to the excess.
    fn exceeded_limit(&self, namespace: Usage, total: Usage, growth: Usage) -> Option<Limit> {
        let limits = self.limits?;
        let of_namespace = |max, unit, setting| Limit { max, unit, scope: "its namespace", setting };
        let of_cluster = |max: u32, unit| Limit { max: max.into(), unit, scope: "the cluster", setting: unit };
        // Selected nodes have no setting of their own. Their limit rises with the limit on values, but never falls.
        let max_members =
            u64::from(limits.values_per_namespace.max(DnsLimits::VALUES_PER_NAMESPACE)) / VALUES_PER_SELECTED_NODE;
        let names = of_namespace(limits.names_per_namespace.into(), "names", "namesPerNamespace");
        let values = of_namespace(limits.values_per_namespace.into(), "values", "valuesPerNamespace");
        let nodes = of_namespace(max_members, "nodes under different selectors", "valuesPerNamespace");
        let checks = [
            (namespace.names, growth.names, names),
            (namespace.values, growth.values, values),
            (namespace.selected_nodes, growth.selected_nodes, nodes),
            (total.names, growth.names, of_cluster(limits.names, "names")),
            (total.values, growth.values, of_cluster(limits.values, "values")),
        ];
        checks.into_iter().find_map(|(used, added, limit)| (added > 0 && used + added > limit.max).then_some(limit))
    }

    /// Accounts for a change in the admitted size of one binding.
    pub fn resize(&mut self, namespace: &Arc<str>, old: AdmittedSize, new: AdmittedSize) {
        self.total.replace(old, new);
        self.update_namespace(namespace, |usage| usage.replace(old, new));
    }

    fn update_namespace(&mut self, namespace: &Arc<str>, update: impl FnOnce(&mut Usage)) {
        let old = self.used_by(namespace);
        let mut new = old;
        update(&mut new);
        self.may_have_room |=
            new.names < old.names || new.values < old.values || new.selected_nodes < old.selected_nodes;
        if new == Usage::default() {
            self.namespaces.remove(namespace);
        } else {
            self.namespaces.insert(namespace.clone(), new);
        }
    }

    pub fn uses_group(&self, namespace: &Arc<str>, group: &GroupId) -> bool {
        self.groups.contains_key(&(namespace.clone(), group.clone()))
    }

    /// Records the size of a group, and a change in how many of the namespace's bindings use it.
    pub fn update_group(&mut self, namespace: &Arc<str>, group: &GroupId, size: usize, added_bindings: i32) {
        let key = (namespace.clone(), group.clone());
        let old = self.groups.remove(&key).unwrap_or_default();
        let bindings = old.bindings.saturating_add_signed(added_bindings);
        let nodes = if bindings > 0 { size as u64 } else { 0 };
        if bindings > 0 {
            self.groups.insert(key, GroupUsage { bindings, nodes });
        }
        self.update_namespace(namespace, |usage| usage.selected_nodes = usage.selected_nodes + nodes - old.nodes);
    }

    /// `growth` is `None` for a binding that does not wait.
    pub fn set_waiting(&mut self, key: &ObjectKey, growth: Option<Usage>) {
        let old = match growth {
            Some(growth) => self.waiting.insert(key.clone(), growth),
            None => self.waiting.remove(key),
        };
        // Room that was meant for this binding may now serve another.
        self.may_have_room |= old.is_some() && old != growth;
    }

    pub fn waiting(&self) -> impl Iterator<Item = &ObjectKey> {
        self.waiting.keys()
    }

    /// The waiting bindings that would fit together, if room has been freed since the last call.
    pub fn take_fitting(&mut self) -> Vec<ObjectKey> {
        let mut fitting = Vec::new();
        if !std::mem::take(&mut self.may_have_room) {
            return fitting;
        }
        // The keys are sorted by namespace, so one running sum serves each namespace in turn.
        let (mut total, mut namespace, mut in_namespace) = (self.total, "", Usage::default());
        for (key, growth) in &self.waiting {
            if *key.namespace != *namespace {
                namespace = &key.namespace;
                in_namespace = self.used_by(namespace);
            }
            if self.exceeded_limit(in_namespace, total, *growth).is_none() {
                in_namespace = in_namespace.plus(*growth);
                total = total.plus(*growth);
                fitting.push(key.clone());
            }
        }
        fitting
    }
}
