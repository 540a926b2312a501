//! Readiness, and the problems that stand in its way.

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
    /// Each sentence, with how many parts are saying it.
    problems: BTreeMap<(Level, String), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Error,
    Wait,
}

impl Health {
    /// Keeps `/readyz` failing until the gate is opened. Later trouble does not close it again:
    /// a replica that has lost the API server still has good answers to give.
    pub fn readiness_check(&self, name: &'static str) -> ReadinessCheck {
        self.0.lock().awaited.insert(name);
        ReadinessCheck { health: self.clone(), name }
    }

    pub fn problem(&self) -> Problem {
        Problem { health: self.clone(), sentence: None, reminder: None }
    }

    /// Waits are left out, since they end by themselves.
    pub fn first_problem(&self) -> Option<String> {
        self.0.lock().problems.keys().find(|(level, _)| *level == Level::Error).map(|(_, sentence)| sentence.clone())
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

/// One part's standing problem. A sentence is logged once, however many parts say it and for however long.
pub struct Problem {
    health: Health,
    sentence: Option<(Level, String)>,
    /// Warns of a wait that lasts.
    reminder: Option<AbortOnDropHandle<()>>,
}

impl Problem {
    pub fn set(&mut self, sentence: Option<String>) {
        if self.replace(sentence.map(|sentence| (Level::Error, sentence))) {
            tracing::info!("the problems above are over");
        }
    }

    /// For what a normal start has to wait for. It shows in `/readyz` like any problem, but is not logged as an error.
    pub fn wait(&mut self, sentence: Option<String>) {
        self.replace(sentence.map(|sentence| (Level::Wait, sentence)));
    }

    /// Returns whether that ended the last problem.
    fn replace(&mut self, sentence: Option<(Level, String)>) -> bool {
        if sentence == self.sentence {
            return false;
        }
        self.reminder = None;
        let problems = &mut self.health.0.lock().problems;
        if let Some(sentence) = &sentence {
            let count = problems.entry(sentence.clone()).or_default();
            *count += 1;
            match sentence {
                _ if *count > 1 => {}
                (Level::Error, sentence) => tracing::error!("{sentence}"),
                (Level::Wait, sentence) => {
                    tracing::info!("{sentence}");
                    self.reminder = remind_of(sentence.clone());
                }
            }
        }
        if let Some(count) = std::mem::replace(&mut self.sentence, sentence).and_then(|old| problems.get_mut(&old)) {
            *count -= 1;
        }
        problems.retain(|_, count| *count > 0);
        problems.is_empty()
    }
}

fn remind_of(sentence: String) -> Option<AbortOnDropHandle<()>> {
    let reminder = async move {
        tokio::time::sleep(LONGEST_NORMAL_WAIT).await;
        tracing::warn!("{sentence}");
    };
    Some(AbortOnDropHandle::new(Handle::try_current().ok()?.spawn(reminder)))
}

impl Drop for Problem {
    fn drop(&mut self) {
        self.replace(None);
    }
}
