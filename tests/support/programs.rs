//! Finds the real programs that tests run.

use std::{
    env,
    io::Write,
    path::PathBuf,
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

/// The binary under test.
pub fn moorline() -> Command {
    // Examples get no CARGO_BIN_EXE, but lie one folder below the binary.
    let beside = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join("moorline");
    let mut command = Command::new(option_env!("CARGO_BIN_EXE_moorline").map_or_else(beside, PathBuf::from));
    command.env("AWS_EC2_METADATA_DISABLED", "true").env_remove("KUBECONFIG");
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
