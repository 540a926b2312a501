//! Retries the creation of SubnetLeases while their CRD is missing.
//!
//! Only one node's reconcile keeps trying, and all other nodes are queued when that node is done. So the number of
//! requests does not grow with the cluster, and no node is left in a long backoff when the CRD returns.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Name;
use crate::{controller::Action, k8s::error::ApiError};

const INTERVAL: Duration = Duration::from_secs(1);

pub fn is_caused_by_crd(error: &ApiError) -> bool {
    matches!(error, ApiError::CrdsMissing | ApiError::CrdTerminating(_))
}

/// Holds the name of the node that keeps trying, and the time of its next attempt.
#[derive(Default)]
pub struct CrdRetry(Mutex<Option<(Name, Instant)>>);

impl CrdRetry {
    /// What the reconcile of `name` must return instead of creating its lease. `None` if it may try now.
    pub fn postpone(&self, name: &Name) -> Option<Action> {
        let state = self.0.lock();
        let (trying, next_attempt) = state.as_ref()?;
        if trying != name {
            return Some(Action::AwaitChange);
        }
        // Changes to other nodes queue this node too, and must not each cause an attempt.
        let time_left = next_attempt.saturating_duration_since(Instant::now());
        (!time_left.is_zero()).then_some(Action::Requeue(time_left))
    }

    /// Records a failed attempt. `name` becomes the node that keeps trying, unless another node already is.
    pub fn record_failure(&self, name: &Name) -> Action {
        let mut state = self.0.lock();
        if state.as_ref().is_some_and(|(trying, _)| trying != name) {
            return Action::AwaitChange;
        }
        *state = Some((name.clone(), Instant::now() + INTERVAL));
        Action::Requeue(INTERVAL)
    }

    /// Returns true if `name` was the node that kept trying. The caller must then queue all other nodes.
    pub fn end(&self, name: &Name) -> bool {
        self.0.lock().take_if(|(trying, _)| trying == name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_node_tries_once_in_each_interval() {
        let (retry, a, b) = (CrdRetry::default(), "a".into(), "b".into());
        assert_eq!(retry.record_failure(&a), Action::Requeue(INTERVAL));
        assert_eq!(retry.record_failure(&b), Action::AwaitChange);
        assert_eq!(retry.postpone(&a), Some(Action::Requeue(INTERVAL)));
        tokio::time::advance(INTERVAL).await;
        assert_eq!((retry.postpone(&a), retry.postpone(&b)), (None, Some(Action::AwaitChange)));
        assert_eq!((retry.end(&b), retry.end(&a), retry.postpone(&b)), (false, true, None));
    }
}
