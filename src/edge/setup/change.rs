//! Changes to a service's files that can be undone.

use std::{fs, io::Write, path::PathBuf};

use super::{
    Common,
    systemd::{Unit, systemctl},
};
use crate::util::{error::Error, files, signals::interruption};

pub struct File {
    path: PathBuf,
    mode: u32,
    /// `None` stands for no file.
    before: Option<Vec<u8>>,
    after: Option<Vec<u8>>,
}

impl File {
    pub fn text(path: PathBuf, content: Option<String>) -> Self {
        Self { before: fs::read(&path).ok(), after: content.map(Into::into), path, mode: 0o644 }
    }

    pub fn program(path: PathBuf, content: Vec<u8>) -> Self {
        Self { before: fs::read(&path).ok(), after: Some(content), path, mode: 0o755 }
    }

    fn set(&self, content: Option<&Vec<u8>>) -> Result<(), Error> {
        let folder = files::folder_of(&self.path);
        let change = || match content {
            Some(content) => {
                fs::create_dir_all(folder)?;
                files::replace(&self.path, self.mode, |file| file.write_all(content))?;
                files::sync_folder(folder)
            }
            None if self.path.exists() => fs::remove_file(&self.path).and_then(|()| files::sync_folder(folder)),
            None => Ok(()),
        };
        Ok(change().map_err(|error| format!("cannot change {}: {error}", self.path.display()))?)
    }
}

/// New files for one service, and its restart.
pub struct ServiceChange {
    unit: Unit,
    files: Vec<File>,
    enables: bool,
    /// Set if the service is to be restarted although its files are right.
    is_outdated: bool,
    /// What `systemctl` does to the service in that case, or if its files change.
    verb: &'static str,
}

impl ServiceChange {
    pub fn new(unit: Unit, mut files: Vec<File>) -> Self {
        files.retain(|file| file.before != file.after);
        Self { unit, files, enables: false, is_outdated: false, verb: "restart" }
    }

    pub fn enabled_at_boot(self) -> Self {
        Self { enables: !self.unit.is_enabled(), ..self }
    }

    pub fn restarting_if(self, is_outdated: bool) -> Self {
        Self { is_outdated, ..self }
    }

    pub fn stopping(self) -> Self {
        Self { verb: "stop", ..self }
    }

    fn restarts(&self) -> bool {
        !self.files.is_empty() || !self.unit.is_started() || self.is_outdated
    }

    /// Says what is done, and does it unless this is a dry run.
    fn apply(&self, common: &Common) -> Result<(), Error> {
        let (name, say) = (&*self.unit.name, common.say);
        for file in &self.files {
            say(&format!("{} {}", if file.after.is_some() { "Write" } else { "Remove" }, file.path.display()));
            if !common.dry_run {
                file.set(file.after.as_ref())?;
            } else if let Some(text) = file.after.as_ref().and_then(|content| str::from_utf8(content).ok()) {
                text.lines().for_each(|line| say(format!("    {line}").trim_end()));
            }
        }
        for (verb, is_needed) in
            [("daemon-reload", self.restarts()), ("enable", self.enables), (self.verb, self.restarts())]
        {
            let arguments: &[&str] = if verb == "daemon-reload" { &[verb] } else { &[verb, name] };
            if is_needed {
                say(&format!("Run systemctl {}", arguments.join(" ")));
            }
            if is_needed && !common.dry_run {
                systemctl(arguments)?;
            }
        }
        Ok(())
    }

    /// Works however far [`Self::apply`] got, and goes on after an error so that as much as possible is undone.
    fn undo(&self) -> Result<(), Error> {
        let (name, mut outcome) = (&*self.unit.name, Ok(()));
        // These fail if the unit was never written.
        if !self.unit.is_started() {
            let _ = systemctl(&["stop", name]);
        }
        if self.enables {
            let _ = systemctl(&["disable", name]);
        }
        for file in &self.files {
            outcome = outcome.and(file.set(file.before.as_ref()));
        }
        outcome = outcome.and(systemctl(&["daemon-reload"]).map(drop));
        if self.unit.is_started() && self.restarts() {
            // A service that has failed too often in a row refuses to start.
            let _ = systemctl(&["reset-failed", name]);
            outcome = outcome.and(systemctl(&["restart", name]).map(drop));
        }
        outcome
    }
}

/// Runs `work`, which applies its changes through [`Applied`]. If the work fails or is interrupted, the
/// changes are undone, the latest first.
pub async fn all_or_nothing(
    common: &Common,
    work: impl AsyncFnOnce(&mut Applied) -> Result<(), Error>,
) -> Result<(), Error> {
    let interrupted = interruption()?;
    let mut applied = Applied(Vec::new());
    let outcome = tokio::select! {
        outcome = work(&mut applied) => outcome,
        () = interrupted => Err("interrupted".into()),
    };
    let Err(error) = outcome else { return Ok(()) };
    let mut undone = Ok(());
    for change in applied.0.iter().rev().filter(|_| !common.dry_run) {
        (common.say)(&format!("Undo the changes to {}", change.unit.name));
        undone = undone.and(change.undo());
    }
    Err(match undone {
        Ok(()) => format!("{error}. The node is as it was"),
        Err(second) => format!("{error}. Not all could be undone: {second}"),
    }
    .into())
}

pub struct Applied(Vec<ServiceChange>);

impl Applied {
    pub fn apply(&mut self, change: ServiceChange, common: &Common) -> Result<(), Error> {
        let outcome = change.apply(common);
        self.0.push(change);
        outcome
    }
}
