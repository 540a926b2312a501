//! Stands between the operator and the real API server, to hold back watches and fail requests.

use std::{
    convert::Infallible,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::{
    TOKIO,
    cluster::{Cluster, client_for, plain_uri},
    control_plane::Login,
    ports,
};

/// Given `METHOD uri`, the status code to answer with in place of the API server.
type Fault = Box<dyn FnMut(&str) -> Option<u16> + Send>;

#[derive(Clone, Default)]
struct Watches {
    /// Watches whose URI contains this text deliver no events until they are released.
    held: Option<&'static str>,
    /// Incrementing this ends every open watch.
    epoch: u32,
}

struct Shared {
    upstream: kube::Client,
    fault: Mutex<Fault>,
    watches: watch::Sender<Watches>,
}

pub struct ApiProxy {
    pub address: SocketAddr,
    /// Points at the proxy.
    pub kubeconfig: PathBuf,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl ApiProxy {
    /// Forwards requests as the operator's service account.
    pub fn start(cluster: &Cluster) -> Self {
        Self::start_as(cluster, &cluster.account_kubeconfig("moorline-operator"))
    }

    /// Forwards requests as the user of `kubeconfig`.
    pub fn start_as(cluster: &Cluster, kubeconfig: &Path) -> Self {
        let (address, upstream) = (ports::reserve(), client_for(kubeconfig));
        let shared = Arc::new(Shared { upstream, fault: Mutex::new(Box::new(|_| None)), watches: Default::default() });
        let (listener, serving) = (TOKIO.block_on(TcpListener::bind(address)).unwrap(), shared.clone());
        let task = TOKIO.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let shared = serving.clone();
                let service = service_fn(move |request| forward(shared.clone(), request));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        let kubeconfig = cluster.plane.kubeconfig(&format!("http://{address}"), Login::Token("unused"));
        Self { address, kubeconfig, shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn fail(&self, fault: impl FnMut(&str) -> Option<u16> + Send + 'static) {
        *self.shared.fault.lock().unwrap() = Box::new(fault);
    }

    /// Holds back the events of the watches whose URI has this text.
    pub fn hold_watches(&self, matching: &'static str) {
        self.shared.watches.send_modify(|watches| watches.held = Some(matching));
    }

    pub fn release_watches(&self) {
        self.shared.watches.send_modify(|watches| watches.held = None);
    }

    /// Ends every open watch. Events that were held back are lost.
    pub fn cut_watches(&self) {
        self.shared.watches.send_modify(|watches| *watches = Watches { held: None, epoch: watches.epoch + 1 });
    }
}

async fn forward(
    shared: Arc<Shared>,
    request: Request<Incoming>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, Box<dyn std::error::Error + Send + Sync>> {
    let line = format!("{} {}", request.method(), plain_uri(&request.uri().to_string()));
    let fault = shared.fault.lock().unwrap()(&line);
    if let Some(code) = fault {
        let status = json!({"kind": "Status", "status": "Failure", "code": code, "message": format!("fault {} of the test's", fastrand::u32(..))});
        let mut answer = Response::builder().status(code);
        if code == 429 {
            answer = answer.header("retry-after", 2);
        }
        return Ok(answer.body(Full::from(status.to_string()).boxed_unsync())?);
    }
    let (mut head, body) = request.into_parts();
    head.headers.remove("authorization");
    head.headers.remove("host");
    let (watches, body) = (shared.watches.subscribe(), body.collect().await?.to_bytes());
    let epoch = watches.borrow().epoch;
    let (head, body) = shared.upstream.send(Request::from_parts(head, body.to_vec().into())).await?.into_parts();
    let frames = stream::unfold((body, watches, line), move |(mut body, mut watches, line)| async move {
        let is_watch = line.contains("watch=true");
        let is_cut = |watches: &Watches| is_watch && watches.epoch != epoch;
        let data = tokio::select! {
            frame = body.frame() => frame?.ok()?.into_data().ok()?,
            _ = watches.wait_for(is_cut) => return None,
        };
        let flows = |watches: &Watches| !is_watch || watches.held.is_none_or(|held| !line.contains(held));
        let was_cut = is_cut(&*watches.wait_for(flows).await.ok()?);
        (!was_cut).then(|| (Ok(Frame::data(data)), (body, watches, line)))
    });
    Ok(Response::from_parts(head, StreamBody::new(frames.boxed()).boxed_unsync()))
}
