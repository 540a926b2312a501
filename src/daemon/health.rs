//! Readiness, and the problems that explain why a process is not ready.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

/// A wait that lasts longer than this is no longer part of a normal start.
const LONGEST_NORMAL_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    awaited: BTreeSet<&'static str>,
    /// Each message, with how many [`Problem`]s report it.
    problems: BTreeMap<(Level, String), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Error,
    Wait,
}

impl Health {
    /// Keeps `/readyz` failing until the check is marked ready. A later error does not make it fail again, because
    /// a replica that has lost the API server can still serve DNS and the hub from its caches.
    pub fn readiness_check(&self, name: &'static str) -> ReadinessCheck {
        self.0.lock().awaited.insert(name);
        ReadinessCheck { health: self.clone(), name }
    }

    pub fn problem(&self) -> Problem {
        Problem { health: self.clone(), message: None, reminder: None }
    }

    /// The first error. What a normal start waits for is left out, since that ends by itself.
    pub fn first_problem(&self) -> Option<String> {
        self.0.lock().problems.keys().find(|(level, _)| *level == Level::Error).map(|(_, message)| message.clone())
    }

    /// The first error, or else what a normal start waits for.
    pub fn first_problem_or_wait(&self) -> Option<String> {
        self.0.lock().problems.keys().next().map(|(_, message)| message.clone())
    }

    /// The error says what is awaited and why.
    pub fn readiness(&self) -> Result<(), String> {
        let state = self.0.lock();
        if state.awaited.is_empty() {
            return Ok(());
        }
        let awaited = state.awaited.iter().copied().collect::<Vec<_>>().join(", ");
        Err(state.problems.keys().fold(format!("waiting for: {awaited}\n"), |text, (_, problem)| text + problem + "\n"))
    }
}

/// One thing that must have happened before the process is ready.
#[must_use]
pub struct ReadinessCheck {
    health: Health,
    name: &'static str,
}

impl ReadinessCheck {
    pub fn mark_ready(self) {
        let mut state = self.health.0.lock();
        if state.awaited.remove(self.name) && state.awaited.is_empty() {
            tracing::info!("ready");
        }
    }
}

/// The current problem of one task, if it has any. A message is logged once, however many tasks report it and for
/// however long.
pub struct Problem {
    health: Health,
    message: Option<(Level, String)>,
    /// Warns of a wait that lasts.
    reminder: Option<AbortOnDropHandle<()>>,
}

impl Problem {
    pub fn set(&mut self, message: Option<String>) {
        if self.replace(message.map(|message| (Level::Error, message))) {
            tracing::info!("the problems above are resolved");
        }
    }

    /// For what a normal start has to wait for. It shows in `/readyz` like any problem, but is not logged as an error.
    pub fn wait(&mut self, message: Option<String>) {
        self.replace(message.map(|message| (Level::Wait, message)));
    }

    /// Returns whether that ended the last problem.
    fn replace(&mut self, message: Option<(Level, String)>) -> bool {
        if message == self.message {
            return false;
        }
        self.reminder = None;
        let problems = &mut self.health.0.lock().problems;
        if let Some(message) = &message {
            let count = problems.entry(message.clone()).or_default();
            *count += 1;
            match message {
                _ if *count > 1 => {}
                (Level::Error, message) => tracing::error!("{message}"),
                (Level::Wait, message) => {
                    tracing::info!("{message}");
                    self.reminder = remind_of(message.clone());
                }
            }
        }
        if let Some(count) = std::mem::replace(&mut self.message, message).and_then(|old| problems.get_mut(&old)) {
            *count -= 1;
        }
        problems.retain(|_, count| *count > 0);
        problems.is_empty()
    }
}

fn remind_of(message: String) -> Option<AbortOnDropHandle<()>> {
    let reminder = async move {
        tokio::time::sleep(LONGEST_NORMAL_WAIT).await;
        tracing::warn!("{message}");
    };
    Some(AbortOnDropHandle::new(Handle::try_current().ok()?.spawn(reminder)))
}

impl Drop for Problem {
    fn drop(&mut self) {
        self.replace(None);
    }
}
