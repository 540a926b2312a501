//! Finds the real programs that tests run.

use std::{
    cell::RefCell,
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::project_path;

static SEARCH_PATH: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let found = Command::new(project_path("scripts/control-plane.sh")).stderr(Stdio::inherit()).output().unwrap();
    assert!(found.status.success(), "there is no control plane to run; see the message above");
    let mut folders: Vec<_> = env::split_paths(String::from_utf8_lossy(&found.stdout).trim()).collect();
    let fetched = project_path(".cache").read_dir().into_iter().flatten().flatten();
    folders.extend(fetched.map(|entry| entry.path().join("bin")));
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders.extend(["/usr/sbin".into(), "/sbin".into()]);
    folders
});

/// Looks beside the control plane, in `.cache/*/bin` and on `PATH`.
pub fn find(program: &str) -> Option<PathBuf> {
    SEARCH_PATH.iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// The folder of the standard CNI plugins.
pub fn cni_plugins() -> PathBuf {
    find("cnitool").unwrap().ancestors().nth(2).unwrap().join("lib/cni")
}

pub fn command(program: &str) -> Command {
    Command::new(find(program).unwrap_or_else(|| panic!("{program} is not installed; `make test` gets it")))
}

thread_local! {
    static OTHER_BINARY: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// The Moorline processes that `start` launches run `binary`, such as that of an earlier release.
pub fn with_binary<T>(binary: &Path, start: impl FnOnce() -> T) -> T {
    let before = OTHER_BINARY.replace(Some(binary.into()));
    let started = start();
    OTHER_BINARY.set(before);
    started
}

/// The binary under test. `MOORLINE_BINARY` names another, to see whether a test fails on an earlier release.
pub fn moorline() -> Command {
    // Only `cargo test` and `cargo bench` set this variable. The demo lies one folder below the binary.
    let beside = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join("moorline");
    let built = || env::var_os("CARGO_BIN_EXE_moorline").map_or_else(beside, PathBuf::from);
    let other = OTHER_BINARY.with_borrow(Clone::clone).or_else(|| env::var_os("MOORLINE_BINARY").map(PathBuf::from));
    let mut command = Command::new(other.unwrap_or_else(built));
    command.env("AWS_EC2_METADATA_DISABLED", "true").env_remove("KUBECONFIG");
    for variable in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
        command.env_remove(variable).env_remove(variable.to_lowercase());
    }
    command
}

/// Says loudly that the current test cannot run here. Under `CI=true` that is a failure.
#[track_caller]
pub fn skip(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "this test must run in CI, but {why}");
    // Past the test runner's capture, which would hide it.
    let _ = writeln!(std::io::stderr(), "\n*** SKIPPED {}: {why}", std::thread::current().name().unwrap_or("a test"));
}

/// For `if !programs::needs(&["named"]) { return; }`.
#[track_caller]
pub fn needs(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|program| find(program).is_none());
    missing.inspect(|program| skip(&format!("{program} is not installed"))).is_none()
}

/// Preloads libfaketime for the wall clock alone. A `FAKETIME` variable of the command then says what time it is.
pub fn fake_wall_clock(command: &mut Command) -> &mut Command {
    static LIBRARY: LazyLock<String> = LazyLock::new(|| {
        let shown = self::command("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"]).output().unwrap();
        String::from_utf8(shown.stdout).unwrap().trim().into()
    });
    command.env("LD_PRELOAD", &*LIBRARY).env("DONT_FAKE_MONOTONIC", "1")
}
