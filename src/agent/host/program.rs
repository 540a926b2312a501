//! Runs nft and iptables.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// Also looks in the folders that only root's `PATH` tends to have.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

/// Gives the program's output, or the first line of its complaint.
pub fn run(program: &Path, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| error.to_string())?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A program may complain at length before it has read everything.
        if let Some(mut stdin) = stdin.filter(|_| !input.is_empty()) {
            scope.spawn(move || stdin.write_all(input.as_bytes()));
        }
        child.wait_with_output().map_err(|error| error.to_string())
    })?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let cause = complaint.lines().find(|line| !line.is_empty() && !line.starts_with('#'));
    Err(cause.map_or_else(|| output.status.to_string(), String::from))
}
