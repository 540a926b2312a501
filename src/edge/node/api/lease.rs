//! Decides which renewals of the node's Lease go through the hub, which saves most of an idle node's traffic.

use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    body::{self, LeaseContent},
    forward::{self, Timeout},
    request::LocalRequest,
    response::{self, ApiResponse},
};
use crate::edge::node::{Node, lease_relay::Outcome, upstream::Connectivity};

/// A renewal goes to the API server itself when none has for this long. So a node that reaches only the hub does not
/// stay Ready, and the connection is reused before either side closes it as idle, which is after 90 s.
const DIRECT_INTERVAL: Duration = Duration::from_secs(55);
/// A hub that refuses is overloaded or lacks the permission, and asking it again costs data.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(300);
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Default)]
pub struct RenewalHistory {
    /// The last renewal that the API server itself accepted.
    last_direct: Mutex<Option<(Instant, LeaseContent)>>,
    last_refusal: Mutex<Option<Instant>>,
}

impl RenewalHistory {
    /// The hub writes only the time, so a change of anything else must go to the API server.
    fn allows_relay(&self, content: &LeaseContent) -> bool {
        self.last_refusal.lock().is_none_or(|at| at.elapsed() > PAUSE_AFTER_REFUSAL)
            && self
                .last_direct
                .lock()
                .as_ref()
                .is_some_and(|(at, last)| at.elapsed() < DIRECT_INTERVAL && last == content)
    }
}

/// Serves an update of the node's own Lease. `None` if the API server cannot be reached.
pub async fn update(node: &Node, request: &LocalRequest) -> Option<ApiResponse> {
    let history = &node.kubelet.renewals;
    let Some((renewal, content)) = body::lease_renewal(&request.body) else {
        return forward::streamed(node, request, Timeout::Short).await;
    };
    if node.relays_lease && node.upstream.is(Connectivity::Up) && history.allows_relay(&content) {
        match node.lease_relay.renew(renewal).await {
            Outcome::Renewed(version) => {
                let lease = body::with_expected_version(&request.body, &version)?;
                let mut response = response::json(StatusCode::OK, response::full_body(lease));
                response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(PROTOBUF));
                return Some(response);
            }
            Outcome::Refused => *history.last_refusal.lock() = Some(Instant::now()),
            Outcome::Unanswered => {}
        }
    }
    history.last_direct.lock().take();
    let response = forward::streamed(node, request, Timeout::Short).await?;
    if response.status().is_success() {
        *history.last_direct.lock() = Some((Instant::now(), content));
    }
    Some(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_hub_renews_only_soon_after_the_api_server_has() {
        let (history, content) = (RenewalHistory::default(), LeaseContent::default());
        let accept_directly = || *history.last_direct.lock() = Some((Instant::now(), content.clone()));
        assert!(!history.allows_relay(&content));
        accept_directly();
        tokio::time::advance(Duration::from_secs(52)).await;
        assert!(history.allows_relay(&content));
        tokio::time::advance(Duration::from_secs(8)).await;
        assert!(!history.allows_relay(&content));

        *history.last_refusal.lock() = Some(Instant::now());
        for (seconds, is_allowed) in [(290, false), (20, true)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            accept_directly();
            assert_eq!(history.allows_relay(&content), is_allowed);
        }
    }
}
