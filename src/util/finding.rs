//! What a command has found out about one subject.

use serde::Serialize;

/// Its JSON form is an interface for scripts: fields and levels may only be added.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    /// In whole sentences, with the remedy if there is one.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Skipped,
    Warning,
    Failure,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, level: Level, subject: &str, message: impl Into<String>) {
        self.0.push(Finding { level, subject: subject.into(), message: message.into() });
    }

    pub fn first_failure(&self) -> Option<&Finding> {
        self.0.iter().find(|finding| finding.level == Level::Failure)
    }
}
