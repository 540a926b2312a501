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
    /// A column with a priority above 0 is shown only with `-o wide`.
    priority: u8,
    #[serde(skip)]
    cell: fn(&Value) -> String,
}

fn column(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { name, r#type: "string", format: "", description: "", priority: 0, cell }
}

fn wide_column(name: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { priority: 1, ..column(name, cell) }
}

pub fn columns(resource: &Resource) -> Vec<Column> {
    let specific = match resource.name().as_str() {
        "v1/pods" => vec![
            column("Ready", |pod| {
                let ready = container_statuses(pod).filter(|container| container["ready"] == true).count();
                format!("{ready}/{}", elements(&pod["spec"]["containers"]).len())
            }),
            column("Status", pod_status),
            column("Restarts", |pod| {
                container_statuses(pod).filter_map(|c| c["restartCount"].as_u64()).sum::<u64>().to_string()
            }),
            wide_column("IP", |pod| cell_text(&pod["status"]["podIP"])),
            wide_column("Node", |pod| cell_text(&pod["spec"]["nodeName"])),
        ],
        "v1/services" => vec![
            column("Type", |service| cell_text(&service["spec"]["type"])),
            column("Cluster-IP", |service| cell_text(&service["spec"]["clusterIP"])),
            column("Port(s)", |service| {
                abbreviated_list(
                    elements(&service["spec"]["ports"])
                        .map(|port| format!("{}/{}", port["port"], text(&port["protocol"]))),
                )
            }),
        ],
        "discovery.k8s.io/v1/endpointslices" => vec![
            column("AddressType", |slice| cell_text(&slice["addressType"])),
            column("Ports", |slice| abbreviated_list(elements(&slice["ports"]).map(|port| cell_text(&port["port"])))),
            column("Endpoints", |slice| {
                abbreviated_list(elements(&slice["endpoints"]).map(|each| cell_text(&each["addresses"][0])))
            }),
        ],
        "v1/nodes" => vec![
            column("Status", |node| if is_ready(&node["status"]) { "Ready" } else { "NotReady" }.into()),
            column("Version", |node| cell_text(&node["status"]["nodeInfo"]["kubeletVersion"])),
        ],
        "v1/secrets" => vec![column("Type", |secret| cell_text(&secret["type"])), column("Data", data_count)],
        "v1/configmaps" => vec![column("Data", data_count)],
        "v1/namespaces" | "v1/persistentvolumes" | "v1/persistentvolumeclaims" => {
            vec![column("Status", |object| cell_text(&object["status"]["phase"]))]
        }
        _ => Vec::new(),
    };
    let name = Column { format: "name", ..column("Name", |object| cell_text(&object["metadata"]["name"])) };
    let mut columns: Vec<_> = [name].into_iter().chain(specific).chain([column("Age", age)]).collect();
    columns.sort_by_key(|column| column.priority);
    columns
}

pub fn cells(resource: &Resource, object: &Value) -> Vec<String> {
    columns(resource).iter().map(|column| (column.cell)(object)).collect()
}

fn cell_text(value: &Value) -> String {
    match value {
        Value::Null => "<none>".into(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}

fn abbreviated_list(parts: impl Iterator<Item = String>) -> String {
    match parts.collect::<Vec<_>>().as_slice() {
        [] => "<none>".into(),
        [a, b, c, more @ ..] if !more.is_empty() => format!("{a},{b},{c} + {} more...", more.len()),
        few => few.join(","),
    }
}

fn data_count(object: &Value) -> String {
    ["data", "binaryData"].iter().filter_map(|field| Some(object[field].as_object()?.len())).sum::<usize>().to_string()
}

fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    elements(&pod["status"]["containerStatuses"])
}

fn pod_status(pod: &Value) -> String {
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return "Terminating".into();
    }
    let states =
        container_statuses(pod).flat_map(|container| ["waiting", "terminated"].map(|state| &container["state"][state]));
    let mut reasons = states.map(|state| &state["reason"]).chain([&pod["status"]["reason"]]);
    cell_text(reasons.find(|reason| reason.is_string()).unwrap_or(&pod["status"]["phase"]))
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
