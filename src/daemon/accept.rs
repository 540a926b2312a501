//! Takes a listener's connections within limits, so that callers who say nothing cannot shut out the others.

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

const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Limits {
    /// Those beyond are closed at once.
    pub connections: usize,
    /// Of those, how many may hold their [`Stranger`]. A newcomer takes the place of the oldest.
    pub strangers: usize,
    /// How long a stranger is safe from that. Newcomers wait in the kernel's queue meanwhile.
    pub grace: Duration,
}

/// Drop it once the caller has shown a right to keep its connection.
pub struct Stranger {
    _held: Arc<()>,
}

struct Place {
    since: Instant,
    held: Weak<()>,
    task: AbortHandle,
}

/// Serves each connection on a task of its own. Dropping the future ends them all.
pub async fn accept<F>(
    listener: TcpListener,
    limits: Limits,
    mut serve: impl FnMut(TcpStream, SocketAddr, Stranger) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let (mut connections, mut strangers) = (JoinSet::new(), VecDeque::new());
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                // Most likely out of file descriptors, which only time mends.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        make_room(&mut strangers, limits).await;
        while connections.try_join_next().is_some() {}
        if connections.len() < limits.connections {
            let _ = stream.set_nodelay(true);
            let (peer, token) = (SocketAddr::new(peer.ip().to_canonical(), peer.port()), Arc::new(()));
            let held = Arc::downgrade(&token);
            let task = connections.spawn(serve(stream, peer, Stranger { _held: token }));
            strangers.push_back(Place { since: Instant::now(), held, task });
        }
    }
}

async fn make_room(strangers: &mut VecDeque<Place>, limits: Limits) {
    while strangers.len() >= limits.strangers {
        strangers.retain(|place| place.held.strong_count() > 0);
        if strangers.len() < limits.strangers {
            return;
        }
        match strangers.pop_front_if(|oldest| oldest.since.elapsed() >= limits.grace) {
            Some(oldest) => oldest.task.abort(),
            None => tokio::time::sleep(LOOK_FOR_ROOM_EVERY).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_util::task::AbortOnDropHandle;

    use super::*;

    const PASSWORD: u8 = 1;

    /// Echoes each byte. A caller that sends the password is no stranger.
    async fn echo(limits: Limits) -> (SocketAddr, AbortOnDropHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = |mut stream: TcpStream, _, stranger| async move {
            let mut stranger = Some(stranger);
            while let Ok(byte) = stream.read_u8().await {
                stranger.take_if(|_| byte == PASSWORD);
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
    async fn a_newcomer_displaces_the_oldest_stranger_after_its_grace_and_never_a_known_caller() {
        let grace = Duration::from_millis(100);
        let (address, _server) = echo(Limits { connections: 9, strangers: 2, grace }).await;
        let (mut known, started) = (call(address, PASSWORD).await.unwrap(), Instant::now());
        let (mut oldest, mut younger) = (call(address, 0).await.unwrap(), call(address, 0).await.unwrap());
        assert!(call(address, 0).await.is_some());
        assert!(started.elapsed() >= grace);
        assert!(!answers(&mut oldest, 0).await);
        assert!(answers(&mut younger, 0).await && answers(&mut known, 0).await);
    }

    #[tokio::test]
    async fn connections_beyond_the_limit_are_closed() {
        let (address, _server) = echo(Limits { connections: 2, strangers: 1, grace: Duration::ZERO }).await;
        let (mut first, _second) = (call(address, PASSWORD).await.unwrap(), call(address, PASSWORD).await.unwrap());
        assert!(call(address, PASSWORD).await.is_none());
        assert!(answers(&mut first, 0).await);
    }
}
