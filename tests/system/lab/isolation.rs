//! Moves a test into namespaces that end with it, and with them every process and device that it made.

use std::{env, fs, path::Path};

use support::programs;

use super::output_of;

/// In the inner run, names a file to make once the test has passed.
const PASSED: &str = "MOORLINE_LAB_PASSED";

/// The shell stays as process 1, where it collects the orphans of container runtimes.
const FIRST_PROCESS: &str = r#"mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/netns && "$@"; exit $?"#;

/// Whether this process is the inner run.
#[allow(dead_code, reason = "the demo uses it")]
pub fn is_inside() -> bool {
    env::var_os(PASSED).is_some()
}

#[track_caller]
pub fn isolated(test: impl FnOnce()) {
    if let Some(passed) = env::var_os(PASSED) {
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert!(routes.lines().count() <= 1, "{PASSED} is set, but this is no new network namespace");
        test();
        return fs::write(passed, "").unwrap();
    }
    if !rustix::process::geteuid().is_root() {
        return programs::skip("it needs root, to make network namespaces");
    }
    if !programs::needs(&["unshare", "nsenter", "setpriv", "mount", "ip", "ping"]) {
        return;
    }
    if let Err(refusal) = output_of(unshare().arg("true")) {
        return programs::skip(&format!("namespaces cannot be made here: {refusal}"));
    }
    let scratch = tempfile::Builder::new().prefix("lab-").tempdir().unwrap();
    run_again(scratch.path());
}

fn unshare() -> std::process::Command {
    // The signal reaches `unshare` if the test runner is killed, and through it the whole lab.
    let mut command = programs::command("setpriv");
    command.args(["--pdeathsig=KILL", "unshare", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]);
    command
}

#[track_caller]
fn run_again(scratch: &Path) {
    let name = std::thread::current().name().expect("the test's own thread must call this").to_owned();
    let (passed, log_path) = (scratch.join("passed"), scratch.join("output"));
    let mut command = unshare();
    command.args(["sh", "-c", FIRST_PROCESS, "lab"]).arg(env::current_exe().unwrap());
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(PASSED, &passed).env("TMPDIR", scratch);
    let log = fs::File::create(&log_path).unwrap();
    // Only the demo calls this from the main thread.
    if name != "main" && !env::args().any(|argument| argument == "--nocapture" || argument == "--no-capture") {
        command.stdout(log.try_clone().unwrap()).stderr(log);
    }
    let status = command.status().unwrap();

    let output = String::from_utf8_lossy(&fs::read(log_path).unwrap()).into_owned();
    print!("{output}");
    assert!(status.success() && passed.exists(), "the test failed in its lab ({status})");
    for skipped in output.lines().filter_map(|line| line.strip_prefix("*** SKIPPED ")?.split_once(": ")) {
        programs::skip(skipped.1);
    }
}
