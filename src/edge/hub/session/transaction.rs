//! Sends one transaction, and waits until the node has stored or discarded it.

use std::{io, pin::pin};

use tokio::{sync::SemaphorePermit, time::Instant};

use super::{Session, SessionEnd};
use crate::edge::{
    hub::{batch::Update, graph::Transaction, registry::Registration},
    origin::ORIGIN,
    protocol::{Change, Refusal, SyncState, ToHub, ToNode, frame},
};

/// Before compression.
const TARGET_FRAME_BYTES: usize = 128 << 10;
/// A frame up to this size never waits for memory.
const SMALL_FRAME_BYTES: usize = 32 << 10;

#[derive(PartialEq)]
pub enum Outcome {
    Stored,
    Discarded,
}

impl<'a> Session<'a> {
    /// Marks the node as behind if the transaction is still open at `behind_at`.
    pub(super) async fn transact(
        &mut self,
        transaction: Transaction,
        registration: &Registration<'_>,
        behind_at: Instant,
    ) -> Result<Outcome, SessionEnd> {
        let mark_behind = async {
            tokio::time::sleep_until(behind_at).await;
            registration.fall_behind();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = mark_behind => never,
            outcome = self.deliver(transaction, registration) => outcome,
        }
    }

    async fn deliver(
        &mut self,
        transaction: Transaction,
        registration: &Registration<'_>,
    ) -> Result<Outcome, SessionEnd> {
        let Transaction { updates, backlog, is_first_copy, incomplete, .. } = transaction;
        let disk_bytes = updates.iter().map(Update::disk_bytes).sum();
        let old_hashes: Vec<_> = updates.iter().map(|update| (update.id.clone(), update.old_hash)).collect();
        let origins = updates.iter().filter(|update| update.id.is(&ORIGIN));
        let origins: Vec<_> = origins.map(|update| (update.id.clone(), update.item.is_some())).collect();
        self.send_changes(updates, backlog.has_more || backlog.is_disk_full, Vec::from_iter(incomplete)).await?;

        let is_reply = |message: &ToHub| message.stored || message.store_failed || message.discarded;
        loop {
            let reply = self.receive(|message| is_reply(&message).then_some(message)).await?;
            if reply.stored {
                break;
            }
            registration.set(SyncState::StoreFailed);
            let to_resend = if reply.discarded { &*old_hashes } else { &[] };
            let has_other_work =
                self.hub.graph.lock().record_store_failure(self.node, &self.wake, disk_bytes, to_resend);
            if reply.discarded {
                return Ok(Outcome::Discarded);
            }
            // A node of release 0.1 retries for ever. Only ending the session lets a smaller transaction through.
            if !is_first_copy && (has_other_work || old_hashes.len() > 1) {
                let message = "the node cannot store a transaction; its next session starts with what fits";
                return Err(Refusal::new(message).into());
            }
        }
        let provenance = self.provenance.get_or_insert_default();
        for (id, was_added) in origins {
            if was_added {
                provenance.origins.insert(id);
            } else {
                provenance.origins.remove(&id);
            }
        }
        Ok(Outcome::Stored)
    }

    /// Splits the updates into frames, the last of which commits. `more` says that the node is still not in sync then.
    async fn send_changes(&mut self, updates: Vec<Update>, more: bool, mut incomplete: Vec<String>) -> io::Result<()> {
        let mut updates = updates.into_iter();
        loop {
            let (mut in_frame, mut bytes) = (Vec::new(), 0);
            while bytes < TARGET_FRAME_BYTES
                && let Some(update) = updates.next()
            {
                bytes += update.wire_bytes();
                in_frame.push(update);
            }
            let mut memory = self.reserve_memory(bytes).await?;
            let commit = updates.len() == 0;
            let changes = in_frame.into_iter().map(to_change).collect();
            let incomplete = if commit { std::mem::take(&mut incomplete) } else { Vec::new() };
            let frame =
                frame::encode(&ToNode { changes, commit, more: commit && more, incomplete, ..ToNode::default() });
            if let Some(memory) = &mut memory {
                // Release what compression has saved before waiting for the link.
                drop(memory.split(bytes.saturating_sub(frame.len())));
            }
            self.write(&frame).await?;
            drop((frame, memory));
            if commit {
                return Ok(());
            }
            self.send_calls().await?;
            tokio::task::yield_now().await;
        }
    }

    /// Waits until the hub has memory for a frame of this size, and answers heartbeats meanwhile.
    async fn reserve_memory(&mut self, bytes: usize) -> io::Result<Option<SemaphorePermit<'a>>> {
        if bytes <= SMALL_FRAME_BYTES {
            return Ok(None);
        }
        let hub = self.hub;
        let mut permit = pin!(hub.frame_memory.acquire_many(bytes.min(frame::MAX_BYTES) as u32));
        loop {
            tokio::select! {
                permit = &mut permit => return Ok(permit.ok()),
                Some(_) = self.input.recv() => self.send_heartbeat().await?,
            }
        }
    }
}

fn to_change(update: Update) -> Change {
    let delta = update.delta().cloned();
    let json = match &update.item {
        Some(item) if delta.is_none() => item.object.json().to_vec(),
        _ => Vec::new(),
    };
    Change { id: update.id.to_string(), json, delta }
}
