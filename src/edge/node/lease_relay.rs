//! Passes renewals of the node's Lease between the local API and the session with the hub.

use std::time::Duration;

use tokio::sync::watch;

use crate::edge::protocol::Renewal;

/// With the wait for the API server that may follow, this stays under the kubelet's own timeout of 10 s.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct LeaseRelay {
    /// Has a subscriber only while there is a session with a hub that takes renewals.
    pub requests: watch::Sender<Renewal>,
    pub replies: watch::Sender<Renewal>,
}

pub enum Outcome {
    /// With the Lease's new resource version.
    Renewed(String),
    Refused,
    /// There is no session, or the hub did not answer in time.
    Unanswered,
}

impl LeaseRelay {
    pub async fn renew(&self, renewal: Renewal) -> Outcome {
        let (time, mut replies) = (renewal.time, self.replies.subscribe());
        if self.requests.send(renewal).is_err() {
            return Outcome::Unanswered;
        }
        let reply = async {
            while replies.changed().await.is_ok() {
                match &*replies.borrow() {
                    reply if reply.time != time => {}
                    reply if reply.resource_version.is_empty() => break,
                    reply => return Outcome::Renewed(reply.resource_version.clone()),
                }
            }
            Outcome::Refused
        };
        tokio::time::timeout(TIMEOUT, reply).await.unwrap_or(Outcome::Unanswered)
    }
}
