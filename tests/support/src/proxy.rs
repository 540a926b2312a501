//! Real proxies on loopback, each of which asks for a password.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use super::{ports, process::Process, programs, wait};

/// A name of 127.0.0.1 that is not taken for loopback, for which no proxy from the environment would be used.
pub const PROXIED_LOOPBACK: &str = "127.1";

pub struct Proxy {
    pub process: Process,
    /// Includes the user and the password.
    pub url: String,
}

impl Proxy {
    pub fn http(folder: &Path) -> Self {
        let (address, file) = (ports::reserve(), folder.join("tinyproxy.conf"));
        let config = format!("Listen 127.0.0.1\nPort {}\nTimeout 600\nBasicAuth moorline hunter2\n", address.port());
        fs::write(&file, config).unwrap();
        Self::start("http", address, folder, programs::command("tinyproxy").arg("-d").arg("-c").arg(file))
    }

    pub fn socks(folder: &Path) -> Self {
        let address = ports::reserve();
        let arguments = ["-i", "127.0.0.1", "-p", &address.port().to_string(), "-u", "moorline", "-P", "hunter2"];
        Self::start("socks5", address, folder, programs::command("microsocks").args(arguments))
    }

    fn start(scheme: &str, address: SocketAddr, folder: &Path, command: &mut Command) -> Self {
        let process = Process::start("proxy", folder, command);
        wait::until_ok("the proxy", || TcpStream::connect(address));
        Self { process, url: format!("{scheme}://moorline:hunter2@{address}") }
    }

    /// Whether the proxy was asked for a connection to this server's port.
    pub fn has_carried(&self, server: SocketAddr) -> bool {
        self.process.log().contains(&format!(":{}", server.port()))
    }
}
