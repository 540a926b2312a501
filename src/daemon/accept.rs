//! Accepts connections within limits, so that clients which connect and send nothing cannot lock out the others.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::Instant,
};

const EVICTION_RECHECK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Limits {
    /// Connections beyond this number are closed at once.
    pub connections: usize,
    /// How many connections may still hold their [`Unauthenticated`]. A new connection evicts the oldest of them.
    pub unauthenticated: usize,
    /// How long a connection is safe from that eviction. New connections wait in the kernel's queue meanwhile.
    pub grace: Duration,
}

/// Marks a connection that may be evicted. Drop it once the client has shown a right to keep its connection.
pub struct Unauthenticated {
    _held: Arc<()>,
}

struct Evictable {
    since: Instant,
    held: Weak<()>,
    task: AbortHandle,
}

/// Serves each connection on a task of its own. Dropping the future ends them all.
pub async fn accept<F>(
    listener: TcpListener,
    limits: Limits,
    mut serve: impl FnMut(TcpStream, SocketAddr, Unauthenticated) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let (mut connections, mut evictable) = (JoinSet::new(), VecDeque::new());
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                // Most likely out of file descriptors, which only waiting can fix.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        make_room(&mut evictable, limits).await;
        while connections.try_join_next().is_some() {}
        if connections.len() < limits.connections {
            let _ = stream.set_nodelay(true);
            let (peer, token) = (SocketAddr::new(peer.ip().to_canonical(), peer.port()), Arc::new(()));
            let held = Arc::downgrade(&token);
            let task = connections.spawn(serve(stream, peer, Unauthenticated { _held: token }));
            evictable.push_back(Evictable { since: Instant::now(), held, task });
        }
    }
}

async fn make_room(evictable: &mut VecDeque<Evictable>, limits: Limits) {
    while evictable.len() >= limits.unauthenticated {
        evictable.retain(|connection| connection.held.strong_count() > 0);
        if evictable.len() < limits.unauthenticated {
            return;
        }
        match evictable.pop_front_if(|oldest| oldest.since.elapsed() >= limits.grace) {
            Some(oldest) => oldest.task.abort(),
            None => tokio::time::sleep(EVICTION_RECHECK).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_util::task::AbortOnDropHandle;

    use super::*;

    const PASSWORD: u8 = 1;

    /// Echoes each byte. A client that sends the password is authenticated.
    async fn echo(limits: Limits) -> (SocketAddr, AbortOnDropHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = |mut stream: TcpStream, _, unauthenticated| async move {
            let mut unauthenticated = Some(unauthenticated);
            while let Ok(byte) = stream.read_u8().await {
                unauthenticated.take_if(|_| byte == PASSWORD);
                let _ = stream.write_u8(byte).await;
            }
        };
        (address, AbortOnDropHandle::new(tokio::spawn(accept(listener, limits, serve))))
    }

    async fn answers(stream: &mut TcpStream, byte: u8) -> bool {
        stream.write_u8(byte).await.is_ok() && stream.read_u8().await.is_ok()
    }

    async fn call(address: SocketAddr, byte: u8) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(address).await.unwrap();
        answers(&mut stream, byte).await.then_some(stream)
    }

    #[tokio::test]
    async fn only_the_oldest_unauthenticated_connection_is_evicted() {
        let grace = Duration::from_millis(100);
        let (address, _server) = echo(Limits { connections: 9, unauthenticated: 2, grace }).await;
        let (mut known, started) = (call(address, PASSWORD).await.unwrap(), Instant::now());
        let (mut oldest, mut younger) = (call(address, 0).await.unwrap(), call(address, 0).await.unwrap());
        assert!(call(address, 0).await.is_some());
        assert!(started.elapsed() >= grace);
        assert!(!answers(&mut oldest, 0).await);
        assert!(answers(&mut younger, 0).await && answers(&mut known, 0).await);
    }

    #[tokio::test]
    async fn connections_beyond_the_limit_are_closed() {
        let (address, _server) = echo(Limits { connections: 2, unauthenticated: 1, grace: Duration::ZERO }).await;
        let (mut first, _second) = (call(address, PASSWORD).await.unwrap(), call(address, PASSWORD).await.unwrap());
        assert!(call(address, PASSWORD).await.is_none());
        assert!(answers(&mut first, 0).await);
    }
}
