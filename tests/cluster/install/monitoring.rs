//! The alert rules and the dashboard.

use std::{fs, path::Path};

use serde_json::{Value, json};
use support::{programs, project_path};

use super::{documents, items, outcome};

fn read(name: &str) -> String {
    fs::read_to_string(project_path("config/monitoring").join(name)).unwrap()
}

#[track_caller]
fn promtool(folder: &Path, arguments: &str) {
    let (code, said) =
        outcome(&programs::command("promtool").current_dir(folder).args(arguments.split(' ')).output().unwrap());
    assert_eq!(code, 0, "{said}");
}

#[test]
fn each_alert_fires_for_its_problem() {
    if !programs::needs(&["promtool"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rules.yaml"), documents(&read("alerts.yaml"))[0]["spec"].to_string()).unwrap();
    fs::write(folder.path().join("cases.yaml"), include_str!("alert_cases.yaml")).unwrap();
    promtool(folder.path(), "test rules cases.yaml");
}

#[test]
fn the_dashboard_queries_are_valid() {
    if !programs::needs(&["promtool"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let dashboard: Value = serde_json::from_str(&read("dashboard.json").replace("$__rate_interval", "5m")).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries: Vec<_> = targets
        .enumerate()
        .map(|(number, target)| json!({"record": format!("panel{number}"), "expr": target["expr"]}))
        .collect();
    assert!(!queries.is_empty());
    fs::write(
        folder.path().join("queries.yaml"),
        json!({"groups": [{"name": "dashboard", "rules": queries}]}).to_string(),
    )
    .unwrap();
    promtool(folder.path(), "check rules queries.yaml");
}
