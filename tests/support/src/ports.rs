//! Loopback ports that no other test, in any process, will take.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    sync::Mutex,
};

static HELD: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// It lies below the ephemeral range, so it stays free while its server restarts.
pub fn reserve() -> SocketAddr {
    let folder = std::env::temp_dir().join(format!("moorline-ports-{}", rustix::process::getuid().as_raw()));
    std::fs::create_dir_all(&folder).unwrap();
    for port in 21_000..32_000 {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let lock = File::create(folder.join(port.to_string())).unwrap();
        if lock.try_lock().is_ok() && TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok() {
            HELD.lock().unwrap().push(lock);
            return address;
        }
    }
    panic!("no loopback port is free");
}
