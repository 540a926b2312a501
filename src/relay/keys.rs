//! Decides whose key the relay accepts: that of a node whose SubnetLease is Ready.
//!
//! A lease can be deleted by accident or be absent during a restore, so a key outlives its lease for as long as the
//! Node exists. Agents keep their routes by the same rule.

use std::{collections::HashMap, sync::Arc};

use crate::{
    api::reasons::subnet::LeaseReason,
    controller::conditions::{self, READY},
    k8s::view::SubnetLease,
    wellknown::wireguard::{self, BackendData, NodeId, PublicKey},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaseState {
    Ready(PublicKey),
    /// The Node is gone, or the lease is not Ready or has no key.
    Refused,
    /// The lease is missing, or the operator has not reconciled it yet.
    Unknown,
}

impl LeaseState {
    pub fn of(lease: Option<&SubnetLease>) -> Self {
        let Some(status) = lease.map(|lease| &lease.status) else { return Self::Unknown };
        let ready = conditions::find(&status.conditions, READY);
        let Some(ready) = ready.filter(|ready| ready.reason.parse() != Ok(LeaseReason::NodeMissing)) else {
            return Self::Unknown;
        };
        let backend = status.backend.as_ref().filter(|backend| backend.type_ == wireguard::BACKEND_TYPE);
        let data = backend.and_then(|backend| BackendData::parse(backend.data.as_ref().or(backend.data_v6.as_ref())?));
        match data {
            Some(data) if ready.status == "True" => Self::Ready(data.public_key),
            _ => Self::Refused,
        }
    }
}

#[derive(Default)]
pub struct Keys {
    by_node: HashMap<Arc<str>, PublicKey>,
    /// How many nodes have each key. For a moment two may.
    holders: HashMap<PublicKey, u32>,
}

impl Keys {
    pub fn accepts(&self, key: &PublicKey) -> bool {
        self.holders.contains_key(key)
    }

    /// Returns the ID of a key that is no longer accepted.
    pub fn set(&mut self, node: &Arc<str>, state: LeaseState) -> Option<NodeId> {
        match state {
            LeaseState::Unknown => None,
            LeaseState::Refused => self.by_node.remove(node).and_then(|old| self.release(old)),
            LeaseState::Ready(key) => {
                *self.holders.entry(key).or_default() += 1;
                let old = self.by_node.insert(node.clone(), key)?;
                self.release(old)
            }
        }
    }

    fn release(&mut self, key: PublicKey) -> Option<NodeId> {
        let holders = self.holders.get_mut(&key)?;
        *holders -= 1;
        (*holders == 0 && self.holders.remove(&key).is_some()).then(|| key.id())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: PublicKey = PublicKey([1; 32]);
    const NEW: PublicKey = PublicKey([2; 32]);

    #[test]
    fn a_key_outlives_its_lease_but_not_its_node() {
        let (mut keys, node) = (Keys::default(), "a".into());
        for state in [LeaseState::Ready(OLD), LeaseState::Unknown, LeaseState::Ready(OLD), LeaseState::Unknown] {
            assert_eq!((keys.set(&node, state), keys.accepts(&OLD)), (None, true));
        }
        assert_eq!((keys.set(&node, LeaseState::Refused), keys.accepts(&OLD)), (Some(OLD.id()), false));
    }

    #[test]
    fn a_replaced_or_refused_key_is_revoked() {
        let (mut keys, node) = (Keys::default(), "a".into());
        keys.set(&node, LeaseState::Ready(OLD));
        assert_eq!(keys.set(&node, LeaseState::Ready(NEW)), Some(OLD.id()));
        assert_eq!(keys.set(&node, LeaseState::Refused), Some(NEW.id()));
    }

    #[test]
    fn a_node_that_copied_a_key_cannot_revoke_it() {
        let mut keys = Keys::default();
        keys.set(&"owner".into(), LeaseState::Ready(OLD));
        keys.set(&"copier".into(), LeaseState::Ready(OLD));
        assert_eq!((keys.set(&"copier".into(), LeaseState::Refused), keys.accepts(&OLD)), (None, true));
    }
}
