//! The shape that every controller has, and what controllers share: the work queue, conditions, leader election and
//! the writer.
//!
//! ```text
//! API server ──▶ Cache ──▶ Reconciler::watches ──▶ Queue ──▶ Reconciler::reconcile ──▶ plan
//!      ▲           ▲                                                  │
//!      └───────────┴── each response is cached at once ── Writer ◀────┘
//! ```
//!
//! kube's `Controller` is not used, because it never reconciles an object that is absent from its cache, and several
//! of our controllers must create that object. docs/architecture.md has the whole comparison.

pub mod conditions;
pub mod election;
mod error;
pub mod events;
pub mod queue;
mod watch;
pub mod writer;

use std::{fmt::Display, hash::Hash, sync::Arc, time::Duration};

pub use error::ReconcileError;
use futures::future::join_all;
pub use queue::Queue;
pub use watch::Watch;

use crate::daemon::metrics::Metrics;

/// One controller. [`run`] starts it.
pub trait Reconciler: Sync {
    /// The `loop` label of the controller's metrics and log lines. It is released, so it must not change.
    const NAME: &'static str;
    /// How many keys may be reconciled at the same time. A single key is never reconciled twice at once.
    const CONCURRENCY: usize;

    /// Identifies what is reconciled, usually an object by its name.
    type Key: Clone + Ord + Hash + Display + Send + Sync + 'static;

    /// Subscribes to the controller's inputs, and maps each change to the keys that it affects.
    fn watches<'a>(&'a self, queue: &'a Queue<Self::Key>) -> Vec<Watch<'a>>;

    /// Brings one key to its desired state. It also runs when the key's object does not exist.
    fn reconcile(&self, key: Self::Key) -> impl Future<Output = Result<Action, ReconcileError>> + Send;

    /// Groups of keys take turns in the queue. Return the namespace, so that no tenant can hold up the others.
    fn fairness_group(_key: &Self::Key) -> Arc<str> {
        Arc::default()
    }

    /// Makes the queue for [`run_with_queue`].
    fn new_queue(metrics: &Metrics) -> Queue<Self::Key> {
        Queue::new(Self::NAME, metrics, Self::fairness_group)
    }
}

/// What follows a successful reconcile. A failed reconcile is retried with a backoff.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Reconcile again only when a watch reports a change.
    AwaitChange,
    /// Reconcile again after this time, or sooner if a watch reports a change.
    Requeue(Duration),
}

impl From<Option<Duration>> for Action {
    fn from(requeue_after: Option<Duration>) -> Self {
        requeue_after.map_or(Self::AwaitChange, Self::Requeue)
    }
}

/// Runs a controller until the future is dropped.
pub async fn run<R: Reconciler>(reconciler: &R, metrics: &Metrics) {
    run_with_queue(reconciler, &R::new_queue(metrics)).await;
}

/// Like [`run`], for a controller whose queue is also filled from elsewhere, such as by an index that it shares.
pub async fn run_with_queue<R: Reconciler>(reconciler: &R, queue: &Queue<R::Key>) {
    let watches = join_all(reconciler.watches(queue).into_iter().map(Watch::run));
    // The watches go first, so that the first reconciles see everything that they report at the start.
    tokio::join!(biased; watches, queue.run(R::CONCURRENCY, |key| reconciler.reconcile(key)));
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tokio::{sync::watch, time::Instant};

    use super::*;

    /// Reconciles the key that is in the channel, and asks once for a requeue of the key `slow`.
    struct Recording {
        keys: watch::Receiver<&'static str>,
        started: Instant,
        seen: Mutex<Vec<(&'static str, u64)>>,
    }

    impl Reconciler for Recording {
        const NAME: &'static str = "test";
        const CONCURRENCY: usize = 1;
        type Key = &'static str;

        fn watches<'a>(&'a self, queue: &'a Queue<Self::Key>) -> Vec<Watch<'a>> {
            vec![Watch::channel(self.keys.clone(), || queue.add(*self.keys.borrow()))]
        }

        async fn reconcile(&self, key: Self::Key) -> Result<Action, ReconcileError> {
            let mut seen = self.seen.lock();
            let is_first = !seen.iter().any(|(earlier, _)| *earlier == key);
            seen.push((key, self.started.elapsed().as_secs()));
            Ok(if key == "slow" && is_first { Action::Requeue(Duration::from_secs(7)) } else { Action::AwaitChange })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn reconciles_at_the_start_on_a_change_and_on_request() {
        let (sender, keys) = watch::channel("first");
        let reconciler = Recording { keys, started: Instant::now(), seen: Mutex::default() };
        let metrics = Metrics::default();
        let change = async move {
            tokio::time::sleep(Duration::from_secs(2)).await;
            // The sender is dropped after this, which must not stop the controller.
            sender.send_replace("slow");
        };
        let _ = tokio::join!(tokio::time::timeout(Duration::from_secs(60), run(&reconciler, &metrics)), change);
        assert_eq!(reconciler.seen.into_inner(), [("first", 0), ("slow", 2), ("slow", 9)]);
    }
}
