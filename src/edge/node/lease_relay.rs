//! Passes renewals of the node's Lease between the local API and the session with the hub.

use tokio::sync::watch;

use crate::edge::protocol::{RENEWAL_TIMEOUT, Renewal};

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
    /// The hub did not answer in time, but may still renew the Lease.
    Unanswered,
    NoSession,
}

impl LeaseRelay {
    pub async fn renew(&self, renewal: Renewal) -> Outcome {
        let (time, mut replies) = (renewal.time, self.replies.subscribe());
        if self.requests.send(renewal).is_err() {
            return Outcome::NoSession;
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
        tokio::time::timeout(RENEWAL_TIMEOUT, reply).await.unwrap_or(Outcome::Unanswered)
    }
}
