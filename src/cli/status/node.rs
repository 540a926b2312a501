//! What `moorline status` reads of a Node.

use k8s_openapi::api::core::{v1 as corev1, v1::NodeCondition};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;

use crate::k8s::{cache::ViewOf, key::ObjectKey, view};

pub struct Node {
    pub view: view::Node,
    conditions: view::NodeConditions,
}

impl ViewOf<corev1::Node> for Node {}

impl Node {
    /// A placeholder for a node that has a SubnetLease but no Node, such as one that is pinned and has not joined yet.
    pub fn absent(key: ObjectKey) -> Self {
        Self { view: view::Node { name: key.name, ..view::Node::default() }, conditions: Default::default() }
    }

    pub fn exists(&self) -> bool {
        !self.view.uid.is_empty()
    }

    pub fn condition(&self, type_: &str) -> Option<&NodeCondition> {
        self.conditions.find(type_)
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <Box<RawValue>>::deserialize(deserializer)?;
        let conditions = serde_json::from_str(json.get()).map_err(Error::custom)?;
        let view = serde_json::from_str(json.get()).map_err(Error::custom)?;
        Ok(Self { view, conditions })
    }
}
