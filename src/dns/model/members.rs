//! The nodes or endpoints that get a name each from a binding's templates.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::nodes::NodeGroup;

/// The ready endpoints of a Service that have a name, by that name.
pub type Pods = BTreeMap<Arc<str>, Pod>;

#[derive(Default)]
pub struct Pod {
    pub has_hostname: bool,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy)]
pub enum Members<'a> {
    Nodes(&'a NodeGroup),
    Pods(&'a Pods),
}

impl<'a> Members<'a> {
    pub fn names(self) -> Box<dyn Iterator<Item = &'a Arc<str>> + 'a> {
        match self {
            Self::Nodes(group) => Box::new(group.members.keys()),
            Self::Pods(pods) => Box::new(pods.keys()),
        }
    }

    pub fn contains(self, name: &str) -> bool {
        match self {
            Self::Nodes(group) => group.members.contains_key(name),
            Self::Pods(pods) => pods.contains_key(name),
        }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Nodes(group) => group.members.len(),
            Self::Pods(pods) => pods.len(),
        }
    }

    /// An address that several members have counts for each of them.
    pub fn address_count(self) -> usize {
        match self {
            Self::Nodes(group) => group.address_count,
            Self::Pods(pods) => pods.values().map(|pod| pod.addresses.len()).sum(),
        }
    }

    /// An endpoint has no age. A StatefulSet grows by higher numbers, so shorter names count as older.
    pub fn oldest(self, count: usize) -> Vec<&'a Arc<str>> {
        match self {
            Self::Nodes(group) => group.oldest(count),
            Self::Pods(pods) => {
                let mut names: Vec<_> = pods.keys().collect();
                names.sort_by_key(|name| name.len());
                names.truncate(count);
                names
            }
        }
    }
}
