//! One node's stream. A transaction is sent only when the last is stored, so a slow node builds no queue.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{
    io::{ReadHalf, WriteHalf},
    sync::{Notify, mpsc},
    time::Instant,
};

use super::{Hub, admit::Stream, fleet::Seat, graph::Update};
use crate::edge::protocol::{Change, Refusal, Standing, ToHub, ToNode, VERSION, Welcome, frame};

/// Before compression.
const FRAME_TARGET: usize = 128 << 10;
/// A node that takes longer to store a transaction is not in sync.
const BEHIND_AFTER: Duration = Duration::from_secs(10);

pub enum End {
    Refused(Refusal),
    Broken(io::Error),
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

struct Session<'a> {
    hub: &'a Hub,
    node: &'a str,
    wake: Arc<Notify>,
    seat: Seat<'a>,
    output: WriteHalf<&'a mut Stream>,
    input: mpsc::Receiver<ToHub>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.hub.graph.lock().detach(self.node, &self.wake);
        self.hub.meters.sessions.dec();
    }
}

pub async fn run<'a>(hub: &'a Hub, node: &'a str, stream: &'a mut Stream) -> End {
    if let Err(refusal) = hub.graph.lock().admit(node) {
        return refusal.into();
    }
    let ((reader, output), (sender, input)) = (tokio::io::split(stream), mpsc::channel(1));
    hub.meters.sessions.inc();
    let mut session = Session { hub, node, wake: Arc::default(), seat: hub.fleet.seat(node), output, input };
    tokio::select! {
        Err(end) = session.talk() => end,
        Err(error) = listen(reader, sender) => error.into(),
    }
}

/// Runs beside the writing, so that silence is noticed even while a write is stuck.
async fn listen(mut reader: ReadHalf<&mut Stream>, sender: mpsc::Sender<ToHub>) -> io::Result<Infallible> {
    loop {
        let message: ToHub = frame::receive(&mut reader, frame::MAX_BYTES).await?;
        if message == ToHub::default() {
            let _ = sender.try_send(message);
        } else if sender.send_timeout(message, frame::SILENCE).await.is_err() {
            return Err(frame::malformed("more than it was asked for"));
        }
    }
}

impl Session<'_> {
    async fn talk(&mut self) -> Result<Infallible, End> {
        let mut identity = self.hub.identity.subscribe();
        let mut trust = identity.borrow_and_update().as_ref().map(|identity| identity.trust.clone());
        let welcome = Welcome { version: VERSION, time: Timestamp::now().as_microsecond().unsigned_abs() };
        self.send(ToNode { welcome: Some(welcome), trust: trust.clone(), ..ToNode::default() }).await?;

        let digest = self.expect(|message| Some(message.digest).filter(|digest| !digest.is_empty())).await?;
        let differing = self.hub.graph.lock().attach(self.node, &self.wake, &digest)?;
        // A session keeps whatever lives across a wait.
        drop(digest);
        let mut inventory = Default::default();
        if !differing.is_empty() {
            self.send(ToNode { differing, ..ToNode::default() }).await?;
            inventory = self.expect(|message| message.inventory).await?;
        }

        let (mut is_first, mut waiting_since) = (true, None);
        loop {
            let updates = self.hub.graph.lock().take(self.node, &self.wake, &mut inventory)?;
            waiting_since = updates.is_none().then(|| waiting_since.unwrap_or_else(Instant::now));
            // With no session the node follows its pods at the API server, which is better than waiting.
            if waiting_since.is_some_and(|since| since.elapsed() > BEHIND_AFTER) {
                return Err(Refusal::new("this replica is still reading the node's objects").into());
            }
            if let Some(updates) = updates.filter(|updates| is_first || !updates.is_empty()) {
                self.transact(updates, std::mem::take(&mut is_first)).await?;
                continue;
            }
            tokio::select! {
                () = self.wake.notified() => {}
                Some(_) = self.input.recv() => self.send(ToNode::default()).await?,
                Ok(()) = identity.changed() => {
                    let new = identity.borrow_and_update().as_ref().map(|identity| identity.trust.clone());
                    if std::mem::replace(&mut trust, new) != trust {
                        self.send(ToNode { trust: trust.clone(), ..ToNode::default() }).await?;
                    }
                }
            }
        }
    }

    async fn transact(&mut self, updates: Vec<Update>, is_first: bool) -> io::Result<()> {
        let (started, seat) = (Instant::now(), self.seat.handle());
        let work = async {
            let mut updates = updates.into_iter();
            loop {
                let changes = next_changes(&mut updates);
                let commit = updates.len() == 0;
                self.send(ToNode { changes, commit, ..ToNode::default() }).await?;
                if commit {
                    break;
                }
                tokio::task::yield_now().await;
            }
            drop(updates);
            while !self.expect(|message| (message.stored || message.store_failed).then_some(message.stored)).await? {
                seat.set(Standing::StoreFailed);
            }
            io::Result::Ok(())
        };
        let overdue = async {
            tokio::time::sleep(BEHIND_AFTER).await;
            seat.fall_behind();
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome?,
            () = overdue => {}
        }
        if !is_first {
            self.hub.meters.lag.observe(started.elapsed().as_secs_f64());
        }
        seat.set(Standing::InSync);
        Ok(())
    }

    /// Answers heartbeats until a message comes from which `pick` takes something.
    async fn expect<T>(&mut self, pick: impl Fn(ToHub) -> Option<T>) -> io::Result<T> {
        loop {
            match pick(self.input.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?) {
                Some(picked) => return Ok(picked),
                None => self.send(ToNode::default()).await?,
            }
        }
    }

    async fn send(&mut self, message: ToNode) -> io::Result<()> {
        let frame = frame::encode(&message);
        drop(message);
        self.hub.meters.sent_bytes.inc_by(frame.len() as u64);
        frame::write(&mut self.output, &frame).await
    }
}

fn next_changes(updates: &mut impl Iterator<Item = Update>) -> Vec<Change> {
    let (mut changes, mut bytes) = (Vec::new(), 0);
    while bytes < FRAME_TARGET
        && let Some(Update { id, held, item }) = updates.next()
    {
        let delta = item.as_ref().and_then(|item| item.delta.get()).filter(|delta| Some(delta.base) == held).cloned();
        let json = item.filter(|_| delta.is_none()).map(|item| item.object.json().to_vec()).unwrap_or_default();
        let change = Change { id: id.to_string(), json, delta };
        bytes += prost::Message::encoded_len(&change);
        changes.push(change);
    }
    changes
}
