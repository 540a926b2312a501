//! How much each namespace has been admitted, and which bindings wait for room.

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
    pub selected: u64,
}

impl Usage {
    /// What `need` has beyond `admitted`.
    pub fn growth(admitted: AdmittedSize, need: AdmittedSize, selected: u64) -> Self {
        Self {
            names: need.names.saturating_sub(admitted.names).into(),
            values: need.values.saturating_sub(admitted.values).into(),
            selected,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            names: self.names + other.names,
            values: self.values + other.values,
            selected: self.selected + other.selected,
        }
    }

    fn replace(&mut self, old: AdmittedSize, new: AdmittedSize) {
        self.names = self.names + u64::from(new.names) - u64::from(old.names);
        self.values = self.values + u64::from(new.values) - u64::from(old.values);
    }
}

#[derive(Default)]
pub struct Quota {
    /// `None` for no limits.
    limits: Option<DnsLimits>,
    total: Usage,
    namespaces: HashMap<Arc<str>, Usage>,
    /// For each namespace and group of nodes, how many bindings use the group, and its size when last seen.
    groups: BTreeMap<(Arc<str>, GroupId), (u32, u64)>,
    /// With the growth that each was refused.
    waiting: BTreeMap<ObjectKey, Usage>,
    may_have_room: bool,
}

impl Quota {
    /// Returns whether that changed anything.
    pub fn set_limits(&mut self, limits: DnsLimits) -> bool {
        self.limits.replace(limits) != Some(limits)
    }

    fn used_by(&self, namespace: &str) -> Usage {
        self.namespaces.get(namespace).copied().unwrap_or_default()
    }

    pub fn check(&self, namespace: &str, growth: Usage) -> Result<(), ProviderError> {
        let Some((limit, what, setting)) = self.exceeded(self.used_by(namespace), self.total, growth) else {
            return Ok(());
        };
        let whose = if setting.ends_with("PerNamespace") { "its namespace" } else { "the cluster" };
        let message = format!(
            "The binding would take {whose} past the limit of {limit} {what}. What it had published stays. Make the \
             bindings smaller, or raise spec.dns.limits.{setting} in the MoorlineConfig."
        );
        Err(ProviderError::new(DnsReason::LimitExceeded, message))
    }

    /// A limit that is already passed, as when it has been lowered, stops only what would add to it.
    fn exceeded(&self, own: Usage, total: Usage, growth: Usage) -> Option<(u64, &'static str, &'static str)> {
        let limits = self.limits?;
        let selected = u64::from(limits.values_per_namespace.max(DnsLimits::VALUES_PER_NAMESPACE));
        let selected = selected / VALUES_PER_SELECTED_NODE;
        let rules = [
            (own.names, growth.names, limits.names_per_namespace.into(), "names", "namesPerNamespace"),
            (own.values, growth.values, limits.values_per_namespace.into(), "values", "valuesPerNamespace"),
            (own.selected, growth.selected, selected, "nodes under different selectors", "valuesPerNamespace"),
            (total.names, growth.names, limits.names.into(), "names", "names"),
            (total.values, growth.values, limits.values.into(), "values", "values"),
        ];
        let broken = rules.into_iter().find(|(used, more, limit, ..)| *more > 0 && used + more > *limit);
        broken.map(|(_, _, limit, what, setting)| (limit, what, setting))
    }

    pub fn resize(&mut self, namespace: &Arc<str>, old: AdmittedSize, new: AdmittedSize) {
        self.total.replace(old, new);
        self.edit(namespace, |usage| usage.replace(old, new));
    }

    fn edit(&mut self, namespace: &Arc<str>, change: impl FnOnce(&mut Usage)) {
        let old = self.used_by(namespace);
        let mut new = old;
        change(&mut new);
        self.may_have_room |= new.names < old.names || new.values < old.values || new.selected < old.selected;
        if new == Usage::default() {
            self.namespaces.remove(namespace);
        } else {
            self.namespaces.insert(namespace.clone(), new);
        }
    }

    pub fn counts_group(&self, namespace: &Arc<str>, group: &GroupId) -> bool {
        self.groups.contains_key(&(namespace.clone(), group.clone()))
    }

    /// Notes the size of a group, and that `change` more bindings of the namespace use it.
    pub fn use_group(&mut self, namespace: &Arc<str>, group: &GroupId, size: usize, change: i32) {
        let key = (namespace.clone(), group.clone());
        let (users, old) = self.groups.remove(&key).unwrap_or_default();
        let users = users.saturating_add_signed(change);
        let new = if users > 0 { size as u64 } else { 0 };
        if users > 0 {
            self.groups.insert(key, (users, new));
        }
        self.edit(namespace, |usage| usage.selected = usage.selected + new - old);
    }

    /// `None` for a binding that does not wait.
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

    /// The waiting bindings that would now fit together, if room has been freed since the last call.
    pub fn take_fitting(&mut self) -> Vec<ObjectKey> {
        let mut fitting = Vec::new();
        if !std::mem::take(&mut self.may_have_room) {
            return fitting;
        }
        let (mut total, mut namespace, mut own) = (self.total, "", Usage::default());
        for (key, growth) in &self.waiting {
            if *key.namespace != *namespace {
                (namespace, own) = (&key.namespace, self.used_by(&key.namespace));
            }
            if self.exceeded(own, total, *growth).is_none() {
                (own, total) = (own.plus(*growth), total.plus(*growth));
                fitting.push(key.clone());
            }
        }
        fitting
    }
}
