//! A TCP relay on loopback that can be cut, to stand for an uplink.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::{TOKIO, ports};

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Up,
    /// Every connection is closed.
    Cut,
    /// Connections stay open and carry nothing.
    Silent,
}

pub struct Link {
    pub address: SocketAddr,
    state: watch::Sender<State>,
    carried: Arc<AtomicU64>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub fn to(server: SocketAddr) -> Self {
        let address = ports::reserve();
        let listener = TOKIO.block_on(TcpListener::bind(address)).unwrap();
        let (state, carried) = (watch::Sender::new(State::Up), Arc::<AtomicU64>::default());
        let (states, count) = (state.subscribe(), carried.clone());
        let task = TOKIO.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server, states.clone(), count.clone()));
            }
        });
        Self { address, state, carried, _task: AbortOnDropHandle::new(task) }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn set(&self, state: State) {
        self.state.send_replace(state);
    }

    /// The sum of both directions.
    pub fn bytes_carried(&self) -> u64 {
        self.carried.load(Ordering::Relaxed)
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, state: watch::Receiver<State>, carried: Arc<AtomicU64>) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let mut cut = state.clone();
    tokio::select! {
        biased;
        _ = cut.wait_for(|state| *state == State::Cut) => {}
        _ = pump(from_client, to_server, state.clone(), &carried) => {}
        _ = pump(from_server, to_client, state.clone(), &carried) => {}
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<State>,
    carried: &AtomicU64,
) -> Option<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        state.wait_for(|state| *state == State::Up).await.ok()?;
        let length = read.ok().filter(|length| *length > 0)?;
        carried.fetch_add(length as u64, Ordering::Relaxed);
        to.write_all(&buffer[..length]).await.ok()?;
    }
}
