//! A child process that ends with its owner, and shows its log when a test fails.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::wait;

pub struct Process {
    child: Child,
    pub log_path: PathBuf,
    /// How much of the log a failing test shows.
    pub lines_on_failure: usize,
}

impl Process {
    /// The log goes into `folder`.
    pub fn start(name: &str, folder: &Path, command: &mut Command) -> Self {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let log_path = folder.join(format!("{name}-{}.log", STARTED.fetch_add(1, Ordering::Relaxed)));
        let log = File::create(&log_path).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")),
            log_path,
            lines_on_failure: 40,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_path).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait::until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> ExitStatus {
        wait::until_ok("the process to end", || self.child.try_wait().unwrap().ok_or("it is running"))
    }

    /// Sends SIGTERM and waits for the process to exit.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit_status()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() && !wait::INTERRUPTED.load(Ordering::Relaxed) && self.lines_on_failure > 0 {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(self.lines_on_failure)..].join("\n");
            eprintln!("--- the end of {}\n{tail}", self.log_path.display());
        }
    }
}
