//! The objects that the nodes of one site share: its members, their pods, and its part of each site-local Service.
//!
//! Each of them is derived from a *source*: a Node, a pod or an EndpointSlice.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::Graph;
use crate::{
    edge::{
        hub::{Name, catalog::Table, needed::pods_of},
        item::{Item, SERVICE_NAME_LABEL},
        object::{Id, keep_fields, text, within},
        site::{MAX_LINKED_NODES, MEMBER, SITE_POD, site_pod},
    },
    k8s::kind::{ENDPOINT_SLICE, Kind, POD},
    util::multimap::MultiMap,
};

/// The labels of a slice that kube-proxy and CoreDNS read.
const SLICE_LABELS: [&str; 4] = [
    SERVICE_NAME_LABEL,
    "endpointslice.kubernetes.io/managed-by",
    "service.kubernetes.io/headless",
    "service.kubernetes.io/service-proxy-name",
];

/// A node's place in a site.
#[derive(Clone, PartialEq)]
pub struct Membership {
    /// `<label>=<value>`, which cannot be the name of a node.
    pub site: Name,
    pub node_created: Timestamp,
    pub member: Arc<Item>,
}

#[derive(Default)]
pub struct Sites {
    /// A node that is in no site counts as a site of its own, under its own name.
    nodes: MultiMap<Name, Name>,
    /// The sites that have more nodes than can be linked.
    pub too_large: BTreeSet<Name>,
    derived: HashMap<Id, Derived>,
    site_local_slices_by_node: MultiMap<Name, Id>,
    outdated_sites: BTreeSet<Name>,
    outdated_sources: BTreeSet<Id>,
}

/// What one source has added to the sites.
#[derive(Default)]
struct Derived {
    sites: Vec<Name>,
    /// The nodes of a slice's endpoints, whether or not they are edge nodes.
    nodes: Vec<Name>,
}

/// The versions of a derived object, by site.
type Versions = BTreeMap<Name, Arc<Item>>;

impl Graph {
    /// Puts a selected node into a site, or into none.
    pub fn set_membership(&mut self, name: &Name, membership: Option<Membership>) {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.membership != membership) else { return };
        if node.site() == membership.as_ref().map_or(name, |membership| &membership.site) {
            node.membership = membership;
            self.sites.outdated_sources.insert(Id::new(&MEMBER, "", name));
            return;
        }
        self.leave_site(name);
        if let Some(node) = self.nodes.get_mut(name) {
            node.mark_site_dirty(&self.shared, membership.as_ref().map_or(name, |membership| &membership.site));
            node.membership = membership;
        }
        self.enter_site(name);
    }

    pub(super) fn enter_site(&mut self, name: &Name) {
        let Some(site) = self.nodes.get(name).map(|node| node.site().clone()) else { return };
        self.sites.nodes.insert(site.clone(), name.clone());
        self.sites.outdated_sites.insert(site);
        self.mark_sources_outdated(name);
    }

    pub(super) fn leave_site(&mut self, name: &Name) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let site = node.site().clone();
        node.mark_site_dirty(&self.shared, &site);
        node.is_linked = false;
        self.sites.nodes.remove(&site, name);
        self.sites.outdated_sites.insert(site);
        self.mark_sources_outdated(name);
    }

    fn mark_sources_outdated(&mut self, node: &str) {
        let pods = self.catalog.on_node(node).filter(|id| id.is(&POD));
        let sources = pods.chain(self.sites.site_local_slices_by_node.get(node)).cloned();
        self.sites.outdated_sources.extend(sources.chain([Id::new(&MEMBER, "", node)]));
    }

    /// Catches up with the nodes that have entered or left a site.
    pub fn update_sites(&mut self) {
        for site in std::mem::take(&mut self.sites.outdated_sites) {
            self.choose_linked_nodes(&site);
        }
        for source in std::mem::take(&mut self.sites.outdated_sources) {
            self.derive(&source);
        }
    }

    /// The oldest nodes are linked, so that a node which joins cannot take another's place.
    fn choose_linked_nodes(&mut self, site: &Name) {
        let age = |name: &Name| Some((self.nodes.get(name)?.membership.as_ref()?.node_created, name.clone()));
        let by_age: BTreeSet<_> = self.sites.nodes.get(site).filter_map(age).collect();
        if by_age.len() > MAX_LINKED_NODES {
            self.sites.too_large.insert(site.clone());
        } else {
            self.sites.too_large.remove(site);
        }
        for (rank, (_, name)) in by_age.into_iter().enumerate() {
            let is_linked = rank < MAX_LINKED_NODES;
            if let Some(node) = self.nodes.get_mut(&name).filter(|node| node.is_linked != is_linked) {
                node.mark_site_dirty(&self.shared, site);
                node.is_linked = is_linked;
                self.mark_sources_outdated(&name);
            }
        }
    }

    /// Brings what is derived from one source up to date, in every site.
    pub(super) fn derive(&mut self, source: &Id) {
        // A stub says nothing about the object, so the sites keep what they have.
        if self.catalog.get(Table::Main, source).is_some_and(|item| item.is_stub()) {
            return;
        }
        let id = if source.is(&POD) { Id::of(&SITE_POD, &source.key()) } else { source.clone() };
        let (mut versions, nodes) = if source.is(&ENDPOINT_SLICE) {
            self.slice_versions(source).unwrap_or_default()
        } else if source.is(&POD) {
            (Versions::from_iter(self.pod_version(source, &id)), Vec::new())
        } else {
            let membership = self.linked_membership(source.name());
            (Versions::from_iter(membership.map(|place| (place.site.clone(), place.member.clone()))), Vec::new())
        };
        let old = self.sites.derived.remove(source).unwrap_or_default();
        let new = Derived { sites: versions.keys().cloned().collect(), nodes };
        old.nodes.iter().for_each(|node| self.sites.site_local_slices_by_node.remove(node, source));
        new.nodes.iter().for_each(|node| self.sites.site_local_slices_by_node.insert(node.clone(), source.clone()));
        for site in BTreeSet::from_iter(old.sites.iter().chain(&new.sites)) {
            self.set_site_item(site, &id, versions.remove(site));
        }
        if !new.sites.is_empty() || !new.nodes.is_empty() {
            self.sites.derived.insert(source.clone(), new);
        }
    }

    fn set_site_item(&mut self, site: &Name, id: &Id, item: Option<Arc<Item>>) {
        if self.shared.in_site(site, id) == item.as_ref() {
            return;
        }
        for name in self.sites.nodes.get(site) {
            if let Some(node) = self.nodes.get_mut(name) {
                node.mark_dirty(&self.shared, id);
            }
        }
        let items = self.shared.by_site.entry(site.clone()).or_default();
        match item {
            Some(item) => items.insert(id.clone(), item),
            None => items.remove(id),
        };
        if items.is_empty() {
            self.shared.by_site.remove(site);
        }
    }

    fn linked_membership(&self, node: &str) -> Option<&Membership> {
        self.nodes.get(node).filter(|node| node.is_linked)?.membership.as_ref()
    }

    fn pod_version(&self, pod: &Id, id: &Id) -> Option<(Name, Arc<Item>)> {
        let pod = self.catalog.get(Table::Main, pod)?;
        let site = &self.linked_membership(pod.node.as_ref()?)?.site;
        self.charged_version(pod, &SITE_POD, site, id, site_pod(pod.object.read())?)
    }

    /// Splits a slice by the sites of its endpoints, and returns the endpoints' nodes too. `None` unless the slice is
    /// that of a site-local Service.
    fn slice_versions(&self, id: &Id) -> Option<(Versions, Vec<Name>)> {
        let source = self.catalog.get(Table::Main, id).filter(|_| self.catalog.is_site_local_slice(id))?;
        let mut slice: Value = source.object.read();
        let Value::Array(endpoints) = slice.get_mut("endpoints")?.take() else { return None };
        // The generation and the annotations change with every endpoint, and so would reach every site.
        keep_fields(slice.get_mut("metadata")?, &["name", "namespace", "uid", "creationTimestamp", "labels"]);
        keep_fields(slice.pointer_mut("/metadata/labels")?, &SLICE_LABELS);
        let (mut by_site, mut nodes) = (BTreeMap::<&Name, Vec<Value>>::new(), Vec::new());
        for endpoint in endpoints {
            let node = Name::from(text(&endpoint["nodeName"]));
            if let Some(entry) = self.nodes.get(&node) {
                by_site.entry(entry.site()).or_default().push(endpoint);
            }
            nodes.push(node);
        }
        let versions = by_site.into_iter().filter_map(|(site, mut endpoints)| {
            // The EndpointSlice controller reorders all endpoints whenever it writes a slice.
            endpoints.sort_by_cached_key(Value::to_string);
            slice["endpoints"] = endpoints.into();
            self.charged_version(source, &ENDPOINT_SLICE, site, id, slice.clone())
        });
        Some((versions.collect(), nodes))
    }

    fn charged_version(
        &self,
        source: &Item,
        kind: &Kind,
        site: &Name,
        id: &Id,
        value: Value,
    ) -> Option<(Name, Arc<Item>)> {
        let replaced = self.shared.in_site(site, id).map(|replaced| &**replaced);
        let item = source.charge_derived(Item::new(kind, value).ok()?, kind, &id.key(), replaced);
        Some((site.clone(), Arc::new(item)))
    }

    /// Whether the pods of some linked node of this node's site have not been read yet.
    pub(super) fn is_site_loading(&self, name: &str) -> bool {
        let Some(membership) = self.linked_membership(name) else { return false };
        let members =
            self.shared.by_site.get(&membership.site).into_iter().flat_map(|items| within(items, &MEMBER, None));
        members.map(|(id, _)| pods_of(id.name())).any(|pods| !self.needed.is_fetched(&pods))
    }
}
