//! The inputs of a controller.

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::watch;

use super::Queue;
use crate::k8s::{
    cache::{Cache, Change, Subscription, View},
    key::ObjectKey,
};

/// One input of a controller. It queues keys for as long as the controller runs.
pub enum Watch<'a> {
    Subscription(Subscription),
    Task(BoxFuture<'a, ()>),
}

impl<'a> Watch<'a> {
    /// Queues the key of each object in `cache` now, and whenever the object changes or is deleted.
    pub fn objects<T: View>(cache: &Cache<T>, queue: &Queue<ObjectKey>) -> Self {
        Self::mapped(cache, queue, |change, queue| queue.add(change.key.clone()))
    }

    /// Calls `map` for each object in `cache` now, and for each later change. [`Cache::subscribe`] has its rules.
    pub fn mapped<T: View, K: Send + 'static>(
        cache: &Cache<T>,
        queue: &Queue<K>,
        mut map: impl FnMut(Change<'_, T>, &Queue<K>) + Send + 'static,
    ) -> Self {
        let queue = queue.clone();
        Self::Subscription(cache.subscribe(move |change| map(change, &queue)))
    }

    /// Calls `on_change` at the start, and whenever the value in the channel has changed.
    pub fn channel<T: Send + Sync + 'a>(
        mut receiver: watch::Receiver<T>,
        mut on_change: impl FnMut() + Send + 'a,
    ) -> Self {
        Self::task(async move {
            receiver.mark_unchanged();
            on_change();
            while receiver.changed().await.is_ok() {
                on_change();
            }
        })
    }

    /// For any other input. The controller goes on if the future ends.
    pub fn task(future: impl Future<Output = ()> + Send + 'a) -> Self {
        Self::Task(future.boxed())
    }

    pub(super) async fn run(self) {
        match self {
            Self::Subscription(_subscription) => std::future::pending().await,
            Self::Task(task) => task.await,
        }
    }
}

impl From<Subscription> for Watch<'_> {
    fn from(subscription: Subscription) -> Self {
        Self::Subscription(subscription)
    }
}
