use std::fs;

use serde_json::{Value, json};
use support::{programs, project_path};

use super::{documents, items, outcome};

#[test]
fn each_alert_fires_for_its_fault_and_the_dashboard_s_queries_are_valid() {
    if !programs::needs(&["promtool"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let read = |name| fs::read_to_string(project_path("config/monitoring").join(name)).unwrap();
    let promtool = |arguments: &str| {
        let (code, said) =
            outcome(&programs::command("promtool").current_dir(&folder).args(arguments.split(' ')).output().unwrap());
        assert_eq!(code, 0, "{said}");
    };
    fs::write(folder.path().join("rules.yaml"), documents(&read("alerts.yaml"))[0]["spec"].to_string()).unwrap();
    fs::write(folder.path().join("cases.yaml"), include_str!("alert_cases.yaml")).unwrap();
    promtool("test rules cases.yaml");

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
    promtool("check rules queries.yaml");
}
