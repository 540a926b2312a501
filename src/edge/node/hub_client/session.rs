//! An open session with the hub: sends heartbeats, and stores the hub's transactions. See docs/reference/formats.md.

use std::{convert::Infallible, sync::atomic::Ordering, time::Duration};

use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::{Mutex, watch},
};
use tokio_util::sync::CancellationToken;

use super::{HubClient, inventory};
use crate::{
    edge::{
        node::{calls, objects::Changes},
        object::{Id, Object},
        protocol::{Change, HEARTBEAT, HubStream, RENEWAL_REVISION, Renewal, ToHub, ToNode, digest, frame},
    },
    util::error::Error,
};

const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The writing half of the stream, which heartbeats and acknowledgements share.
struct Sender(Mutex<WriteHalf<HubStream>>);

impl Sender {
    async fn send(&self, message: ToHub) -> Result<(), Error> {
        let send = async { frame::send(&mut *self.0.lock().await, &message).await };
        Ok(tokio::time::timeout(frame::SILENCE, send).await.map_err(|_| "the link has gone silent")??)
    }

    /// A renewal of the node's Lease takes the place of a heartbeat.
    async fn send_heartbeats(
        &self,
        mut renewals: watch::Receiver<Renewal>,
        stop: &CancellationToken,
    ) -> Result<Infallible, Error> {
        loop {
            let renewal = tokio::select! {
                () = stop.cancelled() => break,
                () = tokio::time::sleep(HEARTBEAT) => None,
                Ok(()) = renewals.changed() => Some(renewals.borrow_and_update().clone()),
            };
            self.send(ToHub { renewal, ..ToHub::default() }).await?;
        }
        self.send(ToHub { goodbye: true, ..ToHub::default() }).await?;
        // The hub closes the connection. Closing it here could reset it before the hub has read the goodbye.
        std::future::pending().await
    }
}

impl HubClient<'_> {
    /// Returns why the session ended.
    pub async fn run_session(&mut self, stream: HubStream, stop: &CancellationToken) -> Result<Infallible, Error> {
        let (reader, writer) = tokio::io::split(stream);
        let sender = Sender(Mutex::new(writer));
        let renewals = if self.hub_revision >= RENEWAL_REVISION {
            self.node.lease_relay.requests.subscribe()
        } else {
            watch::Sender::default().subscribe()
        };
        tokio::select! {
            end = self.receive_changes(reader, &sender) => end,
            end = sender.send_heartbeats(renewals, stop) => end,
        }
    }

    async fn receive_changes(&mut self, mut reader: ReadHalf<HubStream>, sender: &Sender) -> Result<Infallible, Error> {
        let store = &self.node.store;
        let digest = digest::of(store.hashes(|_| true).iter().map(|(id, hash)| (id, *hash)));
        sender.send(ToHub { digest, ..ToHub::default() }).await?;
        let mut transaction = Changes::new();
        loop {
            let ToNode { differing, changes, commit, more, incomplete, calls, renewed, .. } =
                self.receive(&mut reader).await?;
            if let Some(renewed) = renewed {
                self.node.lease_relay.replies.send_replace(renewed);
            }
            calls.into_iter().for_each(|ticket| calls::answer(self.node, ticket));
            if !differing.is_empty() {
                let hashes = store.hashes(|id| differing.contains(&digest::bucket(id)));
                sender.send(ToHub { inventory: Some(inventory(hashes)), ..ToHub::default() }).await?;
            }
            for change in changes {
                let (id, object) =
                    self.decode(change).ok_or_else(|| frame::malformed("a change that does not apply"))?;
                transaction.insert(id, object);
            }
            if commit {
                let is_stored = self.commit(&std::mem::take(&mut transaction), &incomplete, sender).await?;
                if is_stored && !more && store.has_copy() {
                    self.mark_in_sync();
                }
            }
        }
    }

    fn mark_in_sync(&mut self) {
        self.problem.set(None);
        self.node.is_restoring.store(false, Ordering::Relaxed);
        if self.node.in_sync.send_if_modified(|in_sync| !std::mem::replace(in_sync, true)) {
            tracing::info!("in sync with the hub");
        }
    }

    /// Returns whether the transaction was stored. If it does not fit it is discarded, so that smaller ones can follow.
    async fn commit(&mut self, changes: &Changes, incomplete: &[String], sender: &Sender) -> Result<bool, Error> {
        while let Err(error) = self.node.store.commit_leaving(changes, incomplete.iter().cloned().collect()) {
            self.mark_out_of_sync();
            self.problem.set(Some(error.to_string()));
            // A hub at revision 0 cannot take a transaction back, so the node has to keep trying.
            let discarded = self.hub_revision > 0;
            sender.send(ToHub { store_failed: true, discarded, ..ToHub::default() }).await?;
            if discarded {
                return Ok(false);
            }
            tokio::time::sleep(STORE_RETRY_INTERVAL).await;
        }
        sender.send(ToHub { stored: true, ..ToHub::default() }).await?;
        Ok(true)
    }

    /// Gives an entry of [`Changes`], or `None` if the JSON is malformed or the delta does not match the stored object.
    fn decode(&self, Change { id, json, delta }: Change) -> Option<(Id, Option<Object>)> {
        let id = Id::from(&*id);
        let object = match delta {
            Some(delta) => Some(self.node.store.with_objects(|objects| delta.apply(objects.get(&id)?))?),
            None if json.is_empty() => None,
            None => Some(Object::from_json(json)?),
        };
        Some((id, object))
    }
}
