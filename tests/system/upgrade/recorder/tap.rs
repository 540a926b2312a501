//! Stands between the test's node and the test's hub, and keeps the frames that pass.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use support::{
    TOKIO,
    cluster::{Cluster, NAMESPACE},
    ports,
    recording::{
        NODE,
        frames::{self, Frame, Sender},
    },
    wait,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};
use tokio_util::task::AbortOnDropHandle;

type Session = Vec<(Sender, Frame)>;

pub struct Tap {
    pub address: SocketAddr,
    sessions: Arc<Mutex<Vec<Session>>>,
    _task: AbortOnDropHandle<()>,
}

impl Tap {
    pub fn to(cluster: &Cluster, hub: SocketAddr) -> Self {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/secrets/moorline-hub-ca");
        let secret = wait::until_ok("the hub's CA", || cluster.request("GET", &path, &serde_json::Value::Null));
        let credential = cluster.plane.authority.client(&format!("system:node:{NODE}"), "system:nodes");
        let (address, sessions) = (ports::reserve(), Arc::<Mutex<Vec<Session>>>::default());
        let (listener, kept) = (TOKIO.block_on(TcpListener::bind(address)).unwrap(), sessions.clone());
        let task = TOKIO.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(node) = frames::acceptor(&secret).accept(socket).await else { continue };
                let Ok(hub) = frames::dial(hub, &secret, &credential).await else { continue };
                kept.lock().unwrap().push(Session::new());
                let ((from_node, to_node), (from_hub, to_hub)) = (tokio::io::split(node), tokio::io::split(hub));
                tokio::select! {
                    _ = relay(Sender::Node, from_node, to_hub, &kept) => {}
                    _ = relay(Sender::Hub, from_hub, to_node, &kept) => {}
                }
            }
        });
        Self { address, sessions, _task: AbortOnDropHandle::new(task) }
    }

    pub fn last_session(&self) -> Session {
        self.sessions.lock().unwrap().last().cloned().unwrap_or_default()
    }
}

async fn relay(
    sender: Sender,
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    sessions: &Mutex<Vec<Session>>,
) -> io::Result<()> {
    loop {
        let frame = Frame::read(&mut from).await?;
        sessions.lock().unwrap().last_mut().unwrap().push((sender, frame.clone()));
        frame.write(&mut to).await?;
    }
}
