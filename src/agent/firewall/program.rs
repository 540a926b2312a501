//! Runs nft and iptables, with a deadline.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

/// The host controller can repair nothing else while a program runs.
const DEADLINE: Duration = Duration::from_secs(20);

/// Also looks in the folders that only root's `PATH` tends to have.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

/// Returns the program's output, or the first line of its error message.
pub fn run(program: &Path, arguments: &[&str], input: &str) -> Result<String, String> {
    run_within(DEADLINE, program, arguments, input)
}

fn run_within(deadline: Duration, program: &Path, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| error.to_string())?;
    let (stdin, id) = (child.stdin.take(), Pid::from_child(&child));
    let output = std::thread::scope(|scope| {
        // The program may fill its stderr pipe before it has read all input, so the input needs its own thread.
        if let Some(mut stdin) = stdin
            && !input.is_empty()
        {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
        }
        let (sender, receiver) = mpsc::channel();
        scope.spawn(move || drop(sender.send(child.wait_with_output())));
        match receiver.recv_timeout(deadline) {
            Ok(output) => output.map_err(|error| error.to_string()),
            Err(_) => {
                let _ = kill_process(id, Signal::KILL);
                Err(format!("no answer in {deadline:?}"))
            }
        }
    })?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let cause = stderr.lines().find(|line| !line.is_empty() && !line.starts_with('#'));
    Err(cause.map_or_else(|| output.status.to_string(), String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed() {
        let result = run_within(Duration::from_millis(20), &find("sleep").unwrap(), &["600"], "");
        assert_eq!(result.unwrap_err(), "no answer in 20ms");
    }
}
