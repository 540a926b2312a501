//! `moorline manifests`, and the files that it generates.
//!
//! A test checks them, because `cargo run` would compile tokio and all that uses it again, without the tests' features.

use std::{fs, path::Path};

use support::{programs, project_path};

use super::outcome;

fn manifests(folder: &Path, flags: &[&str]) -> (i32, String) {
    outcome(&programs::moorline().arg("manifests").args(flags).current_dir(folder).output().unwrap())
}

#[test]
fn the_generated_files_are_up_to_date() {
    let (code, said) = manifests(&project_path(""), &["--check"]);
    assert_eq!(code, 0, "run `make manifests`: {said}");
}

#[test]
fn the_check_names_an_edited_file_and_leaves_it_alone() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(manifests(folder.path(), &[]).0, 0);
    let edited = folder.path().join("config/install.yaml");
    fs::write(&edited, "edited").unwrap();

    let (code, said) = manifests(folder.path(), &["--check"]);
    assert!(code != 0 && said.contains("out of date: config/install.yaml;"), "{said}");
    assert_eq!(fs::read_to_string(edited).unwrap(), "edited");
}
