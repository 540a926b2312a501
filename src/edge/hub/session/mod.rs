//! The session with one node. A transaction is sent only once the previous one is stored, so nothing queues up for a
//! slow node.

mod transaction;
mod unselected;

use std::{collections::BTreeSet, convert::Infallible, io, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::{Notify, mpsc, watch},
    time::Instant,
};
use transaction::Outcome;

use super::{
    Hub,
    batch::{Backlog, Update},
    graph::{STILL_READING, Transaction},
    registry::Registration,
    restore::Provenance,
};
use crate::{
    edge::{
        origin::Origin,
        protocol::{
            AcceptedStream, CALLS_REVISION, Cause, Hello, Inventory, REVISION, Refusal, Renewal, SyncState, ToHub,
            ToNode, Trust, VERSION, Welcome, digest, frame,
        },
    },
    hub::identity::Identity,
};

/// A node that has been missing a change for this long is no longer in sync.
const BEHIND_AFTER: Duration = Duration::from_secs(10);

pub enum SessionEnd {
    Refused(Refusal),
    Broken(io::Error),
    Goodbye,
}

impl From<Refusal> for SessionEnd {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for SessionEnd {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

struct Session<'a> {
    hub: &'a Hub,
    node: &'a str,
    /// The node's protocol revision.
    revision: u32,
    /// The graph wakes the session through this, and tells sessions apart by its address.
    wake: Arc<Notify>,
    /// `None` until the node has said what it holds.
    provenance: Option<Provenance>,
    output: WriteHalf<&'a mut AcceptedStream>,
    input: mpsc::Receiver<ToHub>,
    /// The reply to the node's latest renewal, which goes out with the next heartbeat.
    renewed: Arc<Mutex<Option<Renewal>>>,
    identity: watch::Receiver<Option<Arc<Identity>>>,
    /// What the node was last sent.
    trust: Option<Trust>,
}

/// Detaches a session from the graph when dropped.
struct AttachGuard<'a> {
    hub: &'a Hub,
    node: &'a str,
    wake: Arc<Notify>,
}

impl Drop for AttachGuard<'_> {
    fn drop(&mut self) {
        self.hub.graph.lock().detach(self.node, &self.wake);
        self.hub.metrics.sessions.dec();
    }
}

pub async fn run<'a>(hub: &'a Hub, hello: &'a Hello, stream: &'a mut AcceptedStream) -> SessionEnd {
    let is_unselected = match hub.graph.lock().check_servable(&hello.node) {
        Ok(()) => false,
        // Whether such a node must erase its copy depends on where the copy came from, so it is not refused yet.
        Err(refusal) if refusal.cause() == Cause::NotSelected => true,
        Err(refusal) => return refusal.into(),
    };
    let (reader, output) = tokio::io::split(stream);
    let (sender, input) = mpsc::channel(1);
    let renewed = Arc::new(Mutex::default());
    let mut session = Session {
        renewed: renewed.clone(),
        hub,
        node: &hello.node,
        revision: hello.revision,
        wake: Arc::default(),
        provenance: hello.provenance.as_ref().map(Provenance::new),
        output,
        input,
        identity: hub.server.identity.subscribe(),
        trust: None,
    };
    // A node that has sent its provenance in the Hello can be refused without a Welcome.
    if is_unselected
        && hello.revision > 0
        && session.provenance.is_some()
        && let Err(end) = Box::pin(session.handle_unselected()).await
    {
        return end;
    }
    tokio::select! {
        biased;
        Err(end) = read_messages(hub, &hello.node, reader, sender, &renewed) => end,
        Err(end) = session.serve() => end,
    }
}

/// Runs concurrently with the writes, so that a dead link is noticed even while a write is blocked.
async fn read_messages(
    hub: &Hub,
    node: &str,
    mut reader: ReadHalf<&mut AcceptedStream>,
    sender: mpsc::Sender<ToHub>,
    renewed: &Mutex<Option<Renewal>>,
) -> Result<Infallible, SessionEnd> {
    let mut next_renewal = Instant::now();
    loop {
        let mut message: ToHub = frame::receive(&mut reader, frame::MAX_BYTES).await?;
        if let Some(renewal) = message.renewal.take() {
            let reply = Box::pin(hub.leases.renew(&hub.operator.cluster, node, renewal, &mut next_renewal)).await;
            *renewed.lock() = Some(reply);
        }
        if message.goodbye {
            return Err(SessionEnd::Goodbye);
        } else if message == ToHub::default() {
            // A heartbeat may be dropped while an earlier message is still waiting.
            let _ = sender.try_send(message);
        } else if sender.send_timeout(message, frame::SILENCE).await.is_err() {
            return Err(frame::malformed("more than it was asked for").into());
        }
    }
}

impl Session<'_> {
    async fn serve(&mut self) -> Result<Infallible, SessionEnd> {
        self.trust = self.current_trust();
        let time = Timestamp::now().as_microsecond().unsigned_abs();
        let welcome = Welcome { version: VERSION, time, revision: REVISION };
        self.send(ToNode { welcome: Some(welcome), trust: self.trust.clone(), ..ToNode::default() }).await?;
        let mut digest = self.receive(|message| (!message.digest.is_empty()).then_some(message.digest)).await?;
        loop {
            // An empty digest differs in every bucket, so a node that is selected again sends its whole inventory.
            let Err(end) = self.serve_selected(std::mem::take(&mut digest)).await;
            if !matches!(&end, SessionEnd::Refused(refusal) if refusal.cause() == Cause::NotSelected) {
                return Err(end);
            }
            Box::pin(self.handle_unselected()).await?;
        }
    }

    /// Finds out what the node holds, and keeps it in sync for as long as an EdgeSync selects it.
    async fn serve_selected(&mut self, digest: Vec<u64>) -> Result<Infallible, SessionEnd> {
        let (hub, node) = (self.hub, self.node);
        let (differing, origins) = {
            let mut graph = hub.graph.lock();
            let differing = graph.attach(node, &self.wake, &digest)?;
            // The node holds everything in the buckets that match, although its inventory will not list those.
            let origins = graph.origins(node).filter(|id| !differing.contains(&digest::bucket(id)));
            let origins: Vec<_> = origins.cloned().collect();
            (differing, origins)
        };
        // Otherwise the digest would take memory for as long as the session lasts.
        drop(digest);
        hub.metrics.sessions.inc();
        let _attached = AttachGuard { hub, node, wake: self.wake.clone() };
        let registration = hub.sessions.register(node, self.revision >= CALLS_REVISION);

        let mut inventory = self.request_inventory(differing).await?;
        let mut provenance = Provenance::new(&inventory);
        provenance.origins.extend(origins);
        let is_from_another_cluster = provenance.is_from_another_cluster(&hub.graph.lock());
        self.provenance = Some(provenance);
        if is_from_another_cluster {
            Box::pin(self.send_placeholder_origins(&mut inventory, &registration)).await?;
        }
        self.stream_changes(&mut inventory, &registration).await
    }

    async fn stream_changes(
        &mut self,
        inventory: &mut Inventory,
        registration: &Registration<'_>,
    ) -> Result<Infallible, SessionEnd> {
        // A node counts itself in sync only after a commit with nothing more to come, even an empty commit.
        let mut owes_commit = true;
        // For the same reason, a node whose disk was full needs a commit even if nothing is left to send.
        let mut was_disk_full = false;
        let mut lagging_since = None;
        let mut incomplete_since = None;
        // What the node was last told that it lacks.
        let mut known_gaps = BTreeSet::new();
        loop {
            self.send_calls().await?;
            let Some(transaction) = self.next_transaction(inventory)? else {
                if incomplete_since.get_or_insert_with(Instant::now).elapsed() > BEHIND_AFTER {
                    // Without a session, the node watches its pods at the API server. That beats waiting here, unless
                    // the API server is overloaded.
                    if !self.hub.graph.lock().is_throttled {
                        return Err(Refusal::because(Cause::HubNotReady, STILL_READING).into());
                    }
                    registration.fall_behind();
                }
                self.idle(None).await?;
                continue;
            };
            incomplete_since = None;
            let (backlog, retry_at) = (transaction.backlog, transaction.retry_at);
            // The gaps matter to a node only before it is sent changes that came after the missing objects.
            let has_closed_gap = self.revision >= CALLS_REVISION && !known_gaps.is_subset(&transaction.incomplete);
            let has_work = owes_commit
                || !transaction.updates.is_empty()
                || (was_disk_full && !backlog.is_disk_full)
                || has_closed_gap;
            let behind_at = *lagging_since.get_or_insert_with(Instant::now) + BEHIND_AFTER;
            if has_work {
                let (started, gaps) = (Instant::now(), transaction.incomplete.clone());
                // Boxed, so that an idle session does not reserve the memory of this future.
                let outcome = Box::pin(self.transact(transaction, registration, behind_at)).await?;
                was_disk_full = outcome == Outcome::Discarded || backlog.is_disk_full;
                if outcome == Outcome::Discarded {
                    continue;
                }
                known_gaps = gaps;
                // The initial sync and the later parts of a backlog would distort the lag.
                if !owes_commit {
                    self.hub.metrics.lag.observe(started.elapsed().as_secs_f64());
                }
                owes_commit = backlog.has_more;
            }
            if backlog == Backlog::default() {
                lagging_since = None;
                self.hub.graph.lock().record_in_sync(self.node);
                registration.set(SyncState::InSync);
            } else if backlog.is_disk_full {
                registration.set(SyncState::StoreFailed);
            } else if !backlog.has_more && behind_at <= Instant::now() {
                registration.set(SyncState::Behind);
            }
            if !has_work {
                let will_fall_behind = lagging_since.is_some() && behind_at > Instant::now();
                self.idle(retry_at.or(will_fall_behind.then_some(behind_at))).await?;
            }
        }
    }

    async fn send_calls(&mut self) -> io::Result<()> {
        let calls = self.hub.graph.lock().take_calls(self.node, &self.wake);
        if calls.is_empty() { Ok(()) } else { Box::pin(self.send(ToNode { calls, ..ToNode::default() })).await }
    }

    /// Both steps run under one lock, so that no EdgeSync can vanish after it was decided what the node retains.
    fn next_transaction(&self, inventory: &mut Inventory) -> Result<Option<Transaction>, Refusal> {
        let mut graph = self.hub.graph.lock();
        let retention = self.provenance.as_ref().map(|provenance| provenance.retention(self.hub, &graph, self.node));
        graph.next_transaction(self.node, &self.wake, inventory, &retention.unwrap_or_default())
    }

    /// Gives a copy from another cluster origins that match no UID, so that later sessions detect the restore too.
    async fn send_placeholder_origins(
        &mut self,
        inventory: &mut Inventory,
        registration: &Registration<'_>,
    ) -> Result<(), SessionEnd> {
        let mut updates = Vec::new();
        for origin in self.hub.graph.lock().origins(self.node).filter_map(|id| Origin::parse(id.name())) {
            let placeholder = Origin { sync_uid: "unknown".into(), node_uid: "unknown".into(), ..origin };
            let Some((id, object)) = placeholder.object() else { continue };
            inventory.held.insert(id.to_string(), object.hash);
            updates.push(Update { id, old_hash: None, item: Some(Arc::new(object.into())) });
        }
        let backlog = Backlog { has_more: true, ..Backlog::default() };
        let transaction =
            Transaction { updates, backlog, is_first_copy: false, retry_at: None, incomplete: BTreeSet::new() };
        self.transact(transaction, registration, Instant::now() + BEHIND_AFTER).await.map(drop)
    }

    async fn request_inventory(&mut self, buckets: Vec<u32>) -> io::Result<Inventory> {
        if buckets.is_empty() {
            return Ok(Inventory::default());
        }
        self.send(ToNode { differing: buckets, ..ToNode::default() }).await?;
        self.receive(|message| message.inventory).await
    }

    /// Waits for work. A heartbeat ends the wait too, so the caller regularly checks what depends on the time.
    async fn idle(&mut self, until: Option<Instant>) -> io::Result<()> {
        tokio::select! {
            () = self.wake.notified() => {}
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            Some(_) = self.input.recv() => self.send_heartbeat().await?,
            Ok(()) = self.identity.changed() => {
                let trust = self.current_trust();
                if trust != self.trust {
                    self.trust = trust;
                    self.send(ToNode { trust: self.trust.clone(), ..ToNode::default() }).await?;
                }
            }
        }
        Ok(())
    }

    fn current_trust(&mut self) -> Option<Trust> {
        self.identity.borrow_and_update().as_ref().map(|identity| identity.trust.clone())
    }

    /// Waits for a message for which `extract` returns a value, and answers heartbeats and sends calls meanwhile.
    async fn receive<T>(&mut self, extract: impl Fn(ToHub) -> Option<T>) -> io::Result<T> {
        loop {
            tokio::select! {
                message = self.input.recv() => match extract(message.ok_or(io::ErrorKind::UnexpectedEof)?) {
                    Some(value) => return Ok(value),
                    None => self.send_heartbeat().await?,
                },
                // No change is missed by this, because the session looks for work before it next waits for any.
                () = self.wake.notified() => self.send_calls().await?,
            }
        }
    }

    async fn send_heartbeat(&mut self) -> io::Result<()> {
        let renewed = self.renewed.lock().take();
        self.send(ToNode { renewed, ..ToNode::default() }).await
    }

    async fn send(&mut self, message: ToNode) -> io::Result<()> {
        let frame = frame::encode(&message);
        drop(message);
        self.write(&frame).await
    }

    async fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        self.hub.metrics.sent_bytes.inc_by(frame.len() as u64);
        frame::write(&mut self.output, frame).await
    }
}
