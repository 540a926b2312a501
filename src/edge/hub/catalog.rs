//! Indexes every object that the hub caches, and decides which of them an EdgeSync sends to all of its nodes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, LazyLock},
};

use serde_json::Value;

use super::Name;
use crate::{
    api::ExtraObjects,
    edge::{
        item::{Item, Items},
        object::{Id, Object, elements, text, within},
        references::checked_id,
        resource::{self, CSI_DRIVER, DESCRIPTION, RUNTIME_CLASS, Resource},
    },
    k8s::{
        kind::{ENDPOINT_SLICE, Kind, NAMESPACE, POD, SERVICE, SERVICE_CIDR},
        selector::Selector,
    },
    util::multimap::MultiMap,
};

/// Where an object came from. One object may be in several tables, in different forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    Main,
    /// All pods, trimmed, for `spec.services.backendPods`.
    BackendPods,
    /// Roles and their bindings, trimmed, for `spec.inClusterAPI`. They are not sent as they are.
    Rbac,
    /// The objects of one entry of `spec.extra`.
    Extra(u64),
}

/// Stands for an EndpointSlice of a site-local Service in a shared set. Each site has its own version of that slice.
static PER_SITE: LazyLock<Arc<Item>> = LazyLock::new(|| Arc::new(Object::empty().into()));

pub fn is_per_site(item: &Arc<Item>) -> bool {
    Arc::ptr_eq(item, &PER_SITE)
}

/// What one EdgeSync sends to all of its nodes.
#[derive(Clone, Default, PartialEq)]
pub struct ShareRules {
    pub namespaces: Selector,
    pub services: Selector,
    pub backend_pods: bool,
    pub extras: Vec<Table>,
    /// The entries of `spec.extra` that could not be listed. Nodes keep the objects that they have of those.
    pub unreadable: Vec<ExtraObjects>,
    /// Set with `spec.inClusterAPI`.
    pub coverage: Option<(Id, Arc<Item>)>,
    /// Whether the nodes get the RBAC rules of their pods' service accounts.
    pub read_rules: bool,
}

impl ShareRules {
    /// Whether an object, or the kind that it describes, may belong to an unreadable entry. Discovery may have failed
    /// too, so a kind that is not built in is matched by its API version alone.
    pub fn may_be_unreadable(&self, id: &Id) -> bool {
        self.unreadable.iter().any(|entry| {
            let resource = if id.is(&DESCRIPTION) { id.name().replace(':', "/") } else { id.resource().into() };
            let Some((api_version, _)) = resource.rsplit_once('/') else { return false };
            let is_named = |kind: &Kind| {
                [&kind.name, &kind.plural].iter().any(|name| name.eq_ignore_ascii_case(entry.kind.trim()))
            };
            api_version.eq_ignore_ascii_case(entry.api_version.trim())
                && resource::built_in_kind(&resource).is_none_or(is_named)
        })
    }
}

pub struct Catalog {
    tables: HashMap<Table, Items>,
    by_node: MultiMap<Name, Id>,
    slices_of_service: MultiMap<Id, Id>,
    /// Filled only while [`Table::BackendPods`] exists.
    slices_of_pod: MultiMap<Id, Id>,
}

impl Default for Catalog {
    fn default() -> Self {
        let descriptions = Resource::built_in().filter_map(|resource| resource.description());
        let main = descriptions.map(|(id, object)| (id, Arc::new(object.into()))).collect();
        Self {
            tables: [(Table::Main, main)].into(),
            by_node: MultiMap::default(),
            slices_of_service: MultiMap::default(),
            slices_of_pod: MultiMap::default(),
        }
    }
}

/// The pods that an EndpointSlice points at.
fn backend_pods(slice: &Item) -> Vec<Id> {
    let slice: Value = slice.object.read();
    let targets = elements(&slice["endpoints"]).map(|endpoint| &endpoint["targetRef"]);
    let pods = targets.filter(|target| target["kind"] == "Pod");
    pods.filter_map(|pod| checked_id(&POD, text(&slice["metadata"]["namespace"]), text(&pod["name"]))).collect()
}

impl Catalog {
    pub fn get(&self, table: Table, id: &Id) -> Option<&Arc<Item>> {
        self.tables.get(&table)?.get(id)
    }

    /// A node's pods and VolumeAttachments.
    pub fn on_node(&self, node: &str) -> impl Iterator<Item = &Id> {
        self.by_node.get(node)
    }

    pub fn create_table(&mut self, table: Table) {
        if table == Table::BackendPods
            && let Some(main) = self.tables.get(&Table::Main)
        {
            for (id, slice) in within(main, &ENDPOINT_SLICE, None) {
                backend_pods(slice).into_iter().for_each(|pod| self.slices_of_pod.insert(pod, id.clone()));
            }
        }
        self.tables.insert(table, Items::new());
    }

    pub fn drop_table(&mut self, table: Table) {
        if table == Table::BackendPods {
            self.slices_of_pod = MultiMap::default();
        }
        self.tables.remove(&table);
    }

    /// Adds, updates or deletes an object. Returns the ids for which [`Self::shared`] may have changed.
    pub fn put(&mut self, table: Table, id: &Id, new: Option<Arc<Item>>) -> BTreeSet<Id> {
        let Some(items) = self.tables.get_mut(&table) else { return BTreeSet::new() };
        let old = match &new {
            Some(new) => items.insert(id.clone(), new.clone()),
            None => items.remove(id),
        };
        let mut affected = BTreeSet::from([id.clone()]);
        if table != Table::Main {
            return affected;
        }
        for (item, edit) in [(&old, Edit::Remove), (&new, Edit::Insert)] {
            let Some(item) = item else { continue };
            if let Some(node) = &item.node {
                edit.apply(&mut self.by_node, node, id);
            }
            if id.is(&ENDPOINT_SLICE)
                && let Some(service) = &item.parent
            {
                edit.apply(&mut self.slices_of_service, service, id);
                for pod in self.backend_pods_if_watched(item) {
                    edit.apply(&mut self.slices_of_pod, &pod, id);
                    affected.insert(pod);
                }
            }
        }
        if id.is(&NAMESPACE) {
            let services = self.tables.get(&table).into_iter().flat_map(|main| within(main, &SERVICE, Some(id.name())));
            services.for_each(|(service, _)| self.mark_service_affected(service, &mut affected));
            let slices =
                self.tables.get(&table).into_iter().flat_map(|main| within(main, &ENDPOINT_SLICE, Some(id.name())));
            affected.extend(slices.map(|(slice, _)| slice.clone()));
        } else if id.is(&SERVICE) {
            self.mark_service_affected(id, &mut affected);
        }
        affected
    }

    fn backend_pods_if_watched(&self, slice: &Item) -> Vec<Id> {
        if self.tables.contains_key(&Table::BackendPods) { backend_pods(slice) } else { Vec::new() }
    }

    /// Adds a Service to `affected`, with its EndpointSlices and their pods.
    fn mark_service_affected(&self, service: &Id, affected: &mut BTreeSet<Id>) {
        affected.insert(service.clone());
        for slice in self.slices_of_service.get(service) {
            affected.insert(slice.clone());
            affected
                .extend(self.get(Table::Main, slice).into_iter().flat_map(|slice| self.backend_pods_if_watched(slice)));
        }
    }

    pub fn all_shared(&self, rules: &ShareRules) -> Items {
        let ids = self.tables.values().flat_map(Items::keys).chain(rules.coverage.iter().map(|(id, _)| id));
        ids.filter_map(|id| Some((id.clone(), self.shared(rules, id)?.clone()))).collect()
    }

    /// The version of an object that `rules` send, if they select it.
    pub fn shared<'a>(&'a self, rules: &'a ShareRules, id: &Id) -> Option<&'a Arc<Item>> {
        if let Some((_, coverage)) = rules.coverage.as_ref().filter(|(coverage_id, _)| coverage_id == id) {
            return Some(coverage);
        }
        if let Some(extra) = rules.extras.iter().find_map(|table| self.get(*table, id)) {
            return Some(extra);
        }
        if id.is(&POD) {
            let is_sent_to_all = |slice| {
                let service = self.get(Table::Main, slice).and_then(|slice| slice.parent.as_ref());
                service.is_some_and(|service| self.in_scope(rules, service)) && !self.is_site_local_slice(slice)
            };
            let is_backend = rules.backend_pods && self.slices_of_pod.get(id).any(is_sent_to_all);
            return if is_backend { self.get(Table::BackendPods, id) } else { None };
        }
        match self.in_scope(rules, id) {
            true if self.is_site_local_slice(id) => Some(&PER_SITE),
            true => self.get(Table::Main, id),
            false => None,
        }
    }

    pub fn is_site_local_slice(&self, id: &Id) -> bool {
        let service = self.get(Table::Main, id).and_then(|slice| self.get(Table::Main, slice.parent.as_ref()?));
        service.is_some_and(|service| service.is_site_local)
    }

    /// The API server's Service, the cluster's DNS and their Namespaces are in scope whatever the selectors say.
    fn in_scope(&self, rules: &ShareRules, id: &Id) -> bool {
        let Some(item) = self.get(Table::Main, id) else { return false };
        let namespace_matches = |name| {
            let namespace = self.get(Table::Main, &Id::new(&NAMESPACE, "", name));
            rules.namespaces.matches(&namespace.map(|namespace| namespace.object.labels()).unwrap_or_default())
        };
        if id.is(&ENDPOINT_SLICE) {
            match item.parent.as_ref().filter(|service| self.get(Table::Main, service).is_some()) {
                Some(service) => self.in_scope(rules, service),
                // Only a pod's list has a use for a slice without a Service, but that list must be whole.
                None => {
                    rules.coverage.is_some()
                        && rules.services == Selector::default()
                        && namespace_matches(id.namespace())
                }
            }
        } else if id.is(&SERVICE) {
            let labels = item.object.labels();
            let is_dns = ["kube-dns", "coredns"].contains(&id.name())
                || labels.get("k8s-app").is_some_and(|app| app == "kube-dns");
            (id.namespace(), id.name()) == ("default", "kubernetes")
                || (id.namespace() == "kube-system" && is_dns)
                || (rules.services.matches(&labels) && namespace_matches(id.namespace()))
        } else if id.is(&NAMESPACE) {
            ["default", "kube-system"].contains(&id.name()) || namespace_matches(id.name())
        } else {
            [&DESCRIPTION, &SERVICE_CIDR, &CSI_DRIVER, &RUNTIME_CLASS].iter().any(|kind| id.is(kind))
        }
    }
}

#[derive(Clone, Copy)]
enum Edit {
    Insert,
    Remove,
}

impl Edit {
    fn apply<K: Ord + Clone>(self, index: &mut MultiMap<K, Id>, key: &K, id: &Id) {
        match self {
            Self::Insert => index.insert(key.clone(), id.clone()),
            Self::Remove => index.remove(key, id),
        }
    }
}
