//! A wall clock that one process sees, and that can jump while the process runs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use k8s_openapi::jiff::Timestamp;
use support::programs;

use crate::lab::output_of;

pub struct Clock {
    offset_file: PathBuf,
}

impl Clock {
    /// Makes `command` see this clock from its next start on.
    pub fn give_to(command: &mut Command, folder: &Path) -> Self {
        let clock = Self { offset_file: folder.join(format!("clock-{}", fastrand::u32(..))) };
        clock.preload(command);
        clock.set_offset(0);
        clock
    }

    fn preload(&self, command: &mut Command) {
        programs::fake_wall_clock(command)
            .env("FAKETIME_TIMESTAMP_FILE", &self.offset_file)
            .env("FAKETIME_CACHE_DURATION", "1");
    }

    /// The process sees the jump within a second.
    pub fn set_offset(&self, seconds: i64) {
        let new = self.offset_file.with_extension("new");
        fs::write(&new, format!("{seconds:+}\n")).unwrap();
        fs::rename(new, &self.offset_file).unwrap();
        let mut date = programs::command("date");
        self.preload(&mut date);
        let seen: i64 = output_of(date.arg("+%s")).unwrap().trim().parse().unwrap();
        assert!((seen - Timestamp::now().as_second() - seconds).abs() < 60, "libfaketime has no effect");
    }
}
