//! Files that a reader sees whole or not at all.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use crate::agent::fault::Fault;

pub fn replace(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Fault> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Container runtimes load every file that ends in .conf, .conflist or .json.
    let draft = folder.join(format!(".{}.tmp", path.file_name().unwrap_or_default().display()));
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = File::create(&draft)?;
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        drop(file);
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        Fault::unwritable(path, &error)
    })
}

pub fn ensure(path: &Path, text: &str) -> Result<usize, Fault> {
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(0);
    }
    replace(path, 0o644, |file| file.write_all(text.as_bytes())).map(|()| 1)
}

pub fn remove(path: &Path) -> Result<(), Fault> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Fault::unwritable(path, &error)),
        _ => Ok(()),
    }
}
