//! An origin records which EdgeSync, selecting which Node, caused a copy or an extended toleration.
//!
//! A restore from a backup gives objects new UIDs. So the UIDs in an origin show whether an object that the cluster
//! lacks was deleted, or has just not been restored yet.

use std::fmt;

use k8s_openapi::jiff::Timestamp;

use super::object::{Id, Object};
use crate::k8s::{
    cache::end_of_restore_grace,
    key::ObjectKey,
    kind::{Kind, NAMESPACE},
};

/// A node stores origins in its copy. The kind has no description, so the local API does not serve them.
pub static ORIGIN: Kind = Kind::new("edge.moorline.dev/v1", "Origin", "origins");

/// Every copy has this Namespace, and its UID identifies the cluster.
pub fn kube_system() -> Id {
    Id::new(&NAMESPACE, "", "kube-system")
}

/// Whether an object was created so recently that it may be part of a restore that has not finished.
pub fn is_in_restore_grace(created: Timestamp) -> bool {
    Timestamp::now() < end_of_restore_grace(created)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub sync: String,
    pub sync_uid: String,
    pub node_uid: String,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.sync, self.sync_uid, self.node_uid)
    }
}

impl Origin {
    pub fn parse(text: &str) -> Option<Self> {
        let (sync, uids) = text.split_once(':')?;
        let (sync_uid, node_uid) = uids.split_once(':')?;
        Some(Self { sync: sync.into(), sync_uid: sync_uid.into(), node_uid: node_uid.into() })
    }

    /// The origin as an object. All of its content is in the id, since a node's inventory has only ids and hashes.
    pub fn object(&self) -> Option<(Id, Object)> {
        Object::internal(&ORIGIN, &ObjectKey::global(self.to_string()), &())
    }
}
