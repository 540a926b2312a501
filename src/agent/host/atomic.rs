//! The agent's files, each replaced in one step.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crate::{agent::fault::Fault, util::files};

pub fn replace(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Fault> {
    let folder = files::folder_of(path);
    let written = fs::create_dir_all(folder).and_then(|()| files::replace(path, mode, fill));
    written.and_then(|()| files::sync_folder(folder)).map_err(|error| Fault::unwritable(path, &error))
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
