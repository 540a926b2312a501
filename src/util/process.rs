//! Runs another program to its end.

use std::process::{Command, Stdio};

use super::{error::Error, text::clipped};

/// Returns what the program has printed. If it fails, the error has what it said about that.
pub fn output_of(command: &mut Command) -> Result<String, Error> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let said = clipped(String::from_utf8_lossy(&output.stderr).trim(), 400);
        return Err(format!("{program} failed: {said}").into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
