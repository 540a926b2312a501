//! The binary that one process runs, which an upgrade replaces.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use support::programs;

use super::scenario::Scenario;

const RELEASE: &str = "MOORLINE_RELEASE_BINARY";

/// For `if !binary::can_run(scenario) { return; }`.
pub fn can_run(scenario: Scenario) -> bool {
    let lacks_release = scenario.upgrades && env::var_os(RELEASE).is_none();
    if lacks_release {
        programs::skip("this seed upgrades from a release; run `make upgrade-test` once to build that");
    }
    !lacks_release
}

pub struct Binary {
    link: PathBuf,
}

impl Binary {
    pub fn new(scenario: Scenario, folder: &Path) -> Self {
        let binary = Self { link: folder.join(format!("binary-{}/moorline", fastrand::u32(..))) };
        fs::create_dir(binary.link.parent().unwrap()).unwrap();
        let release = env::var_os(RELEASE).filter(|_| scenario.upgrades);
        symlink(release.unwrap_or_else(|| programs::moorline().get_program().into()), &binary.link).unwrap();
        binary
    }

    /// The Moorline processes that `start` launches run this binary, after a restart too.
    pub fn run<T>(&self, start: impl FnOnce() -> T) -> T {
        programs::with_binary(&self.link, start)
    }

    /// Takes effect at the process's next start.
    pub fn upgrade(&self) {
        fs::remove_file(&self.link).unwrap();
        symlink(programs::moorline().get_program(), &self.link).unwrap();
    }
}
