//! Tells a node that no EdgeSync selects whether to erase its copy or to keep it.

use std::time::Duration;

use tokio::time::Instant;

use super::{BEHIND_AFTER, Session, SessionEnd};
use crate::edge::{
    hub::restore::{Provenance, UnselectedAction},
    protocol::{Cause, Refusal, digest},
};

const RESTORE_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Session<'_> {
    /// Ends the session with the right refusal. Returns `Ok` if the node comes to be selected first.
    pub(super) async fn handle_unselected(&mut self) -> Result<(), SessionEnd> {
        let (hub, node) = (self.hub, self.node);
        let provenance = match self.provenance.take() {
            Some(provenance) => provenance,
            None => Provenance::new(&self.request_inventory((0..digest::BUCKETS as u32).collect()).await?),
        };
        let caches_synced = async { tokio::join!(hub.nodes().all.synced(), hub.deleted_syncs().synced()) };
        if tokio::time::timeout(BEHIND_AFTER, caches_synced).await.is_err() {
            let message = "this replica is still reading the cluster's Nodes";
            return Err(Refusal::because(Cause::HubNotReady, message).into());
        }
        // Once refused, a node of release 0.1 watches the API server, and drops the pods that have not been
        // restored yet. So during a restore its connection is held open instead.
        let is_first_release = self.revision == 0;
        loop {
            let Err(mut refusal) = hub.graph.lock().check_servable(node) else { return Ok(()) };
            let mut hold_open = is_first_release;
            if refusal.cause() == Cause::NotSelected {
                let UnselectedAction::KeepCopy { is_restoring } = provenance.unselected_action(hub, node) else {
                    return Err(refusal.into());
                };
                let message = format!(
                    "no EdgeSync selects the node {node}, which keeps its copy in case a restore is under way; \
                     restore the EdgeSync and the node's labels"
                );
                refusal = Refusal { is_restoring, ..Refusal::because(Cause::AwaitingRestore, message) };
                hold_open &= is_restoring;
            }
            if !hold_open {
                return Err(refusal.into());
            }
            // An absence expires, and this node does not reconnect to renew it.
            let recorded = hub.sessions.absences.borrow().get(node).copied();
            if recorded.is_none_or(|(_, at)| at.elapsed() > BEHIND_AFTER) {
                hub.sessions.record_absence(node, refusal.cause());
            }
            self.idle(Some(Instant::now() + RESTORE_POLL_INTERVAL)).await?;
        }
    }
}
