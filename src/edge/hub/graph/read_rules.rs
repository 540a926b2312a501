//! Resolves RBAC roles and bindings into what each subject may read, for `spec.inClusterAPI`.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
};

use crate::{
    edge::{
        hub::catalog::{Catalog, Table},
        item::Item,
        object::{Id, Object},
        pod_access::{Grant, READ_RULES, ReadRules},
    },
    util::multimap::MultiMap,
};

/// Any tenant can bind roles to a group that every pod is in, and the result goes to every node.
const MAX_BYTES_PER_SUBJECT: usize = 64 << 10;

#[derive(Default)]
pub struct RuleResolver {
    bindings_by_subject: MultiMap<Id, Id>,
    bindings_by_role: MultiMap<Id, Id>,
    /// The rules that some node has, so that the nodes share them.
    resolved: HashMap<Id, Weak<Item>>,
}

impl RuleResolver {
    /// Records a change to a role or a binding. Returns the affected subjects whose rules some node has.
    pub fn update(&mut self, catalog: &Catalog, id: &Id, old: Option<&Item>, new: Option<&Item>) -> BTreeSet<Id> {
        if let Some(Item { parent: Some(role), references, .. }) = old {
            self.bindings_by_role.remove(role, id);
            references.iter().for_each(|subject| self.bindings_by_subject.remove(subject, id));
        }
        if let Some(Item { parent: Some(role), references, .. }) = new {
            self.bindings_by_role.insert(role.clone(), id.clone());
            references.iter().for_each(|subject| self.bindings_by_subject.insert(subject.clone(), id.clone()));
        }
        let of_role = self.bindings_by_role.get(id).filter_map(|binding| catalog.get(Table::Rbac, binding));
        let bindings = of_role.map(|binding| &**binding).chain(old).chain(new);
        let subjects: BTreeSet<&Id> = bindings.flat_map(|binding| &binding.references).collect();
        let is_in_use = |subject: &&Id| self.resolved.remove(*subject).is_some_and(|rules| rules.strong_count() > 0);
        subjects.into_iter().filter(is_in_use).cloned().collect()
    }

    /// A subject without any rule gets an object too, so that a node can tell "denied" from "not known".
    pub fn rules_of(&mut self, catalog: &Catalog, subject: &Id) -> Option<Arc<Item>> {
        if let Some(rules) = self.resolved.get(subject).and_then(Weak::upgrade) {
            return Some(rules);
        }
        let (_, object) = Object::internal(&READ_RULES, &subject.key(), &self.resolve(catalog, subject))?;
        let rules = Arc::new(Item::from(object));
        if self.resolved.len().is_power_of_two() {
            self.resolved.retain(|_, rules| rules.strong_count() > 0);
        }
        self.resolved.insert(subject.clone(), Arc::downgrade(&rules));
        Some(rules)
    }

    fn resolve(&self, catalog: &Catalog, subject: &Id) -> ReadRules {
        let role_of = |binding| catalog.get(Table::Rbac, catalog.get(Table::Rbac, binding)?.parent.as_ref()?);
        let bindings = self.bindings_by_subject.get(subject);
        let mut roles: Vec<_> = bindings.filter_map(|id| Some((id.namespace(), role_of(id)?))).collect();
        // Grants by other namespaces come last, so that a tenant cannot crowd out an account's own.
        roles.sort_by_key(|(namespace, role)| {
            (!namespace.is_empty(), *namespace != subject.namespace(), role.object.json().len())
        });
        let (mut resolved, mut bytes) = (ReadRules::default(), 0);
        for (namespace, role) in roles {
            let size = role.object.json().len();
            if role.is_stub() || bytes + size > MAX_BYTES_PER_SUBJECT {
                resolved.is_truncated = true;
                continue;
            }
            bytes += size;
            let Grant { rules, .. } = role.object.read();
            if !rules.is_empty() {
                resolved.grants.push(Grant { namespace: namespace.into(), rules });
            }
        }
        resolved
    }
}
