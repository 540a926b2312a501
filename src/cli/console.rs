//! Colour and progress on a terminal.

use std::io::{IsTerminal, Write};

use crate::util::finding::{Finding, Level};

// ANSI colour codes.
pub const BOLD: &str = "1";
pub const RED: &str = "31";
pub const GREEN: &str = "32";
const YELLOW: &str = "33";

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Also replaces control characters, so that text from the cluster cannot send escape sequences to the terminal.
pub fn paint(colour: Option<&str>, text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    colour.map_or(text.clone(), |colour| format!("\x1b[{colour}m{text}\x1b[0m"))
}

fn write_line(mut stream: impl Write + IsTerminal, label: &str, colour: Option<&str>, message: &str) {
    let label = paint(colour.filter(|_| has_colour(&stream)), &format!("{label:<8}"));
    // The reader of a pipe may have exited.
    let _ = writeln!(stream, "{label} {}", paint(None, message));
}

pub fn write_finding(stream: impl Write + IsTerminal, Finding { level, message, .. }: &Finding) {
    let (label, colour) = match level {
        Level::Ok => ("ok", Some(GREEN)),
        Level::Skipped => ("skipped", None),
        Level::Warning => ("warning", Some(YELLOW)),
        Level::Failure => ("FAILS", Some(RED)),
    };
    write_line(stream, label, colour, message);
}

/// Says what a command is doing or waiting for. It goes to standard error, so that the output can be piped.
pub fn progress(message: &str) {
    write_line(std::io::stderr(), "...", None, message);
}
