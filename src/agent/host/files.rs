//! Writes files atomically, so that no reader and no power cut ever finds half of one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crate::{agent::error::HostError, util::files};

pub fn replace(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), HostError> {
    let folder = files::folder_of(path);
    let written = fs::create_dir_all(folder).and_then(|()| files::replace(path, mode, fill));
    written.and_then(|()| files::sync_folder(folder)).map_err(|error| HostError::unwritable(path, &error))
}

pub fn ensure(path: &Path, text: &str) -> Result<usize, HostError> {
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(0);
    }
    replace(path, 0o644, |file| file.write_all(text.as_bytes())).map(|()| 1)
}

pub fn remove(path: &Path) -> Result<(), HostError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(HostError::unwritable(path, &error)),
        _ => Ok(()),
    }
}
