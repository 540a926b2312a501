//! A client of the local API that shows exactly what was answered.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http::Request;
use http_body_util::BodyExt;
use kube::config::Kubeconfig;
use serde_json::Value;
use support::{
    TOKIO,
    cluster::{client_for, text},
    edge::Edge,
    wait,
};
use tokio_util::task::AbortOnDropHandle;

pub const STRATEGIC: &str = "application/strategic-merge-patch+json";

pub struct Client(kube::Client);

impl Client {
    pub fn new(kubeconfig: &Path) -> Self {
        Self(client_for(kubeconfig))
    }

    /// Calls the local API with the credential from `kubeconfig`, in place of the node's.
    pub fn trusting(kubeconfig: &Path, edge: &Edge) -> Self {
        let mut mixed = Kubeconfig::read_from(edge.kubelet_kubeconfig()).unwrap();
        mixed.auth_infos[0].auth_info = Kubeconfig::read_from(kubeconfig).unwrap().auth_infos.remove(0).auth_info;
        let path = kubeconfig.with_extension("at-the-edge");
        std::fs::write(&path, serde_yaml::to_string(&mixed).unwrap()).unwrap();
        Self::new(&path)
    }

    /// The status code, or 0 for no answer, and the body.
    pub fn send(&self, method: &str, path: &str, content_type: &str, body: Vec<u8>) -> (u16, Value) {
        let request = Request::builder().method(method).uri(path).header("content-type", content_type);
        TOKIO.block_on(async {
            let Ok(answer) = self.0.send(request.body(body.into()).unwrap()).await else { return (0, Value::Null) };
            let code = answer.status().as_u16();
            let bytes = answer.into_body().collect_bytes().await.unwrap_or_default();
            (code, serde_json::from_slice(&bytes).unwrap_or_default())
        })
    }

    /// Speaks protobuf in both directions, as a kubelet does.
    pub fn send_protobuf(&self, method: &str, path: &str, body: Vec<u8>) -> (u16, Vec<u8>) {
        let protobuf = "application/vnd.kubernetes.protobuf";
        let request = Request::builder().method(method).uri(path).header("content-type", protobuf);
        let request = request.header("user-agent", "kubelet/v1.34.0");
        let answer =
            TOKIO.block_on(self.0.send(request.header("accept", protobuf).body(body.into()).unwrap())).unwrap();
        assert_eq!(answer.headers()["content-type"], protobuf);
        (answer.status().as_u16(), TOKIO.block_on(answer.into_body().collect_bytes()).unwrap().into())
    }

    /// A PATCH is a strategic merge patch, as the kubelet's are.
    pub fn write(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        self.send(method, path, if method == "PATCH" { STRATEGIC } else { "application/json" }, body.to_string().into())
    }

    /// The status code and the `Retry-After` header of the answer to a write.
    pub fn retry_after(&self, method: &str, path: &str, body: &Value) -> (u16, Option<String>) {
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
        let answer = TOKIO.block_on(self.0.send(request.body(body.to_string().into_bytes().into()).unwrap())).unwrap();
        (answer.status().as_u16(), answer.headers().get("retry-after").map(|value| value.to_str().unwrap().into()))
    }

    pub fn code(&self, path: &str) -> u16 {
        self.send("GET", path, "", Vec::new()).0
    }

    /// An error is returned as its Status object.
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, "", Vec::new()).1
    }

    /// The names in a list, sorted; or, for an error, its status code as the only name.
    pub fn names(&self, path: &str) -> Vec<String> {
        let (code, list) = self.send("GET", path, "", Vec::new());
        let Some(items) = list["items"].as_array() else { return vec![code.to_string()] };
        let mut names: Vec<_> = items.iter().map(|item| text(&item["metadata"]["name"]).to_owned()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn wait_for_names(&self, path: &str, expected: &[&str]) {
        wait::until_eq(path, || self.names(path), expected);
    }

    pub fn watch(&self, path: &str) -> Watch {
        let request = Request::get(path).body(Vec::new().into()).unwrap();
        let body = TOKIO.block_on(self.0.send(request)).unwrap().into_body();
        let events = Arc::<Mutex<Vec<Value>>>::default();
        let seen = events.clone();
        let task = TOKIO.spawn(async move {
            let mut lines = body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
            while let Some(Ok(line)) = lines.next().await {
                seen.lock().unwrap().push(serde_json::from_str(&line).unwrap());
            }
        });
        Watch { events, task: AbortOnDropHandle::new(task) }
    }
}

pub struct Watch {
    events: Arc<Mutex<Vec<Value>>>,
    task: AbortOnDropHandle<()>,
}

impl Watch {
    pub fn events(&self) -> Vec<Value> {
        self.events.lock().unwrap().clone()
    }

    /// Each event as its type and its object's name.
    pub fn story(&self) -> Vec<String> {
        let line = |event: &Value| format!("{} {}", text(&event["type"]), text(&event["object"]["metadata"]["name"]));
        self.events().iter().map(|event| line(event).trim().into()).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, story: &[&str]) {
        wait::until_eq("the watch's events", || self.story(), story);
    }

    /// Waits until some event's object has this annotation, and returns all events so far. A watch delivers in order,
    /// so a test can annotate an object to be sure that it has seen all earlier events.
    #[track_caller]
    pub fn events_until_annotated(&self, annotation: &str) -> Vec<Value> {
        wait::until_ok(&format!("an event with the annotation {annotation}"), || {
            let events = self.events();
            let is_annotated = |event: &Value| !event["object"]["metadata"]["annotations"][annotation].is_null();
            if events.iter().any(is_annotated) { Ok(events) } else { Err(self.story()) }
        })
    }

    #[track_caller]
    pub fn wait_for_first(&self, expected: &str) {
        wait::until_eq("the watch's first event", || self.story().first().cloned().unwrap_or_default(), expected);
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }
}

pub fn version_of(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap_or_else(|_| panic!("no version in {object}"))
}
