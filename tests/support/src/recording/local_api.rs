//! Reads all that an edge node's local API serves.

use std::path::Path;

use http::Request;
use serde_json::{Map, Value, json};

use crate::{
    TOKIO,
    cluster::{client_for, items, text},
};

pub struct LocalApi(kube::Client);

impl LocalApi {
    pub fn new(kubeconfig: &Path) -> Self {
        Self(client_for(kubeconfig))
    }

    /// A PATCH is a merge patch. The error is the status code, or 0 for no answer.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, u16> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(path).header("content-type", content_type).body(body);
        match TOKIO.block_on(self.0.request_text(request.unwrap())) {
            Ok(answer) => Ok(serde_json::from_str(&answer).unwrap_or(Value::String(answer))),
            Err(kube::Error::Api(status)) => Err(status.code),
            Err(_) => Err(0),
        }
    }

    pub fn get(&self, path: &str) -> Result<Value, u16> {
        self.request("GET", path, &Value::Null)
    }

    #[track_caller]
    fn read(&self, path: &str) -> Value {
        self.get(path).unwrap_or_else(|code| panic!("the local API answers {path} with {code}"))
    }

    /// Every object of every kind in discovery, by its id in the stream. Online, discovery is the API server's.
    pub fn objects(&self) -> Map<String, Value> {
        let groups = self.read("/apis");
        let versions = items(&groups["groups"]).map(|group| text(&group["preferredVersion"]["groupVersion"]));
        let mut objects = Map::new();
        for (root, version) in versions.map(|version| ("apis", version)).chain([("api", "v1")]) {
            for resource in items(&self.read(&format!("/{root}/{version}"))["resources"]) {
                let plural = text(&resource["name"]);
                for mut object in items(&self.read(&format!("/{root}/{version}/{plural}"))["items"]).cloned() {
                    let metadata = &mut object["metadata"];
                    let id = format!("{version}/{plural}/{}/{}", text(&metadata["namespace"]), text(&metadata["name"]));
                    // The copy counts its own versions.
                    metadata.as_object_mut().unwrap().remove("resourceVersion");
                    objects.insert(id, object);
                }
            }
        }
        objects
    }

    /// The answers at the paths that name no object.
    pub fn routes(&self) -> Value {
        let paths = ["/version", "/healthz", "/livez", "/readyz", "/api", "/apis", "/api/v1", "/apis/discovery.k8s.io"];
        Value::Object(paths.into_iter().map(|path| (path.into(), self.read(path))).collect())
    }

    /// Asks for a pod's token, as the kubelet does.
    pub fn token(&self, pod: &Value) -> Result<Value, u16> {
        let bound = json!({"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
        let request = json!({"spec": {"expirationSeconds": 3607, "boundObjectRef": bound}});
        let answer = self.request("POST", "/api/v1/namespaces/default/serviceaccounts/default/token", &request)?;
        Ok(answer["status"]["token"].clone())
    }
}
