//! The directory that `--state-dir` names. It holds Secrets and keys, so only its owner can read anything in it.

use std::{
    fs::{self, DirBuilder, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::util::{
    error::Error,
    files::{self, PRIVATE, sync_folder},
};

#[derive(Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            create_private_dir(path)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
            path.canonicalize()
        };
        let explain = |error| {
            format!("cannot use the folder {} ({error}); run as root, or name another with --state-dir", path.display())
        };
        Ok(Self(open().map_err(explain)?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path(name)).ok()
    }

    /// Skips the write if the file already has this content, so that the daemon can start on a full disk.
    pub fn write(&self, name: &str, content: &str) -> Result<(), Error> {
        if self.read(name).as_deref() == Some(content) {
            return Ok(());
        }
        let path = self.path(name);
        let written = replace_private_file(&path, content.as_bytes()).and_then(|()| sync_folder(&self.0));
        Ok(written.map_err(|error| format!("cannot write {} ({error}); check that disk", path.display()))?)
    }
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates the file if it does not exist.
pub fn open_private_file(path: &Path) -> io::Result<fs::File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(PRIVATE).open(path)
}

/// Replaces the file atomically.
pub fn replace_private_file(path: &Path, content: &[u8]) -> io::Result<()> {
    files::replace(path, PRIVATE, |file| file.write_all(content))
}
