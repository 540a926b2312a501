//! The work queue of a controller: the keys that wait for a reconcile, with a backoff for each key that fails.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt::Display,
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::Notify, time::Instant};
use tracing::Instrument;

use super::{Action, ReconcileError};
use crate::{
    daemon::metrics::Metrics,
    k8s::error::ErrorClass,
    util::{jitter::jittered, round_robin::RoundRobin},
};

/// A key is queued at most once, and never reconciled twice at the same time.
pub struct Queue<K>(Arc<Shared<K>>);

impl<K> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

struct Shared<K> {
    name: &'static str,
    metrics: Metrics,
    depth: Gauge,
    state: Mutex<State<K>>,
    wake: Notify,
}

struct State<K> {
    order: RoundRobin<K>,
    group_of: fn(&K) -> Arc<str>,
    /// The keys in `order`, and the running ones that have changed since their reconcile began.
    dirty: HashSet<K>,
    running: HashSet<K>,
    timers: BTreeSet<(Instant, K)>,
    timer_of: HashMap<K, Instant>,
    /// How often in a row each key has failed, and its last error.
    failures: HashMap<K, (u32, String)>,
}

impl<K: Clone + Ord + Hash> State<K> {
    fn add(&mut self, key: K) {
        if self.dirty.insert(key.clone()) && !self.running.contains(&key) {
            self.order.push((self.group_of)(&key), key);
        }
    }

    fn add_at(&mut self, key: K, when: Instant) {
        if self.timer_of.get(&key).is_none_or(|set| when < *set) {
            self.cancel_timer(&key);
            self.timer_of.insert(key.clone(), when);
            self.timers.insert((when, key));
        }
    }

    fn cancel_timer(&mut self, key: &K) {
        if let Some(when) = self.timer_of.remove(key) {
            self.timers.remove(&(when, key.clone()));
        }
    }

    /// Queues the keys whose time has come, and returns when the next timer is due.
    fn fire_timers(&mut self) -> Option<Instant> {
        loop {
            let (when, key) = self.timers.first().cloned()?;
            if when > Instant::now() {
                return Some(when);
            }
            self.cancel_timer(&key);
            self.add(key);
        }
    }

    fn start_next(&mut self) -> Option<K> {
        let key = self.order.pop()?;
        self.dirty.remove(&key);
        self.cancel_timer(&key);
        self.running.insert(key.clone());
        Some(key)
    }
}

impl<K: Clone + Ord + Hash + Display> Queue<K> {
    /// `name` labels the controller's metrics and log lines. The keys of each group take turns with those of the others.
    pub(super) fn new(name: &'static str, metrics: &Metrics, group_of: fn(&K) -> Arc<str>) -> Self {
        let state = Mutex::new(State {
            order: RoundRobin::default(),
            group_of,
            dirty: HashSet::new(),
            running: HashSet::new(),
            timers: BTreeSet::new(),
            timer_of: HashMap::new(),
            failures: HashMap::new(),
        });
        let depth = metrics.queue_depth(name);
        Self(Arc::new(Shared { name, metrics: metrics.clone(), depth, state, wake: Notify::new() }))
    }

    pub fn add(&self, key: K) {
        self.0.state.lock().add(key);
        self.0.wake.notify_one();
    }

    /// Queues the key after `delay`, or sooner if something else does. A burst of calls gives one reconcile.
    pub fn add_after(&self, key: K, delay: Duration) {
        self.0.state.lock().add_at(key, Instant::now() + delay);
        self.0.wake.notify_one();
    }

    /// Runs up to `concurrency` reconciles at a time, for ever. Dropping the future cancels them.
    pub(super) async fn run<F: Future<Output = Result<Action, ReconcileError>>>(
        &self,
        concurrency: usize,
        reconcile: impl Fn(K) -> F,
    ) {
        let mut running = FuturesUnordered::new();
        loop {
            let next_timer = self.0.state.lock().fire_timers();
            while running.len() < concurrency
                && let Some(key) = self.start_next()
            {
                let span = tracing::info_span!("reconcile", "loop" = self.0.name, object = %key);
                let future = reconcile(key.clone());
                running.push(
                    async move {
                        let started = Instant::now();
                        self.finish(key, future.await, started);
                    }
                    .instrument(span),
                );
            }
            tokio::select! {
                Some(()) = running.next() => tokio::task::coop::consume_budget().await,
                () = self.0.wake.notified() => {}
                () = tokio::time::sleep_until(next_timer.unwrap_or_else(Instant::now)), if next_timer.is_some() => {}
            }
        }
    }

    fn start_next(&self) -> Option<K> {
        let mut state = self.0.state.lock();
        let key = state.start_next();
        self.0.depth.set(state.order.len().try_into().unwrap_or(i64::MAX));
        key
    }

    fn finish(&self, key: K, outcome: Result<Action, ReconcileError>, started: Instant) {
        let result = outcome.as_ref().map_or_else(|failure| failure.class.label(), |_| "ok");
        self.0.metrics.count_reconcile(self.0.name, result, started.elapsed());
        let mut state = self.0.state.lock();
        let (failures, last_message) = state.failures.remove(&key).unwrap_or_default();
        let action = outcome.unwrap_or_else(|error| {
            let (class, message) = (error.class, error.to_string());
            // A conflict is routine, and an error that repeats has been logged already.
            if class == ErrorClass::Conflict || message == last_message {
                tracing::debug!(class = class.label(), "{message}");
            } else {
                tracing::warn!(class = class.label(), "{message}");
            }
            state.failures.insert(key.clone(), (failures.saturating_add(1), message));
            Action::Requeue(jittered(backoff(class, failures)))
        });
        state.running.remove(&key);
        if state.dirty.contains(&key) {
            let group = (state.group_of)(&key);
            state.order.push(group, key);
        } else if let Action::Requeue(delay) = action {
            state.add_at(key, Instant::now() + delay);
        }
    }
}

impl<K> Drop for Shared<K> {
    fn drop(&mut self) {
        self.depth.set(0);
    }
}

/// How long to wait after a failure that followed `earlier` other failures in a row.
pub fn backoff(class: ErrorClass, earlier: u32) -> Duration {
    let (first, longest) = match class {
        ErrorClass::Conflict => (Duration::from_millis(20), Duration::from_secs(5)),
        ErrorClass::Transient => (Duration::from_millis(200), Duration::from_secs(15)),
        ErrorClass::Permanent => (Duration::from_secs(2), Duration::from_secs(120)),
    };
    first.saturating_mul(2_u32.saturating_pow(earlier)).min(longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_queue() -> Queue<&'static str> {
        Queue::new("test", &Metrics::default(), |_| Arc::default())
    }

    /// Runs the queue for `seconds` of paused time, and returns each reconcile with its second.
    async fn reconciles(
        queue: &Queue<&'static str>,
        seconds: u64,
        reconcile: impl AsyncFn(&'static str, usize) -> Result<Action, ReconcileError>,
    ) -> Vec<(&'static str, u64)> {
        let (log, start) = (Mutex::new(Vec::new()), Instant::now());
        let work = queue.run(4, |key| {
            let mut log = log.lock();
            log.push((key, start.elapsed().as_secs()));
            reconcile(key, log.len())
        });
        let _ = tokio::time::timeout(Duration::from_secs(seconds), work).await;
        log.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn changes_during_a_reconcile_give_one_more() {
        let queue = new_queue();
        queue.add("a");
        queue.add("a");
        let log = reconciles(&queue, 60, async |key, count| {
            if count == 1 {
                queue.add(key);
                queue.add(key);
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
            Ok(Action::AwaitChange)
        });
        assert_eq!(log.await, [("a", 0), ("a", 5)]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_earliest_of_several_timers_wins() {
        let queue = new_queue();
        for seconds in [9, 3, 6] {
            queue.add_after("a", Duration::from_secs(seconds));
        }
        assert_eq!(reconciles(&queue, 60, async |_, _| Ok(Action::AwaitChange)).await, [("a", 3)]);
    }

    #[tokio::test(start_paused = true)]
    async fn each_object_backs_off_by_the_class_of_its_own_failure() {
        let queue = new_queue();
        ["down", "forbidden", "fine"].into_iter().for_each(|key| queue.add(key));
        let log = reconciles(&queue, 10, async |key, _| match key {
            "down" => Err(ReconcileError::new(ErrorClass::Transient, key)),
            "forbidden" => Err(ReconcileError::new(ErrorClass::Permanent, key)),
            _ => Ok(Action::AwaitChange),
        })
        .await;
        let count = |wanted| log.iter().filter(|(key, _)| *key == wanted).count();
        assert_eq!((count("fine"), count("forbidden")), (1, 3));
        assert!((6..=7).contains(&count("down")), "{log:?}");
    }

    #[test]
    fn backoff_has_a_ceiling() {
        assert_eq!(backoff(ErrorClass::Transient, u32::MAX), Duration::from_secs(15));
    }
}
