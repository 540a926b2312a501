//! The state folder. Only its owner can read anything in it.

use std::{
    fs::{self, DirBuilder, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::util::{
    error::Error,
    files,
    files::{PRIVATE, sync_folder},
};

#[derive(Clone)]
pub struct StateFolder(PathBuf);

impl StateFolder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            make_folder(path)?;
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

    /// Leaves a file alone that is right already, so that a full disk stops no start.
    pub fn write(&self, name: &str, content: &str) -> Result<(), Error> {
        if self.read(name).as_deref() == Some(content) {
            return Ok(());
        }
        let path = self.path(name);
        let written = replace(&path, content.as_bytes()).and_then(|()| sync_folder(&self.0));
        Ok(written.map_err(|error| format!("cannot write {} ({error}); check that disk", path.display()))?)
    }
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(PRIVATE);
    options
}

pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    files::replace(path, PRIVATE, |file| file.write_all(content))
}
