//! An HTTP server for a JSON API that is played by one function.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use crate::{TOKIO, ports};

pub struct Mock<State> {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _task: AbortOnDropHandle<()>,
}

impl<State: Default + Send + 'static> Mock<State> {
    /// A body that is absent or no JSON is `Null`.
    pub fn start(respond: fn(&mut State, &Request<Value>) -> Response<Value>) -> Self {
        let (address, state) = (ports::reserve(), Arc::<Mutex<State>>::default());
        let (listener, shared) = (TOKIO.block_on(TcpListener::bind(address)).unwrap(), state.clone());
        let serve = move |request: Request<Incoming>| {
            let state = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
                let response = respond(&mut state.lock().unwrap(), &Request::from_parts(head, body));
                let bytes = |body: Value| if body.is_null() { Bytes::new() } else { body.to_string().into() };
                hyper::Result::Ok(response.map(|body| Full::new(bytes(body))))
            }
        };
        let _task = AbortOnDropHandle::new(TOKIO.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections
                    .spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(serve.clone())));
            }
        }));
        Self { address, state, _task }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
