//! The released CRDs, Helm values, paths and condition reasons.

use std::{fs, process::Command};

use serde_json::Value;
use support::{
    programs, project_path,
    recording::{compare, files_below, releases},
};

use super::schema;

fn read_yaml(path: &str) -> Value {
    serde_yaml::from_str(&fs::read_to_string(project_path(path)).unwrap()).unwrap()
}

#[test]
fn no_released_crd_is_tightened() {
    let present: Vec<_> =
        files_below(&project_path("crds")).iter().map(|file| read_yaml(&format!("crds/{file}"))).collect();
    for release in releases() {
        let mut breaks = Vec::new();
        for crd in release.json_lines("surface/crds.jsonl") {
            let same = present.iter().find(|same| same["metadata"]["name"] == crd["metadata"]["name"]);
            breaks.extend(schema::crd_breaks(&crd, same.unwrap_or(&Value::Null)));
        }
        release.assert_unbroken(&breaks);
    }
}

#[test]
fn released_helm_values_keep_their_defaults_and_types() {
    let [values, new] =
        ["values.yaml", "values.schema.json"].map(|file| read_yaml(&format!("config/helm/moorline/{file}")));
    for release in releases() {
        let released = serde_yaml::from_str(&release.text("surface/helm/values.yaml")).unwrap();
        let old = release.json("surface/helm/values.schema.json");
        let mut breaks = compare::lost("values", &released, &values);
        breaks.extend(schema::schema_breaks("values", &schema::inlined(&old, &old), &schema::inlined(&new, &new)));
        release.assert_unbroken(&breaks);
    }
}

#[test]
fn released_paths_remain() {
    for release in releases() {
        let paths = release.text("surface/paths.txt");
        // Helm's users name the chart, and not the files inside it.
        let is_private =
            |path: &&str| ["/moorline/files/", "/moorline/templates/"].iter().any(|part| path.contains(part));
        let gone = paths.lines().filter(|path| !is_private(path) && !project_path(path).is_file());
        release.assert_unbroken(&gone.map(|path| format!("{path} is gone")).collect::<Vec<_>>());
    }
}

/// This catches a renamed reason wherever the source keeps it. The components' tests check when each is given.
#[test]
fn released_reasons_remain_in_the_manual_and_the_binary() {
    let pages = files_below(&project_path("docs")).into_iter().filter(|file| file.ends_with(".md"));
    let manual: String = pages.map(|page| fs::read_to_string(project_path("docs").join(page)).unwrap()).collect();
    let is_in_binary = |word: &str| {
        let mut grep = Command::new("grep");
        grep.env("LC_ALL", "C").args(["-aqF", word]).arg(programs::moorline().get_program()).status().unwrap().success()
    };
    for release in releases() {
        let mut breaks = Vec::new();
        for reason in release.text("surface/reasons.txt").lines() {
            // The agent adds this prefix when it reports on its Node.
            if !manual.contains(&format!("`{reason}`")) || !is_in_binary(reason.trim_start_matches("Moorline")) {
                breaks.push(format!("the reason {reason} is gone from the manual or the binary"));
            }
        }
        release.assert_unbroken(&breaks);
    }
}
