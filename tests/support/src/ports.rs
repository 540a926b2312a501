//! Loopback ports that no other test, in any process, will take.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::Mutex,
};

use tokio::net::TcpSocket;

static HELD: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// Binds without listening. A process that another thread spawns meanwhile holds a copy of the socket until it execs,
/// and a copy that listened would make the real server's bind fail.
fn is_free_for_tcp(address: SocketAddr) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).is_ok()
}

/// The port is below the ephemeral range, so it stays free while its server restarts.
pub fn reserve() -> SocketAddr {
    let folder = std::env::temp_dir().join(format!("moorline-ports-{}", rustix::process::getuid().as_raw()));
    std::fs::create_dir_all(&folder).unwrap();
    for port in 21_000..32_000 {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let lock = File::create(folder.join(port.to_string())).unwrap();
        if lock.try_lock().is_ok() && is_free_for_tcp(address) && UdpSocket::bind(address).is_ok() {
            HELD.lock().unwrap().push(lock);
            return address;
        }
    }
    panic!("no loopback port is free");
}
