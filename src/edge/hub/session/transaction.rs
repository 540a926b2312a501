//! Sends one transaction, and waits until the node has stored it or has given it up.

use std::{io, pin::pin};

use tokio::{sync::SemaphorePermit, time::Instant};

use super::{End, Session};
use crate::edge::{
    hub::{batch::Update, graph::Transaction, registry::SeatHandle},
    origin::ORIGIN,
    protocol::{Change, Refusal, SyncState, ToHub, ToNode, frame},
};

/// Before compression.
const FRAME_TARGET: usize = 128 << 10;
/// A smaller frame never waits for memory.
const SMALL_FRAME: usize = 32 << 10;

#[derive(PartialEq)]
pub enum Stored {
    Yes,
    No,
}

impl<'a> Session<'a> {
    pub async fn transact(
        &mut self,
        transaction: Transaction,
        seat: SeatHandle<'_>,
        behind_at: Instant,
    ) -> Result<Stored, End> {
        let overdue = async {
            tokio::time::sleep_until(behind_at).await;
            seat.fall_behind();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = overdue => outcome,
            outcome = self.deliver(transaction, seat) => outcome,
        }
    }

    async fn deliver(&mut self, transaction: Transaction, seat: SeatHandle<'_>) -> Result<Stored, End> {
        let Transaction { updates, backlog, is_first_copy, .. } = transaction;
        let disk_bytes = updates.iter().map(Update::disk_bytes).sum();
        let before: Vec<_> = updates.iter().map(|update| (update.id.clone(), update.held)).collect();
        let origins = updates.iter().filter(|update| update.id.is(&ORIGIN));
        let origins: Vec<_> = origins.map(|update| (update.id.clone(), update.item.is_some())).collect();
        self.send_changes(updates, backlog.has_more || backlog.lacks_room).await?;

        let is_answer = |message: &ToHub| message.stored || message.store_failed || message.discarded;
        loop {
            let answer = self.expect(|message| Some(message).filter(is_answer)).await?;
            if answer.stored {
                break;
            }
            seat.set(SyncState::StoreFailed);
            let put_back = if answer.discarded { &*before } else { &[] };
            let has_other_work = self.hub.graph.lock().store_failed(self.node, &self.wake, disk_bytes, put_back);
            if answer.discarded {
                return Ok(Stored::No);
            }
            // A node of the first release tries for ever, unless it loses its session.
            if !is_first_copy && (has_other_work || before.len() > 1) {
                return Err(Refusal::new(
                    "the node cannot store a transaction; its next session starts with what fits",
                )
                .into());
            }
        }
        let provenance = self.provenance.get_or_insert_default();
        for (id, is_held) in origins {
            if is_held {
                provenance.origins.insert(id);
            } else {
                provenance.origins.remove(&id);
            }
        }
        Ok(Stored::Yes)
    }

    async fn send_changes(&mut self, updates: Vec<Update>, more: bool) -> io::Result<()> {
        let mut updates = updates.into_iter();
        loop {
            let (mut in_frame, mut bytes) = (Vec::new(), 0);
            while bytes < FRAME_TARGET
                && let Some(update) = updates.next()
            {
                bytes += update.wire_bytes();
                in_frame.push(update);
            }
            let mut memory = self.reserve(bytes).await?;
            let commit = updates.len() == 0;
            let changes = in_frame.into_iter().map(change).collect();
            let frame = frame::encode(&ToNode { changes, commit, more: commit && more, ..ToNode::default() });
            if let Some(memory) = &mut memory {
                drop(memory.split(bytes.saturating_sub(frame.len())));
            }
            self.write(&frame).await?;
            drop((frame, memory));
            if commit {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Waits until the hub can afford a frame of this size, and answers heartbeats meanwhile.
    async fn reserve(&mut self, bytes: usize) -> io::Result<Option<SemaphorePermit<'a>>> {
        if bytes <= SMALL_FRAME {
            return Ok(None);
        }
        let hub = self.hub;
        let mut permit = pin!(hub.frame_bytes.acquire_many(bytes.min(frame::MAX_BYTES) as u32));
        loop {
            tokio::select! {
                permit = &mut permit => return Ok(permit.ok()),
                Some(_) = self.input.recv() => self.send(ToNode::default()).await?,
            }
        }
    }
}

fn change(update: Update) -> Change {
    let delta = update.delta().cloned();
    let json = match &update.item {
        Some(item) if delta.is_none() => item.object.json().to_vec(),
        _ => Vec::new(),
    };
    Change { id: update.id.to_string(), json, delta }
}
