//! A named network namespace, and ways to act in it.

use std::{
    ffi::OsStr,
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use support::{programs, wait};

use super::{run_line, try_line};

/// A namespace lasts until the lab ends.
#[derive(Clone)]
pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub(super) fn new(name: &str) -> Self {
        let namespace = Self { name: name.into() };
        namespace.make();
        namespace
    }

    fn make(&self) {
        run_line(&format!("ip netns add {}", self.name));
        self.run("ip link set lo up");
        // A new namespace copies the real machine's IPv4 settings.
        self.set_sysctl("ipv4/ip_forward", "0");
    }

    /// Kills the namespace's processes, and puts an empty namespace in its place.
    pub(super) fn remake(&self) {
        wait::until("the namespace's processes to end", || {
            let processes = self.processes();
            for process in &processes {
                let _ = kill_process(*process, Signal::KILL);
            }
            processes.is_empty()
        });
        run_line(&format!("ip netns delete {}", self.name));
        self.make();
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/run/netns").join(&self.name)
    }

    pub fn processes(&self) -> Vec<Pid> {
        let ids = run_line(&format!("ip netns pids {}", self.name));
        ids.lines().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
    }

    /// A program that will run in the namespace, given by name or by path. The child's ID is the program's own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let program = program.as_ref();
        let mut command = programs::command("nsenter");
        command.arg(format!("--net={}", self.path().display()));
        command.arg(program.to_str().and_then(programs::find).unwrap_or_else(|| program.into()));
        command
    }

    /// Runs a command line that is split at spaces, and gives its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).unwrap_or_else(|error| panic!("{line} in {}: {error}", self.name))
    }

    pub fn try_run(&self, line: &str) -> Result<String, String> {
        try_line(|program| self.command(program), line)
    }

    /// Calls `work` on a thread in the namespace. Its sockets and child processes stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let handle = File::open(self.path()).unwrap();
        let inside = || {
            move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// `name` is a path below `/proc/sys/net`.
    pub fn sysctl(&self, name: &str) -> String {
        self.enter(|| std::fs::read_to_string(Path::new("/proc/sys/net").join(name))).unwrap().trim().into()
    }

    pub fn set_sysctl(&self, name: &str, value: &str) {
        self.enter(|| std::fs::write(Path::new("/proc/sys/net").join(name), value)).unwrap();
    }
}
