//! The MoorlineConfig controller, the ways to install, the command line and monitoring.

mod command;
mod helm;
mod manifests;
mod monitoring;
mod olm;
mod owned_objects;
mod privileges;
mod status;
mod uninstall;

use std::process::Output;

use serde::Deserialize;
use serde_json::Value;
use support::{
    cluster::{Cluster, items},
    programs,
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";
const AGENTS: &str = "/apis/apps/v1/namespaces/moorline-system/daemonsets/moorline-agent";
const POLICY: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/moorline-agent";
const WITH_AGENTS: [&str; 2] = ["--agent-enabled", "--agent-image=example.com/moorline:1"];

fn documents(yaml: &str) -> Vec<Value> {
    let all = serde_yaml::Deserializer::from_str(yaml).map(|document| Value::deserialize(document).unwrap());
    all.filter(|document| !document.is_null()).collect()
}

/// Runs a command as the administrator, and returns its exit code and its output.
fn moorline(cluster: &Cluster, arguments: &str) -> (i32, String) {
    let mut command = programs::moorline();
    outcome(&command.env("KUBECONFIG", &cluster.admin_kubeconfig).args(arguments.split_whitespace()).output().unwrap())
}

fn outcome(output: &Output) -> (i32, String) {
    (output.status.code().unwrap(), String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into())
}
