//! The layout of `tests/fixtures/<version>/`. The recorder in `tests/system/upgrade` shares this module with the tests.

pub mod compare;
pub mod frames;
pub mod local_api;
pub mod objects;
pub mod outputs;
pub mod route53;

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::project_path;

/// The recorded node that runs the agent and `moorline edge`.
pub const NODE: &str = "shop-1";
/// The zone of the recorded built-in provider.
pub const BUILT_IN_ZONE: &str = "shops.test";
/// The recorded operator had these flags.
pub const OPERATOR_FLAGS: &[&str] = &["--agent-image=example.com/moorline:recorded"];

pub struct Release {
    pub version: String,
    folder: PathBuf,
}

/// Every release that has fixtures.
pub fn releases() -> Vec<Release> {
    let entries = fs::read_dir(project_path("tests/fixtures")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir());
    let releases: Vec<_> = folders.map(|folder| Release::new(&folder.file_name().to_string_lossy())).collect();
    assert!(!releases.is_empty(), "tests/fixtures holds no release");
    releases
}

/// The files below a folder, relative to it and sorted.
pub fn files_below(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() {
            files.extend(files_below(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files.sort();
    files
}

fn write_file(path: &Path, content: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

impl Release {
    pub fn new(version: &str) -> Self {
        Self { version: version.into(), folder: project_path("tests/fixtures").join(version) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    #[track_caller]
    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{}/{name}: {error}", self.version))
    }

    #[track_caller]
    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        write_file(&self.path(name), content.as_ref());
    }

    pub fn write_lines(&self, name: &str, lines: impl IntoIterator<Item = impl ToString>) {
        self.write(name, lines.into_iter().map(|line| line.to_string() + "\n").collect::<String>());
    }

    /// A database is mostly empty pages, so it is kept compressed.
    pub fn save_folder(&self, name: &str, from: &Path) {
        for file in files_below(from) {
            let content = fs::read(from.join(&file)).unwrap();
            if file.ends_with(".redb") {
                self.write(&format!("{name}/{file}.zst"), zstd::encode_all(&*content, 19).unwrap());
            } else {
                self.write(&format!("{name}/{file}"), content);
            }
        }
    }

    pub fn restore_folder(&self, name: &str, to: &Path) {
        for file in files_below(&self.path(name)) {
            let content = fs::read(self.path(name).join(&file)).unwrap();
            match file.strip_suffix(".zst") {
                Some(plain) => write_file(&to.join(plain), &zstd::decode_all(&*content).unwrap()),
                None => write_file(&to.join(file), &content),
            }
        }
    }

    /// Fails if there is any breaking change, and lists them all.
    #[track_caller]
    pub fn assert_unbroken(&self, breaks: &[String]) {
        assert!(
            breaks.is_empty(),
            "this breaks release {} (see docs/compatibility.md):\n{}",
            self.version,
            breaks.join("\n")
        );
    }
}
