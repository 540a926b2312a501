//! Checks that run again and again while the daemons are replaced.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

const PAUSE: Duration = Duration::from_millis(20);

pub struct Probe {
    name: String,
    /// How many checks have passed. The lock is held during each check.
    passed: Arc<Mutex<u32>>,
    running: mpsc::Sender<()>,
    thread: JoinHandle<Result<(), String>>,
}

impl Probe {
    /// Repeats `check` until the first `Err`.
    pub fn start(name: &str, check: impl Fn() -> Result<(), String> + Send + 'static) -> Self {
        let (passed, (running, stopped)) = (Arc::new(Mutex::new(0)), mpsc::channel());
        let count = passed.clone();
        let thread = thread::spawn(move || {
            loop {
                let is_last = stopped.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout);
                let mut count = count.lock().unwrap();
                check()?;
                *count += 1;
                if is_last {
                    return Ok(());
                }
            }
        });
        Self { name: name.into(), passed, running, thread }
    }

    /// For the moment in which the probed process itself is restarted.
    pub fn pause(&self) -> MutexGuard<'_, u32> {
        self.passed.lock().unwrap()
    }

    #[track_caller]
    pub fn assert_never_failed(self) {
        drop(self.running);
        let (outcome, passed) = (self.thread.join().unwrap(), *self.passed.lock().unwrap());
        assert_eq!(outcome, Ok(()), "{}, after {passed} good checks", self.name);
        println!("{}: {passed} checks passed", self.name);
    }
}
