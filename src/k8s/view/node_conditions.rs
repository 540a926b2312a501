use k8s_openapi::api::core::v1::NodeCondition;
use serde::Deserialize;

use crate::k8s::key::ObjectKey;

/// A Node's name and conditions. Every heartbeat changes them, so a cache should keep only what it picks from them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeConditions {
    #[serde(rename = "metadata")]
    pub key: ObjectKey,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<NodeCondition>,
}

impl NodeConditions {
    pub fn find(&self, type_: &str) -> Option<&NodeCondition> {
        self.status.conditions.iter().find(|condition| condition.type_ == type_)
    }
}
