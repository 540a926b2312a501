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
/// A renewal that the hub makes late conflicts with the node's own, and the kubelet then sends two more requests.
const PAUSE_AFTER_TIMEOUT: Duration = Duration::from_secs(60);
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Default)]
pub struct RenewalHistory {
    /// The last renewal that the API server itself accepted.
    last_direct: Mutex<Option<(Instant, LeaseContent)>>,
    paused_until: Mutex<Option<Instant>>,
}

impl RenewalHistory {
    fn pause_after(&self, outcome: &Outcome) {
        let pause = match outcome {
            Outcome::Refused => PAUSE_AFTER_REFUSAL,
            Outcome::Unanswered => PAUSE_AFTER_TIMEOUT,
            Outcome::Renewed(_) | Outcome::NoSession => return,
        };
        *self.paused_until.lock() = Some(Instant::now() + pause);
    }

    /// The hub writes only the time, so a change of anything else must go to the API server.
    fn allows_relay(&self, content: &LeaseContent) -> bool {
        self.paused_until.lock().is_none_or(|end| end < Instant::now())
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
        let outcome = node.lease_relay.renew(renewal).await;
        history.pause_after(&outcome);
        if let Outcome::Renewed(version) = outcome {
            let lease = body::with_expected_version(&request.body, &version)?;
            let mut response = response::json(StatusCode::OK, response::full_body(lease));
            response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(PROTOBUF));
            return Some(response);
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

        for (outcome, pause) in [(Outcome::Refused, 300), (Outcome::Unanswered, 60)] {
            history.pause_after(&outcome);
            for (seconds, is_allowed) in [(pause - 10, false), (20, true)] {
                tokio::time::advance(Duration::from_secs(seconds)).await;
                accept_directly();
                assert_eq!(history.allows_relay(&content), is_allowed);
            }
        }
        history.pause_after(&Outcome::NoSession);
        assert!(history.allows_relay(&content));
    }
}
