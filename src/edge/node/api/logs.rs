//! Serves `kubectl logs` on the node from the kubelet's files, so that it works offline.

use std::{path::PathBuf, str::FromStr, sync::Arc, time::Duration};

use http::{HeaderValue, Response, header};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::task::block_in_place;

use super::{
    log_file::{Decoder, LogFile},
    request::{LocalRequest, Target},
    response::{self, ApiResult, Reason, StatusError},
};
use crate::{
    edge::{
        node::Node,
        object::{Id, elements, text},
    },
    k8s::kind::POD,
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

/// Kubernetes' `PodLogOptions`.
#[derive(Default)]
struct Options {
    container: String,
    follow: bool,
    previous: bool,
    timestamps: bool,
    since: Option<Timestamp>,
    tail_lines: Option<u64>,
    limit_bytes: Option<usize>,
}

impl Options {
    fn parse(query: &str) -> Result<Self, StatusError> {
        fn parsed<T: FromStr>(name: &str, value: &str) -> Result<T, StatusError> {
            value.parse().map_err(|_| StatusError::bad_request(format!("{value:?} is not valid for {name}")))
        }
        let mut options = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "container" => options.container = value.into(),
                "follow" => options.follow = parsed(&name, &value)?,
                "previous" => options.previous = parsed(&name, &value)?,
                "timestamps" => options.timestamps = parsed(&name, &value)?,
                "sinceTime" => options.since = Some(parsed(&name, &value)?),
                "sinceSeconds" => {
                    let seconds = SignedDuration::from_secs(parsed::<u32>(&name, &value)?.into());
                    options.since = Timestamp::now().checked_sub(seconds).ok();
                }
                "tailLines" => options.tail_lines = Some(parsed(&name, &value)?),
                "limitBytes" => options.limit_bytes = Some(parsed(&name, &value)?),
                _ => {}
            }
        }
        Ok(options)
    }
}

fn served_pod(node: &Node, id: &Id) -> Option<Value> {
    let pod: Value = node.store.view().get(id)?.object.read();
    (pod["spec"]["nodeName"] == *node.name).then_some(pod)
}

pub fn serve(node: &Arc<Node>, request: &LocalRequest, target: &Target) -> ApiResult {
    if !node.store.has_copy() {
        return Err(StatusError::unavailable());
    }
    let (id, options) = (target.id(), Options::parse(request.uri.query().unwrap_or_default())?);
    let pod = served_pod(node, &id).ok_or_else(|| StatusError::not_found(&POD, id.name()))?;
    let container = container_name(&pod, &options.container)?;
    let folder =
        log_folder(node, &pod, &container).ok_or_else(|| StatusError::bad_request("the pod's UID is not valid"))?;

    // The kubelet names each run's file after the container's restart count.
    let files = std::fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut runs: Vec<u64> =
        files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".log")?.parse().ok()).collect();
    runs.sort_unstable();
    // While a crashed container waits for its next run, the newest file is already that of the previous run.
    let is_waiting = status_of(&pod, &container)["state"]["waiting"].is_object();
    let Some(&run) = runs.iter().nth_back(usize::from(options.previous && !is_waiting)) else {
        let what = if options.previous { "has not run before" } else { "has not started yet" };
        return Err(StatusError::bad_request(format!("container {container:?} in pod {:?} {what}", id.name())));
    };
    let (path, decoder) = (folder.join(format!("{run}.log")), Decoder::new(options.since, options.timestamps));
    let file = block_in_place(|| LogFile::open(path, options.tail_lines, decoder))
        .map_err(|error| StatusError::new(Reason::ServiceUnavailable, format!("cannot read the log: {error}")))?;

    let follows = options.follow && !options.previous;
    let bytes_left = options.limit_bytes.unwrap_or(usize::MAX);
    let reader = Reader { node: node.clone(), id, container, run, file, follows, bytes_left };
    let chunks = futures::stream::unfold(reader, async |mut reader| Some((reader.next_chunk().await?, reader)));
    let mut response = Response::new(response::streamed_body(chunks));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    Ok(response)
}

/// Only a name from the pod's spec is returned, so the request cannot name another path.
fn container_name(pod: &Value, requested: &str) -> Result<String, StatusError> {
    let names = |list| elements(&pod["spec"][list]).map(|container| text(&container["name"]));
    let all: Vec<&str> = ["containers", "initContainers", "ephemeralContainers"].into_iter().flat_map(names).collect();
    match all.first() {
        Some(only) if requested.is_empty() && names("containers").count() == 1 => Ok((*only).into()),
        _ if all.contains(&requested) => Ok(requested.into()),
        _ => Err(StatusError::bad_request(format!("name one of the pod's containers: {}", all.join(", ")))),
    }
}

fn log_folder(node: &Node, pod: &Value, container: &str) -> Option<PathBuf> {
    let metadata = &pod["metadata"];
    // A static pod's folder is named after the kubelet's own UID for it.
    let uid = metadata["annotations"]["kubernetes.io/config.mirror"].as_str().unwrap_or(text(&metadata["uid"]));
    let name = format!("{}_{}_{uid}", text(&metadata["namespace"]), text(&metadata["name"]));
    (!name.contains('/')).then(|| node.pod_logs_dir.join(name).join(container))
}

fn status_of<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let lists = ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"];
    let mut statuses = lists.into_iter().flat_map(|list| elements(&pod["status"][list]));
    statuses.find(|status| status["name"] == container).unwrap_or(&Value::Null)
}

struct Reader {
    node: Arc<Node>,
    id: Id,
    container: String,
    run: u64,
    file: LogFile,
    follows: bool,
    bytes_left: usize,
}

impl Reader {
    /// `None` ends the response.
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        while self.bytes_left > 0 {
            match block_in_place(|| self.file.next_chunk()).ok()? {
                Some(chunk) if chunk.is_empty() => tokio::task::yield_now().await,
                Some(mut chunk) => {
                    chunk.truncate(self.bytes_left);
                    self.bytes_left -= chunk.len();
                    return Some(chunk);
                }
                None if self.follows => {
                    // After the container has ended, the file is read to its end once more.
                    self.follows = !self.has_ended();
                    tokio::time::sleep(FOLLOW_INTERVAL).await;
                    self.file.follow_rotation().ok()?;
                }
                None => break,
            }
        }
        None
    }

    fn has_ended(&self) -> bool {
        let Some(pod) = served_pod(&self.node, &self.id) else { return true };
        let status = status_of(&pod, &self.container);
        let has_stopped = status["state"]["terminated"].is_object()
            || (status["state"]["waiting"].is_object() && status["lastState"]["terminated"].is_object());
        status["restartCount"].as_u64().is_some_and(|run| run > self.run || (run == self.run && has_stopped))
    }
}
