//! Writes files atomically, so that neither a reader nor the next boot sees half of a file.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

pub const PRIVATE: u32 = 0o600;

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes a temporary file and renames it. A power cut may bring back the old file until [`sync_folder`] has been called.
pub fn replace(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    // Container runtimes load every file that ends in .conf, .conflist or .json, so the name ends in .tmp.
    let temporary = folder_of(path).join(format!(".{}.tmp", path.file_name().unwrap_or_default().display()));
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(PRIVATE).open(&temporary)?;
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        // A program that is still open for writing cannot be run.
        drop(file);
        fs::rename(&temporary, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&temporary))
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
