//! Readiness, and the problems that stand in its way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    awaited: BTreeSet<&'static str>,
    /// Each sentence, with how many parts are saying it.
    problems: BTreeMap<String, usize>,
}

impl Health {
    /// Keeps `/readyz` failing until the gate is opened. Later trouble does not close it again:
    /// a replica that has lost the API server still has good answers to give.
    pub fn gate(&self, name: &'static str) -> Gate {
        self.0.lock().awaited.insert(name);
        Gate { health: self.clone(), name }
    }

    pub fn problem(&self) -> Problem {
        Problem { health: self.clone(), sentence: None }
    }

    pub fn first_problem(&self) -> Option<String> {
        self.0.lock().problems.keys().next().cloned()
    }

    /// The error says what is awaited and why.
    pub fn readiness(&self) -> Result<(), String> {
        let state = self.0.lock();
        if state.awaited.is_empty() {
            return Ok(());
        }
        let awaited = state.awaited.iter().copied().collect::<Vec<_>>().join(", ");
        Err(state.problems.keys().fold(format!("waiting for: {awaited}\n"), |text, problem| text + problem + "\n"))
    }
}

#[must_use]
pub struct Gate {
    health: Health,
    name: &'static str,
}

impl Gate {
    pub fn open(self) {
        let mut state = self.health.0.lock();
        if state.awaited.remove(self.name) && state.awaited.is_empty() {
            tracing::info!("ready");
        }
    }
}

/// One part's standing problem. A sentence is logged once, however many parts say it and for however long.
pub struct Problem {
    health: Health,
    sentence: Option<String>,
}

impl Problem {
    pub fn set(&mut self, sentence: Option<String>) {
        if self.replace(sentence) {
            tracing::info!("the problems above are over");
        }
    }

    /// Returns whether that ended the last problem.
    fn replace(&mut self, sentence: Option<String>) -> bool {
        if sentence == self.sentence {
            return false;
        }
        let problems = &mut self.health.0.lock().problems;
        if let Some(sentence) = &sentence {
            let count = problems.entry(sentence.clone()).or_default();
            *count += 1;
            if *count == 1 {
                tracing::error!("{sentence}");
            }
        }
        if let Some(count) = std::mem::replace(&mut self.sentence, sentence).and_then(|old| problems.get_mut(&old)) {
            *count -= 1;
        }
        problems.retain(|_, count| *count > 0);
        problems.is_empty()
    }
}

impl Drop for Problem {
    fn drop(&mut self) {
        self.replace(None);
    }
}
