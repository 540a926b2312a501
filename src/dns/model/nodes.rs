//! Groups of nodes, kept current one node at a time. Bindings that select alike share a group.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::hash_ring::Ring;
use crate::{
    api::AddressType,
    dns::hash::stable_hash,
    k8s::{key::ObjectKey, selector::Selector, view::Node},
    util::multimap::MultiMap,
};

/// Which nodes, and which of their addresses.
#[derive(Clone, Debug)]
pub struct Choice {
    /// Equal for equal choices.
    id: GroupId,
    members: Members,
    address_type: AddressType,
    /// A hash of something that every member has, so that a node is tried against few groups.
    anchor: Option<u64>,
}

#[derive(Clone, Debug)]
enum Members {
    Selected(Selector),
    Role(String),
    Named(String),
}

pub type GroupId = Arc<str>;

fn label_anchor((key, value): (&String, &String)) -> u64 {
    stable_hash(key) ^ stable_hash(value).rotate_left(1)
}

impl Choice {
    fn new(members: Members, address_type: AddressType, anchor: Option<u64>) -> Self {
        Self { id: format!("{members:?} {address_type:?}").into(), members, address_type, anchor }
    }

    pub fn selected(selector: Option<&LabelSelector>, address_type: AddressType) -> Result<Self, String> {
        let anchor = selector.and_then(|selector| {
            let mut expressions = selector.match_expressions.iter().flatten();
            let single =
                expressions.find_map(|expression| match (&*expression.operator, expression.values.as_deref()) {
                    ("In", Some([value])) => Some((&expression.key, value)),
                    _ => None,
                });
            selector.match_labels.iter().flatten().next().or(single).map(label_anchor)
        });
        Ok(Self::new(Members::Selected(Selector::new(selector)?), address_type, anchor))
    }

    pub fn alias(alias: &str) -> Result<Self, String> {
        let (whom, address_type) = match alias.trim().to_ascii_lowercase().split('/').collect::<Vec<_>>()[..] {
            ["node", whom, "internal"] => (whom.to_owned(), AddressType::Internal),
            ["node", whom, "external"] => (whom.to_owned(), AddressType::External),
            _ => return Err(format!("{alias:?} is not an alias; write it like node/shop-17/internal")),
        };
        Ok(match whom.strip_prefix("role=") {
            Some(role) => Self::new(Members::Role(role.into()), address_type, None),
            None => Self::new(Members::Named(whom.clone()), address_type, Some(stable_hash(whom))),
        })
    }

    /// The one node that it asks for by name.
    pub fn named(&self) -> Option<&str> {
        if let Members::Named(name) = &self.members { Some(name) } else { None }
    }

    fn member(&self, node: &Node) -> Option<Member> {
        let belongs = match &self.members {
            Members::Selected(selector) => selector.matches(&node.labels),
            Members::Role(wanted) => role(node).eq_ignore_ascii_case(wanted),
            Members::Named(name) => *node.name == **name,
        };
        let created = node.created.as_second().try_into().unwrap_or(0);
        belongs.then(|| Member { ready: node.ready && !node.deleting, created, addresses: self.addresses(node) })
    }

    fn addresses(&self, node: &Node) -> Vec<IpAddr> {
        let (internal, external) = (&node.internal_ips, &node.external_ips);
        match self.address_type {
            // kops counts a single node's IPv6 addresses as external too.
            AddressType::External if self.named().is_some() => {
                external.iter().chain(internal.iter().filter(|address| address.is_ipv6())).copied().collect()
            }
            AddressType::External => external.clone(),
            AddressType::ExternalThenInternal if !external.is_empty() => external.clone(),
            AddressType::Internal | AddressType::ExternalThenInternal => internal.clone(),
        }
    }
}

/// A node's one role, as kops works it out.
fn role(node: &Node) -> &str {
    let roles = [
        ("node-role.kubernetes.io/master", "master"),
        ("node-role.kubernetes.io/control-plane", "control-plane"),
        ("node-role.kubernetes.io/node", "node"),
        ("node-role.kubernetes.io/api-server", "apiserver"),
    ];
    let marked = roles.into_iter().find(|(label, _)| node.labels.contains_key(*label)).map(|(_, role)| role);
    let named = node.labels.get("kubernetes.io/role").map(String::as_str).filter(|role| !role.is_empty());
    marked.or(named).unwrap_or("node")
}

#[derive(Debug, PartialEq)]
pub struct Member {
    pub ready: bool,
    /// In seconds since 1970.
    created: u32,
    pub addresses: Vec<IpAddr>,
}

pub struct Group {
    pub choice: Choice,
    pub members: BTreeMap<Arc<str>, Member>,
    pub all: Ring,
    pub ready: Ring,
    ready_count: usize,
    /// Of all members. An address that several have counts for each.
    pub address_count: usize,
}

impl Group {
    /// It has members, and not one of them is Ready.
    pub fn none_ready(&self) -> bool {
        self.ready_count == 0 && !self.members.is_empty()
    }

    pub fn oldest(&self, count: usize) -> Vec<&Arc<str>> {
        let mut members: Vec<_> = self.members.iter().map(|(name, member)| (member.created, name)).collect();
        members.sort_unstable();
        members.into_iter().take(count).map(|(_, name)| name).collect()
    }

    /// The oldest `count` members, and the next ones for as long as neither family has more than `addresses`.
    pub fn oldest_within(&self, count: usize, addresses: usize) -> Vec<&Arc<str>> {
        let (mut families, mut oldest) = ([0, 0], self.oldest(usize::MAX));
        let fitting = oldest.iter().filter_map(|name| self.members.get(*name)).take_while(|member| {
            member.addresses.iter().for_each(|address| families[usize::from(address.is_ipv6())] += 1);
            families[0].max(families[1]) <= addresses
        });
        oldest.truncate(fitting.count().max(count));
        oldest
    }

    /// Returns whether that changed anything.
    fn set(&mut self, name: &Arc<str>, node: Option<&Node>) -> bool {
        let new = node.and_then(|node| self.choice.member(node));
        if self.members.get(name) == new.as_ref() {
            return false;
        }
        if let Some(old) = self.members.remove(name) {
            self.count(&old, -1);
        }
        if let Some(new) = new {
            self.count(&new, 1);
            self.members.insert(name.clone(), new);
        }
        true
    }

    fn count(&mut self, member: &Member, change: i32) {
        self.address_count =
            self.address_count.saturating_add_signed(member.addresses.len() as isize * change as isize);
        member.addresses.iter().for_each(|address| self.all.count(*address, change));
        if member.ready {
            member.addresses.iter().for_each(|address| self.ready.count(*address, change));
            self.ready_count = self.ready_count.saturating_add_signed(change as isize);
        }
    }
}

#[derive(Default)]
pub struct Nodes {
    nodes: HashMap<Arc<str>, Arc<Node>>,
    groups: HashMap<GroupId, Group>,
    by_anchor: MultiMap<Option<u64>, GroupId>,
    /// The bindings that use each group.
    users: MultiMap<GroupId, ObjectKey>,
}

impl Nodes {
    pub fn group(&self, id: &GroupId) -> Option<&Group> {
        self.groups.get(id)
    }

    pub fn size(&self, id: &GroupId) -> usize {
        self.group(id).map_or(0, |group| group.members.len())
    }

    pub fn join(&mut self, choice: Choice, user: &ObjectKey) -> GroupId {
        let id = self.ensure(choice);
        self.users.insert(id.clone(), user.clone());
        id
    }

    /// Makes the group if it is new. Follow it with `join` or `drop_if_unused`.
    pub fn ensure(&mut self, choice: Choice) -> GroupId {
        let id = self.groups.get(&choice.id).map_or(&choice.id, |group| &group.choice.id).clone();
        self.groups.entry(id.clone()).or_insert_with(|| {
            self.by_anchor.insert(choice.anchor, id.clone());
            let (members, all, ready) = Default::default();
            let mut group = Group { choice, members, all, ready, ready_count: 0, address_count: 0 };
            for (name, node) in &self.nodes {
                group.set(name, Some(node));
            }
            group
        });
        id
    }

    pub fn leave(&mut self, id: &GroupId, user: &ObjectKey) {
        self.users.remove(id, user);
        self.drop_if_unused(id);
    }

    pub fn drop_if_unused(&mut self, id: &GroupId) {
        if self.users.count(id) == 0
            && let Some(group) = self.groups.remove(id)
        {
            self.by_anchor.remove(&group.choice.anchor, id);
        }
    }

    /// Calls `changed` for each user of a group that the node changes, with whether that flipped `none_ready`.
    pub fn set(&mut self, name: &Arc<str>, node: Option<Arc<Node>>, mut changed: impl FnMut(&ObjectKey, bool)) {
        let old = match &node {
            Some(node) => self.nodes.insert(name.clone(), node.clone()),
            None => self.nodes.remove(name),
        };
        let labels = old.iter().chain(&node).flat_map(|node| &node.labels);
        let anchors = labels.map(label_anchor).chain([stable_hash(&**name)]).map(Some).chain([None]);
        for id in anchors.collect::<BTreeSet<_>>().iter().flat_map(|anchor| self.by_anchor.get(anchor)) {
            let Some(group) = self.groups.get_mut(id) else { continue };
            let none_was_ready = group.none_ready();
            if group.set(name, node.as_deref()) {
                self.users.get(id).for_each(|user| changed(user, group.none_ready() != none_was_ready));
            }
        }
    }
}
