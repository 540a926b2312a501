//! `moorline tunnel`, called as the API server calls it, and servers that stand for kubelets.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener},
    os::unix::net::UnixStream,
    path::PathBuf,
};

use super::{cluster::Cluster, control_plane::Login, operator::Operator, ports, process::Process, programs, wait};

/// Says its name, and then sends as fast as the caller reads. It ends with the test's process.
pub fn chatty_server(name: &'static str) -> SocketAddr {
    let listener = TcpListener::bind(ports::reserve()).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || while stream.write_all(format!("{name}\n").repeat(1000).as_bytes()).is_ok() {});
        }
    });
    address
}

pub struct Tunnel {
    socket: PathBuf,
    _process: Process,
}

impl Tunnel {
    pub fn start(cluster: &Cluster, operator: &Operator, login: Login, kubelet_ports: &[u16]) -> Self {
        let socket = cluster.plane.folder().join(format!("{}.socket", fastrand::u32(..)));
        let mut command = programs::moorline();
        command.arg("tunnel").arg("--socket").arg(&socket).arg(format!("--hub={}", operator.hub));
        command.arg("--kubeconfig").arg(cluster.plane.kubeconfig(&cluster.plane.url(), login));
        command.args(kubelet_ports.iter().map(|port| format!("--kubelet-port={port}")));
        let process = Process::start("tunnel", cluster.plane.folder(), &mut command);
        process.wait_for_log("serving the API server");
        Self { socket, _process: process }
    }

    /// The error is the status line.
    pub fn connect(&self, host: &str, port: u16) -> Result<BufReader<UnixStream>, String> {
        let mut stream = BufReader::new(UnixStream::connect(&self.socket).unwrap());
        write!(stream.get_mut(), "CONNECT {host}:{port} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
        let mut lines = stream.by_ref().lines().map(Result::unwrap);
        let (status, _) = (lines.next().unwrap(), lines.find(String::is_empty));
        if status.contains(" 200 ") { Ok(stream) } else { Err(status) }
    }

    /// The name of the server that answers, or else the status line.
    pub fn who(&self, host: &str, port: u16) -> String {
        self.connect(host, port).map_or_else(|status| status, |stream| stream.lines().next().unwrap().unwrap())
    }

    #[track_caller]
    pub fn wait_for(&self, host: &str, port: u16, expected: &str) {
        wait::until_ok(&format!("{expected:?} from {host}"), || {
            let who = self.who(host, port);
            if who.contains(expected) { Ok(()) } else { Err(who) }
        });
    }
}
