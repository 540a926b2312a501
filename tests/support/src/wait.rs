//! Waiting on conditions.

use std::{
    fmt::Debug,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

/// How long a wait may take. It is generous, because only a failing test uses it up.
static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("MOORLINE_TEST_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap()))
});

/// Once set, every wait unwinds quietly, which stops all processes and removes their files.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Polls until `probe` gives `Ok`. The last `Err` explains a failure.
#[track_caller]
pub fn until_ok<T, E: Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        if INTERRUPTED.load(Ordering::Relaxed) {
            std::panic::resume_unwind(Box::new(()));
        }
        match probe() {
            Ok(value) => return value,
            Err(last) if started.elapsed() > *PATIENCE => panic!("gave up waiting for {what}; last saw {last:#?}"),
            Err(_) => std::thread::sleep(pause),
        }
        pause = Duration::from_millis(250).min(pause * 2);
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_ok(what, || holds().then_some(()).ok_or(false));
}

#[track_caller]
pub fn until_eq<T: PartialEq<U> + Debug, U: Debug>(what: &str, mut probe: impl FnMut() -> T, expected: U) {
    until_ok(&format!("{what} to be {expected:?}"), || {
        let seen = probe();
        if seen == expected { Ok(()) } else { Err(seen) }
    });
}
