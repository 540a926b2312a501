//! The columns that `kubectl get` shows.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::edge::{
    object::{elements, is_ready, text},
    resource::Resource,
};

#[derive(Serialize)]
pub struct Column {
    name: &'static str,
    r#type: &'static str,
    format: &'static str,
    description: &'static str,
    /// Above 0, it is shown only with `-o wide`.
    priority: u8,
    #[serde(skip)]
    cell: fn(&Value) -> String,
}

fn column(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { name, r#type: "string", format: "", description: "", priority: 0, cell }
}

fn wide(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { priority: 1, ..column(name, cell) }
}

pub fn columns(resource: &Resource) -> Vec<Column> {
    let own = match resource.name().as_str() {
        "v1/pods" => vec![
            column("Ready", |pod| {
                let ready = containers(pod).filter(|container| container["ready"] == true).count();
                format!("{ready}/{}", elements(&pod["spec"]["containers"]).len())
            }),
            column("Status", pod_state),
            column("Restarts", |pod| {
                containers(pod).filter_map(|c| c["restartCount"].as_u64()).sum::<u64>().to_string()
            }),
            wide("IP", |pod| plain(&pod["status"]["podIP"])),
            wide("Node", |pod| plain(&pod["spec"]["nodeName"])),
        ],
        "v1/services" => vec![
            column("Type", |service| plain(&service["spec"]["type"])),
            column("Cluster-IP", |service| plain(&service["spec"]["clusterIP"])),
            column("Port(s)", |service| {
                joined(
                    elements(&service["spec"]["ports"])
                        .map(|port| format!("{}/{}", port["port"], text(&port["protocol"]))),
                )
            }),
        ],
        "discovery.k8s.io/v1/endpointslices" => vec![
            column("AddressType", |slice| plain(&slice["addressType"])),
            column("Ports", |slice| joined(elements(&slice["ports"]).map(|port| plain(&port["port"])))),
            column("Endpoints", |slice| joined(elements(&slice["endpoints"]).map(|each| plain(&each["addresses"][0])))),
        ],
        "v1/nodes" => vec![
            column("Status", |node| if is_ready(&node["status"]) { "Ready" } else { "NotReady" }.into()),
            column("Version", |node| plain(&node["status"]["nodeInfo"]["kubeletVersion"])),
        ],
        "v1/secrets" => vec![column("Type", |secret| plain(&secret["type"])), column("Data", entries)],
        "v1/configmaps" => vec![column("Data", entries)],
        "v1/namespaces" | "v1/persistentvolumes" | "v1/persistentvolumeclaims" => {
            vec![column("Status", |object| plain(&object["status"]["phase"]))]
        }
        _ => Vec::new(),
    };
    let name = Column { format: "name", ..column("Name", |object| plain(&object["metadata"]["name"])) };
    let mut columns: Vec<_> = [name].into_iter().chain(own).chain([column("Age", age)]).collect();
    columns.sort_by_key(|column| column.priority);
    columns
}

pub fn cells(resource: &Resource, object: &Value) -> Vec<String> {
    columns(resource).iter().map(|column| (column.cell)(object)).collect()
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "<none>".into(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    match parts.collect::<Vec<_>>().as_slice() {
        [] => "<none>".into(),
        [a, b, c, more @ ..] if !more.is_empty() => format!("{a},{b},{c} + {} more...", more.len()),
        few => few.join(","),
    }
}

fn entries(object: &Value) -> String {
    ["data", "binaryData"].iter().filter_map(|field| Some(object[field].as_object()?.len())).sum::<usize>().to_string()
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    elements(&pod["status"]["containerStatuses"])
}

fn pod_state(pod: &Value) -> String {
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return "Terminating".into();
    }
    let states =
        containers(pod).flat_map(|container| ["waiting", "terminated"].map(|state| &container["state"][state]));
    let mut reasons = states.map(|state| &state["reason"]).chain([&pod["status"]["reason"]]);
    plain(reasons.find(|reason| reason.is_string()).unwrap_or(&pod["status"]["phase"]))
}

fn age(object: &Value) -> String {
    let created = text(&object["metadata"]["creationTimestamp"]).parse::<Timestamp>();
    match created.map(|created| Timestamp::now().as_second() - created.as_second()) {
        Ok(seconds @ 0..120) => format!("{seconds}s"),
        Ok(seconds @ 120..10_800) => format!("{}m", seconds / 60),
        Ok(seconds @ 10_800..172_800) => format!("{}h", seconds / 3600),
        Ok(seconds @ 172_800..) => format!("{}d", seconds / 86_400),
        _ => "<unknown>".into(),
    }
}
