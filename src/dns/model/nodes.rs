//! Groups of nodes, updated one node at a time. Bindings that select the same nodes share a group.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::hash_ring::HashRing;
use crate::{
    api::{AddressType, DnsSource},
    dns::{hash::stable_hash, views::is_routable},
    k8s::{key::ObjectKey, selector::Selector, view::Node},
    util::multimap::MultiMap,
};

/// Equal selections have equal IDs.
pub type GroupId = Arc<str>;

/// Which nodes, and which of their addresses.
#[derive(Clone, Debug)]
pub struct NodeSelection {
    id: GroupId,
    filter: NodeFilter,
    address_type: AddressType,
    excludes_cordoned: bool,
    /// The hash of a label or a name that every matching node must have. With it, a changed node is matched against
    /// only a few groups.
    index_key: Option<u64>,
}

#[derive(Clone, Debug)]
enum NodeFilter {
    Labels(Selector),
    Role(String),
    Name(String),
}

fn label_hash((key, value): (&String, &String)) -> u64 {
    stable_hash(key) ^ stable_hash(value).rotate_left(1)
}

/// A label that every object which matches the selector has, if there is such a label.
fn required_label(selector: &LabelSelector) -> Option<(&String, &String)> {
    fn as_label(requirement: &LabelSelectorRequirement) -> Option<(&String, &String)> {
        match (&*requirement.operator, requirement.values.as_deref()) {
            ("In", Some([value])) => Some((&requirement.key, value)),
            _ => None,
        }
    }
    let first_label = selector.match_labels.iter().flatten().next();
    first_label.or_else(|| selector.match_expressions.iter().flatten().find_map(as_label))
}

impl NodeSelection {
    /// The nodes that a source may need. `None` if it never needs any. The error says why the source is invalid.
    pub fn of(source: &DnsSource) -> Option<Result<Self, String>> {
        if let Some(nodes) = &source.nodes {
            Some(Self::by_labels(nodes.selector.as_ref(), nodes.address_type))
        } else if let Some(service) = &source.service {
            let selection = Self::by_labels(service.node_selector.as_ref(), service.address_type);
            Some(if service.exclude_cordoned { selection.map(Self::without_cordoned) } else { selection })
        } else {
            source.alias.as_deref().map(Self::by_alias)
        }
    }

    fn new(filter: NodeFilter, address_type: AddressType, index_key: Option<u64>) -> Self {
        Self {
            id: format!("{filter:?} {address_type:?}").into(),
            filter,
            address_type,
            excludes_cordoned: false,
            index_key,
        }
    }

    fn without_cordoned(self) -> Self {
        Self { id: format!("{} uncordoned", self.id).into(), excludes_cordoned: true, ..self }
    }

    fn by_labels(selector: Option<&LabelSelector>, address_type: AddressType) -> Result<Self, String> {
        let index_key = selector.and_then(required_label).map(label_hash);
        Ok(Self::new(NodeFilter::Labels(Selector::new(selector)?), address_type, index_key))
    }

    fn by_alias(alias: &str) -> Result<Self, String> {
        let normalized = alias.trim().to_ascii_lowercase();
        let (nodes, address_type) = match normalized.split('/').collect::<Vec<_>>()[..] {
            ["node", nodes, "internal"] => (nodes, AddressType::Internal),
            ["node", nodes, "external"] => (nodes, AddressType::External),
            _ => return Err(format!("{alias:?} is not an alias; write it like node/shop-17/internal")),
        };
        Ok(match nodes.strip_prefix("role=") {
            Some(role) => Self::new(NodeFilter::Role(role.into()), address_type, None),
            None => Self::new(NodeFilter::Name(nodes.into()), address_type, Some(stable_hash(nodes))),
        })
    }

    /// For a selection of one node by its name.
    pub fn node_name(&self) -> Option<&str> {
        if let NodeFilter::Name(name) = &self.filter { Some(name) } else { None }
    }

    /// `None` if the node does not match.
    fn member(&self, node: &Node) -> Option<Member> {
        let matches = match &self.filter {
            NodeFilter::Labels(selector) => selector.matches(&node.labels),
            NodeFilter::Role(role) => kops_role(node).eq_ignore_ascii_case(role),
            NodeFilter::Name(name) => *node.name == **name,
        };
        let matches = matches && !(self.excludes_cordoned && node.cordoned);
        let created = node.created.as_second().try_into().unwrap_or(0);
        matches.then(|| Member { ready: node.ready && !node.deleting, created, addresses: self.addresses(node) })
    }

    fn addresses(&self, node: &Node) -> Vec<IpAddr> {
        let (internal, external) = (usable(&node.internal_ips), usable(&node.external_ips));
        match self.address_type {
            // kops counts a single node's IPv6 addresses as external too.
            AddressType::External if self.node_name().is_some() => {
                external.iter().chain(internal.iter().filter(|address| address.is_ipv6())).copied().collect()
            }
            AddressType::External => external,
            AddressType::ExternalThenInternal if !external.is_empty() => external,
            AddressType::Internal | AddressType::ExternalThenInternal => internal,
        }
    }
}

/// Leaves out what no client can connect to. A loopback address counts only on a node that has no other, as in a
/// cluster on a developer's machine.
fn usable(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let mut usable = addresses.to_vec();
    usable.retain(is_routable);
    if !usable.iter().all(IpAddr::is_loopback) {
        usable.retain(|address| !address.is_loopback());
    }
    usable
}

/// A node's one role, as kops works it out.
fn kops_role(node: &Node) -> &str {
    let roles = [
        ("node-role.kubernetes.io/master", "master"),
        ("node-role.kubernetes.io/control-plane", "control-plane"),
        ("node-role.kubernetes.io/node", "node"),
        ("node-role.kubernetes.io/api-server", "apiserver"),
    ];
    let by_key = roles.into_iter().find(|(label, _)| node.labels.contains_key(*label)).map(|(_, role)| role);
    let by_value = node.labels.get("kubernetes.io/role").map(String::as_str).filter(|role| !role.is_empty());
    by_key.or(by_value).unwrap_or("node")
}

/// What a group keeps of one node.
#[derive(Debug, PartialEq)]
pub struct Member {
    pub ready: bool,
    /// In seconds since 1970.
    created: u32,
    pub addresses: Vec<IpAddr>,
}

pub struct NodeGroup {
    pub selection: NodeSelection,
    pub members: BTreeMap<Arc<str>, Member>,
    pub all_addresses: HashRing,
    pub ready_addresses: HashRing,
    ready_count: usize,
    /// The addresses of all members. An address that several members have counts for each of them.
    pub address_count: usize,
}

impl NodeGroup {
    fn new(selection: NodeSelection) -> Self {
        let (members, all_addresses, ready_addresses) = Default::default();
        Self { selection, members, all_addresses, ready_addresses, ready_count: 0, address_count: 0 }
    }

    /// Whether the group has members, but no Ready member.
    pub fn none_ready(&self) -> bool {
        self.ready_count == 0 && !self.members.is_empty()
    }

    pub fn oldest(&self, count: usize) -> Vec<&Arc<str>> {
        let mut members: Vec<_> = self.members.iter().map(|(name, member)| (member.created, name)).collect();
        members.sort_unstable();
        members.into_iter().take(count).map(|(_, name)| name).collect()
    }

    /// The oldest `min_count` members, and the next oldest for as long as neither family exceeds `max_addresses`.
    pub fn oldest_within(&self, min_count: usize, max_addresses: usize) -> Vec<&Arc<str>> {
        let mut oldest = self.oldest(usize::MAX);
        let (mut by_family, mut fitting) = ([0, 0], 0);
        for member in oldest.iter().filter_map(|name| self.members.get(*name)) {
            for address in &member.addresses {
                by_family[usize::from(address.is_ipv6())] += 1;
            }
            if by_family[0].max(by_family[1]) > max_addresses {
                break;
            }
            fitting += 1;
        }
        oldest.truncate(fitting.max(min_count));
        oldest
    }

    /// Returns whether the group has changed.
    fn set(&mut self, name: &Arc<str>, node: Option<&Node>) -> bool {
        let new = node.and_then(|node| self.selection.member(node));
        if self.members.get(name) == new.as_ref() {
            return false;
        }
        if let Some(old) = self.members.remove(name) {
            self.address_count -= old.addresses.len();
            self.ready_count -= usize::from(old.ready);
            for address in old.addresses {
                self.all_addresses.remove(address);
                if old.ready {
                    self.ready_addresses.remove(address);
                }
            }
        }
        if let Some(new) = new {
            self.address_count += new.addresses.len();
            self.ready_count += usize::from(new.ready);
            for &address in &new.addresses {
                self.all_addresses.insert(address);
                if new.ready {
                    self.ready_addresses.insert(address);
                }
            }
            self.members.insert(name.clone(), new);
        }
        true
    }
}

#[derive(Default)]
pub struct NodeIndex {
    nodes: HashMap<Arc<str>, Arc<Node>>,
    groups: HashMap<GroupId, NodeGroup>,
    by_index_key: MultiMap<Option<u64>, GroupId>,
    /// The bindings that use each group.
    users: MultiMap<GroupId, ObjectKey>,
}

impl NodeIndex {
    pub fn group(&self, id: &GroupId) -> Option<&NodeGroup> {
        self.groups.get(id)
    }

    pub fn group_size(&self, id: &GroupId) -> usize {
        self.group(id).map_or(0, |group| group.members.len())
    }

    /// Creates the group if it is new. Follow this with [`Self::add_user`] or [`Self::drop_if_unused`].
    pub fn ensure_group(&mut self, selection: NodeSelection) -> GroupId {
        if let Some(group) = self.groups.get(&selection.id) {
            // All users share the group's own copy of the ID, which can be long.
            return group.selection.id.clone();
        }
        let id = selection.id.clone();
        self.by_index_key.insert(selection.index_key, id.clone());
        let mut group = NodeGroup::new(selection);
        for (name, node) in &self.nodes {
            group.set(name, Some(node));
        }
        self.groups.insert(id.clone(), group);
        id
    }

    pub fn add_user(&mut self, selection: NodeSelection, binding: &ObjectKey) -> GroupId {
        let id = self.ensure_group(selection);
        self.users.insert(id.clone(), binding.clone());
        id
    }

    pub fn remove_user(&mut self, id: &GroupId, binding: &ObjectKey) {
        self.users.remove(id, binding);
        self.drop_if_unused(id);
    }

    pub fn drop_if_unused(&mut self, id: &GroupId) {
        if self.users.count(id) == 0
            && let Some(group) = self.groups.remove(id)
        {
            self.by_index_key.remove(&group.selection.index_key, id);
        }
    }

    /// Calls `affected` for each binding whose group the node changes, with whether the group's
    /// [`NodeGroup::none_ready`] has changed too.
    pub fn set(&mut self, name: &Arc<str>, node: Option<Arc<Node>>, mut affected: impl FnMut(&ObjectKey, bool)) {
        let old = match &node {
            Some(node) => self.nodes.insert(name.clone(), node.clone()),
            None => self.nodes.remove(name),
        };
        // The groups without an index key may match any node.
        let mut index_keys = BTreeSet::from([None, Some(stable_hash(&**name))]);
        index_keys.extend(old.iter().chain(&node).flat_map(|node| &node.labels).map(|label| Some(label_hash(label))));
        for id in index_keys.iter().flat_map(|index_key| self.by_index_key.get(index_key)) {
            let Some(group) = self.groups.get_mut(id) else { continue };
            let none_was_ready = group.none_ready();
            if group.set(name, node.as_deref()) {
                for binding in self.users.get(id) {
                    affected(binding, group.none_ready() != none_was_ready);
                }
            }
        }
    }
}
