//! Records the part of a release's interface that needs no cluster.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::Value;
use support::recording::{Release, files_below, outputs};

pub fn record(release: &Release, source: &Path) {
    for (command, page) in outputs::help_pages() {
        release.write(&format!("surface/help/{}.txt", command.replace(' ', "_")), page);
    }
    let below =
        |folder: &str| files_below(&source.join(folder)).iter().map(|file| format!("{folder}/{file}")).collect();
    let [config, crds, docs]: [Vec<String>; 3] = ["config", "crds", "docs"].map(below);
    let read = |file: &str| fs::read_to_string(source.join(file)).unwrap();

    release.write_lines("surface/paths.txt", config.iter().chain(&crds));
    for file in ["values.yaml", "values.schema.json"] {
        release.write(&format!("surface/helm/{file}"), read(&format!("config/helm/moorline/{file}")));
    }
    let definitions = crds.iter().map(|file| serde_yaml::from_str::<Value>(&read(file)).unwrap());
    release.write_lines("surface/crds.jsonl", definitions);
    let pages = docs.iter().filter(|file| file.ends_with(".md"));
    release.write_lines("surface/reasons.txt", pages.flat_map(|page| reasons(&read(page))).collect::<BTreeSet<_>>());
}

/// The words in the manual's columns of condition reasons.
fn reasons(page: &str) -> Vec<String> {
    let (mut found, mut column) = (Vec::new(), None);
    let mut is_in_table = false;
    for line in page.lines() {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        if !line.starts_with('|') {
            (is_in_table, column) = (false, None);
        } else if !is_in_table {
            is_in_table = true;
            column = cells.iter().position(|cell| cell.to_lowercase().ends_with("reason") || *cell == "`Ready=False`");
        } else if let Some(cell) = column.and_then(|column| cells.get(column)) {
            found.extend(cell.split('`').skip(1).step_by(2).map(String::from));
        }
    }
    found
}
