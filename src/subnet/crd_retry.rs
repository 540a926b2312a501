//! While the SubnetLease CRD is missing, one node keeps trying to make its lease, and the others wait for it.
//! So the cost does not grow with the cluster, and no node is left in a long backoff when the CRD returns.

use std::time::Duration;

use parking_lot::Mutex;

use super::{Books, Name};
use crate::k8s::error::ApiError;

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

    /// Returns when `name` is to try again, unless another node does that.
    pub fn begin(&self, name: &Name) -> Option<Duration> {
        (self.0.lock().get_or_insert_with(|| name.clone()) == name).then_some(INTERVAL)
    }

    /// Wakes every node if `name` was the one that kept trying.
    pub fn end(&self, name: &Name, books: &Books) {
        let was_trying = self.0.lock().take_if(|trying| trying == name).is_some();
        if was_trying {
            books.record(|ledger| ledger.everything());
        }
    }
}
