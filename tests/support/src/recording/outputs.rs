//! What the binary shows to people and to scripts.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use serde_json::{Value, json};

use super::{NODE, Release, compare};
use crate::{operator::http_get, programs, wait};

/// The short help of every command, by its words, such as `moorline edge`.
pub fn help_pages() -> BTreeMap<String, String> {
    let (mut pages, mut commands) = (BTreeMap::new(), vec!["moorline".to_owned()]);
    while let Some(command) = commands.pop() {
        let output = programs::moorline().args(command.split(' ').skip(1)).arg("-h").env_clear().output().unwrap();
        assert!(output.status.success(), "{command} -h: {output:?}");
        let page = String::from_utf8(output.stdout).unwrap();
        let listed = page.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        commands.extend(names.filter(|name| !["", "help"].contains(name)).map(|name| format!("{command} {name}")));
        pages.insert(command, page);
    }
    pages
}

/// The exit code and the output of each command that prints JSON.
pub fn json_outputs(kubeconfig: &Path) -> Value {
    let run = |command: String| {
        let mut moorline = programs::moorline();
        moorline.args(command.split(' ')).args(["-o", "json", "--kubeconfig"]).arg(kubeconfig);
        let output = moorline.output().unwrap();
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{command}: {output:?}"));
        (command, json!({"exitCode": output.status.code(), "output": printed}))
    };
    Value::Object(["status".into(), format!("status {NODE}"), "plan".into()].into_iter().map(run).collect())
}

/// The `/metrics` page of a daemon, once its probes pass.
#[track_caller]
pub fn metrics_page(server: SocketAddr) -> String {
    for probe in ["/healthz", "/readyz"] {
        wait::until_eq(probe, || http_get(server, probe), Some((200, "ok\n".into())));
    }
    let (code, page) = http_get(server, "/metrics").unwrap();
    assert_eq!(code, 200);
    page
}

/// Some series appear only with the first event that they count.
#[track_caller]
pub fn wait_for_released_metrics(release: &Release, daemon: &str, server: SocketAddr) {
    let released = compare::metrics(&release.text(&format!("surface/{daemon}.metrics")));
    wait::until_ok(&format!("the {daemon}'s metrics of {}", release.version), || {
        let missing = compare::missing(&released, &compare::metrics(&metrics_page(server)));
        if missing.is_empty() { Ok(()) } else { Err(missing) }
    });
}
