//! One node's stream. A transaction is sent only when the last is stored, so a slow node builds no queue.

mod transaction;

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::{Notify, mpsc, watch},
    time::Instant,
};

use super::{
    Hub,
    batch::{Backlog, Update},
    connection::Stream,
    graph::Transaction,
    identity::Identity,
    registry::SeatHandle,
    restore::{Dismissal, Provenance},
    session::transaction::Stored,
};
use crate::edge::{
    origin::Origin,
    protocol::{
        Cause, Hello, Inventory, REVISION, Refusal, SyncState, ToHub, ToNode, Trust, VERSION, Welcome, digest, frame,
    },
};

/// A node that lacks a change for longer is not in sync.
pub const BEHIND_AFTER: Duration = Duration::from_secs(10);
const LOOK_FOR_RESTORE_EVERY: Duration = Duration::from_secs(1);

pub enum End {
    Refused(Refusal),
    Broken(io::Error),
    Goodbye,
}

impl From<Refusal> for End {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

pub(super) struct Session<'a> {
    pub hub: &'a Hub,
    pub node: &'a str,
    pub revision: u32,
    pub wake: Arc<Notify>,
    /// `None` until the node has been asked what it holds.
    pub provenance: Option<Provenance>,
    pub output: WriteHalf<&'a mut Stream>,
    pub input: mpsc::Receiver<ToHub>,
    identity: watch::Receiver<Option<Arc<Identity>>>,
    trust: Option<Trust>,
}

/// Counts a session, and keeps its place in the graph, for as long as its node is served.
struct Attached<'a> {
    hub: &'a Hub,
    node: &'a str,
    wake: Arc<Notify>,
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.hub.graph.lock().detach(self.node, &self.wake);
        self.hub.meters.sessions.dec();
    }
}

pub async fn run<'a>(hub: &'a Hub, hello: &'a Hello, stream: &'a mut Stream) -> End {
    let admitted = hub.graph.lock().admit(&hello.node);
    // Whether a node that nothing selects is to drop its copy depends on where the copy came from.
    let is_unselected = admitted.is_err();
    if let Err(refusal) = admitted
        && refusal.cause() != Cause::NotSelected
    {
        return refusal.into();
    }
    let ((reader, output), (sender, input)) = (tokio::io::split(stream), mpsc::channel(1));
    let mut session = Session {
        hub,
        node: &hello.node,
        revision: hello.revision,
        wake: Arc::default(),
        provenance: hello.provenance.as_ref().map(Provenance::new),
        output,
        input,
        identity: hub.identity.subscribe(),
        trust: None,
    };
    if is_unselected
        && hello.revision > 0
        && session.provenance.is_some()
        && let Err(end) = Box::pin(session.dismiss()).await
    {
        return end;
    }
    tokio::select! {
        biased;
        Err(end) = listen(reader, sender) => end,
        Err(end) = session.talk() => end,
    }
}

/// Runs beside the writing, so that silence is noticed even while a write is stuck.
async fn listen(mut reader: ReadHalf<&mut Stream>, sender: mpsc::Sender<ToHub>) -> Result<Infallible, End> {
    loop {
        let message: ToHub = frame::receive(&mut reader, frame::MAX_BYTES).await?;
        if message.goodbye {
            return Err(End::Goodbye);
        } else if message == ToHub::default() {
            let _ = sender.try_send(message);
        } else if sender.send_timeout(message, frame::SILENCE).await.is_err() {
            return Err(frame::malformed("more than it was asked for").into());
        }
    }
}

impl Session<'_> {
    async fn talk(&mut self) -> Result<Infallible, End> {
        self.trust = self.identity.borrow_and_update().as_ref().map(|identity| identity.trust.clone());
        let time = Timestamp::now().as_microsecond().unsigned_abs();
        let welcome = Welcome { version: VERSION, time, revision: REVISION };
        self.send(ToNode { welcome: Some(welcome), trust: self.trust.clone(), ..ToNode::default() }).await?;
        let mut digest = self.expect(|message| Some(message.digest).filter(|digest| !digest.is_empty())).await?;
        loop {
            // With no digest every bucket differs, so a second round starts from the node's whole inventory.
            match self.serve(std::mem::take(&mut digest)).await {
                Err(End::Refused(refusal)) if refusal.cause() == Cause::NotSelected => Box::pin(self.dismiss()).await?,
                Err(end) => return Err(end),
            }
        }
    }

    async fn inventory(&mut self, differing: Vec<u32>) -> io::Result<Inventory> {
        if differing.is_empty() {
            return Ok(Inventory::default());
        }
        self.send(ToNode { differing, ..ToNode::default() }).await?;
        self.expect(|message| message.inventory).await
    }

    async fn serve(&mut self, digest: Vec<u64>) -> Result<Infallible, End> {
        let (hub, node) = (self.hub, self.node);
        let (differing, origins) = {
            let mut graph = hub.graph.lock();
            let differing = graph.attach(node, &self.wake, &digest)?;
            let is_held = |id: &&_| !differing.contains(&digest::bucket(id));
            let origins: Vec<_> = graph.origins(node).filter(is_held).cloned().collect();
            (differing, origins)
        };
        // A session keeps whatever lives across a wait.
        drop(digest);
        hub.meters.sessions.inc();
        let (_attached, seat) = (Attached { hub, node, wake: self.wake.clone() }, hub.fleet.seat(node));
        let mut inventory = self.inventory(differing).await?;
        let mut provenance = Provenance::new(&inventory);
        provenance.origins.extend(origins);
        let is_foreign = provenance.is_foreign(&hub.graph.lock());
        self.provenance = Some(provenance);
        if is_foreign {
            Box::pin(self.note_unknown_origins(&mut inventory, seat.handle())).await?;
        }

        let (mut owes_commit, mut lacking_since, mut reading_since) = (true, None, None);
        // A node that lacked room is out of sync until a commit says otherwise, even if nothing is left to send.
        let mut lacked_room = false;
        loop {
            let Some(transaction) = self.next_transaction(&mut inventory)? else {
                // With no session the node follows its pods at the API server, which is better than waiting.
                if reading_since.get_or_insert_with(Instant::now).elapsed() > BEHIND_AFTER {
                    if !hub.graph.lock().is_throttled {
                        return Err(Refusal::because(
                            Cause::HubNotReady,
                            "this replica is still reading the node's objects",
                        )
                        .into());
                    }
                    seat.handle().fall_behind();
                }
                self.idle(None).await?;
                continue;
            };
            reading_since = None;
            let (backlog, retry_at) = (transaction.backlog, transaction.retry_at);
            let has_work = owes_commit || !transaction.updates.is_empty() || (lacked_room && !backlog.lacks_room);
            let behind_at = *lacking_since.get_or_insert_with(Instant::now) + BEHIND_AFTER;
            if has_work {
                let started = Instant::now();
                // Boxed, since an idle session is not to hold the memory of a transaction.
                let stored = Box::pin(self.transact(transaction, seat.handle(), behind_at)).await?;
                lacked_room = stored == Stored::No || backlog.lacks_room;
                if stored == Stored::No {
                    continue;
                }
                if !std::mem::replace(&mut owes_commit, backlog.has_more) {
                    hub.meters.lag.observe(started.elapsed().as_secs_f64());
                }
            }
            if backlog == Backlog::default() {
                lacking_since = None;
                hub.graph.lock().caught_up(node);
                seat.handle().set(SyncState::InSync);
            } else if backlog.lacks_room {
                seat.handle().set(SyncState::StoreFailed);
            } else if !backlog.has_more && behind_at <= Instant::now() {
                seat.handle().set(SyncState::Behind);
            }
            if !has_work {
                let turns_behind = lacking_since.map(|_| behind_at).filter(|at| *at > Instant::now());
                self.idle(retry_at.or(turns_behind)).await?;
            }
        }
    }

    /// One lock covers the judgement and the choice, so that no EdgeSync can vanish between the two.
    fn next_transaction(&self, inventory: &mut Inventory) -> Result<Option<Transaction>, Refusal> {
        let mut graph = self.hub.graph.lock();
        let spared = self.provenance.as_ref().map(|provenance| provenance.spared(self.hub, &graph, self.node));
        graph.take(self.node, &self.wake, inventory, &spared.unwrap_or_default())
    }

    /// Gives a copy from another cluster origins that match no UID, so that later sessions know of the restore too.
    async fn note_unknown_origins(&mut self, inventory: &mut Inventory, seat: SeatHandle<'_>) -> Result<(), End> {
        let current: Vec<_> =
            self.hub.graph.lock().origins(self.node).filter_map(|id| Origin::parse(id.name())).collect();
        let unknown =
            |origin: Origin| Origin { sync_uid: "unknown".into(), node_uid: "unknown".into(), ..origin }.object();
        let mut updates = Vec::new();
        for (id, object) in current.into_iter().filter_map(unknown) {
            inventory.held.insert(id.to_string(), object.hash);
            updates.push(Update { id, held: None, item: Some(Arc::new(object.into())) });
        }
        let backlog = Backlog { has_more: true, ..Backlog::default() };
        let transaction = Transaction { updates, backlog, is_first_copy: false, retry_at: None };
        self.transact(transaction, seat, Instant::now() + BEHIND_AFTER).await.map(drop)
    }

    /// Deals with a node that nothing selects. Returns `Ok` if it comes to be selected.
    async fn dismiss(&mut self) -> Result<(), End> {
        let (hub, node) = (self.hub, self.node);
        let provenance = match self.provenance.take() {
            Some(provenance) => provenance,
            None => Provenance::new(&self.inventory((0..digest::BUCKETS as u32).collect()).await?),
        };
        let known = async { tokio::join!(hub.nodes().all.synced(), hub.deleted().synced()) };
        if tokio::time::timeout(BEHIND_AFTER, known).await.is_err() {
            return Err(
                Refusal::because(Cause::HubNotReady, "this replica is still reading the cluster's Nodes").into()
            );
        }
        loop {
            let Err(refusal) = hub.graph.lock().admit(node) else { return Ok(()) };
            if refusal.cause() == Cause::NotSelected {
                let Dismissal::Keep { is_restoring } = provenance.dismissal(hub, node) else {
                    return Err(refusal.into());
                };
                // A node of the first release would follow the API server once refused, and drop the pods that are
                // not back yet. So its connection is held open.
                if self.revision > 0 || !is_restoring {
                    let message = format!(
                        "no EdgeSync selects the node {node}, which keeps its copy in case a restore is under way; \
                         restore the EdgeSync and the node's labels"
                    );
                    return Err(Refusal { is_restoring, ..Refusal::because(Cause::AwaitingRestore, message) }.into());
                }
            } else if self.revision > 0 {
                return Err(refusal.into());
            }
            let noted = hub.fleet.absences.borrow().get(node).copied();
            if noted.is_none_or(|(_, at)| at.elapsed() > BEHIND_AFTER) {
                let is_unselected = refusal.cause() == Cause::NotSelected;
                hub.fleet.note_absence(node, if is_unselected { Cause::AwaitingRestore } else { refusal.cause() });
            }
            self.idle(Some(Instant::now() + LOOK_FOR_RESTORE_EVERY)).await?;
        }
    }

    /// Waits for something to do. A heartbeat ends the wait too, so what depends on the time is looked at regularly.
    async fn idle(&mut self, until: Option<Instant>) -> io::Result<()> {
        tokio::select! {
            () = self.wake.notified() => {}
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            Some(_) = self.input.recv() => self.send(ToNode::default()).await?,
            Ok(()) = self.identity.changed() => {
                let new = self.identity.borrow_and_update().as_ref().map(|identity| identity.trust.clone());
                if std::mem::replace(&mut self.trust, new) != self.trust {
                    self.send(ToNode { trust: self.trust.clone(), ..ToNode::default() }).await?;
                }
            }
        }
        Ok(())
    }

    /// Answers heartbeats until a message comes from which `pick` takes something.
    pub async fn expect<T>(&mut self, pick: impl Fn(ToHub) -> Option<T>) -> io::Result<T> {
        loop {
            match pick(self.input.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?) {
                Some(picked) => return Ok(picked),
                None => self.send(ToNode::default()).await?,
            }
        }
    }

    pub async fn send(&mut self, message: ToNode) -> io::Result<()> {
        let frame = frame::encode(&message);
        drop(message);
        self.write(&frame).await
    }

    pub async fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        self.hub.meters.sent_bytes.inc_by(frame.len() as u64);
        frame::write(&mut self.output, frame).await
    }
}
