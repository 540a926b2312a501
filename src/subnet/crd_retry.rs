//! Retries the creation of SubnetLeases while their CRD is missing.
//!
//! Only one node's reconcile keeps trying, and all other nodes are queued when that node is done. So the number of
//! requests does not grow with the cluster, and no node is left in a long backoff when the CRD returns.

use std::time::Duration;

use parking_lot::Mutex;

use super::Name;
use crate::{controller::Action, k8s::error::ApiError};

const INTERVAL: Duration = Duration::from_secs(1);

pub fn is_caused_by_crd(error: &ApiError) -> bool {
    match error {
        ApiError::CrdsMissing => true,
        ApiError::Refused(message) => message.contains("custom resource definition is terminating"),
        _ => false,
    }
}

/// Holds the name of the node that keeps trying.
#[derive(Default)]
pub struct CrdRetry(Mutex<Option<Name>>);

impl CrdRetry {
    pub fn is_left_to_another(&self, name: &Name) -> bool {
        self.0.lock().as_ref().is_some_and(|trying| trying != name)
    }

    /// Makes `name` the node that keeps trying, unless another node already is.
    pub fn begin(&self, name: &Name) -> Action {
        (self.0.lock().get_or_insert_with(|| name.clone()) == name).then_some(INTERVAL).into()
    }

    /// Returns true if `name` was the node that kept trying. The caller must then queue all other nodes.
    pub fn end(&self, name: &Name) -> bool {
        self.0.lock().take_if(|trying| trying == name).is_some()
    }
}
