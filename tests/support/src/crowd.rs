//! Clients that exceed a listener's limits.

use std::{
    io::{ErrorKind, Write},
    net::{SocketAddr, TcpStream},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::wait;

pub fn allow_many_open_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Connections that send nothing.
pub struct Crowd(Vec<TcpStream>);

impl Crowd {
    /// Opens more than `limit` connections, and waits until the server has closed the oldest to make room.
    #[track_caller]
    pub fn beyond(limit: usize, server: SocketAddr) -> Self {
        allow_many_open_files();
        let crowd = Self((0..limit + 8).map(|_| TcpStream::connect(server).unwrap()).collect());
        crowd.0.iter().for_each(|caller| caller.set_nonblocking(true).unwrap());
        wait::until("the oldest to be closed", || crowd.0[..8].iter().all(is_closed));
        assert!(!crowd.0.last().is_some_and(is_closed), "the newest was closed too");
        crowd
    }

    #[track_caller]
    pub fn wait_until_hung_up_on(self) {
        wait::until("every silent caller to be closed", || self.0.iter().all(is_closed));
    }
}

fn is_closed(caller: &TcpStream) -> bool {
    !caller.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Sends `opening` and then bytes without end. The server must hang up before it has taken more than the
/// kernel's buffers hold, so it cannot have kept them.
#[track_caller]
pub fn assert_flood_is_cut_off(stream: &mut impl Write, opening: &[u8]) {
    const MOST_MEBIBYTES: usize = 64;
    let mebibyte = vec![b'x'; 1 << 20];
    let sent =
        stream.write_all(opening).and_then(|()| (0..MOST_MEBIBYTES).try_for_each(|_| stream.write_all(&mebibyte)));
    assert!(sent.is_err(), "it took {MOST_MEBIBYTES} MiB");
}
