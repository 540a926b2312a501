//! A pod: a network namespace that the real CNI plugins plug in, and the traffic that it sends.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream, UdpSocket},
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use ipnet::IpNet;
use serde_json::{Value, json};
use support::{cluster::text, programs, wait};

use super::agent::Disk;
use crate::lab::{Lab, Machine, Namespace, SECRET, output_of};

const PATIENCE: Duration = Duration::from_secs(20);

pub struct Pod {
    namespace: Namespace,
    pub addresses: Vec<IpAddr>,
}

impl Deref for Pod {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Pod {
    /// Uses the first CNI configuration on the disk, as a container runtime would.
    #[track_caller]
    pub fn plug_in(lab: &Lab, machine: &Machine, disk: &Disk) -> Self {
        Self::plug_in_with(lab, machine, disk, &json!({}))
    }

    /// `capabilities` are what a runtime passes to the plugins that ask, such as `portMappings`.
    #[track_caller]
    pub fn plug_in_with(lab: &Lab, machine: &Machine, disk: &Disk, capabilities: &Value) -> Self {
        static PLUGGED: AtomicU32 = AtomicU32::new(0);
        let namespace = lab.namespace(&format!("pod{}-{}", PLUGGED.fetch_add(1, Ordering::Relaxed), machine.name));
        // The plugins keep their leases in /var/lib, which must be this machine's own.
        let var_lib = disk.root.join("var-lib");
        std::fs::create_dir_all(&var_lib).unwrap();
        let mut command = machine.command("unshare");
        command.args(["--mount", "sh", "-c", r#"mount --bind "$0" /var/lib && exec "$@""#]).arg(var_lib);
        command.arg(programs::find("cnitool").unwrap()).args(["add", "cbr0"]).arg(namespace.path());
        command.env("NETCONFPATH", &disk.cni_conf_dir).env("CNI_PATH", &disk.cni_bin_dir);
        command.env("CAP_ARGS", capabilities.to_string());
        let result: Value = serde_json::from_str(&output_of(&mut command).unwrap()).unwrap();
        let addresses = result["ips"].as_array().unwrap().iter();
        Self {
            namespace,
            addresses: addresses.map(|ip| text(&ip["address"]).parse::<IpNet>().unwrap().addr()).collect(),
        }
    }

    pub fn mtu(&self) -> u64 {
        serde_json::from_str::<Value>(&self.run("ip -json link show eth0")).unwrap()[0]["mtu"].as_u64().unwrap()
    }

    /// Pairs of its own address and the other's, for each family that they share.
    fn pairs(&self, other: &Self) -> Vec<(IpAddr, IpAddr)> {
        let match_for = |own: &IpAddr| other.addresses.iter().find(|theirs| theirs.is_ipv4() == own.is_ipv4());
        let pairs: Vec<_> = self.addresses.iter().filter_map(|own| Some((*own, *match_for(own)?))).collect();
        assert!(!pairs.is_empty(), "{} and {} share no family", self.name, other.name);
        pairs
    }

    /// Waits for a full-size ping that may not be fragmented, and then sends bulk TCP, which must arrive from the
    /// pod's own address. Does both in each family.
    #[track_caller]
    pub fn assert_reaches(&self, other: &Self) {
        for (own, theirs) in self.pairs(other) {
            let size = self.mtu().min(other.mtu()) - if own.is_ipv4() { 28 } else { 48 };
            let ping = format!("ping -n -c 1 -W 1 -M do -s {size} {theirs}");
            wait::until_ok(&format!("{ping} in {}", self.name), || self.try_run(&ping));
            // A direct route is added a moment before the firewall stops masquerading the traffic that takes it.
            let mut connection = wait::until_ok(&format!("a connection from {own}"), || {
                let connection = Connection::open(self, other, theirs);
                if connection.source() == own { Ok(connection) } else { Err(connection.source()) }
            });
            connection.assert_carries_bulk();
        }
    }

    /// Whether a datagram with [`SECRET`] arrives within a second, in any family.
    pub fn gets_through_to(&self, other: &Self) -> bool {
        let arrives = |(own, theirs): &(IpAddr, IpAddr)| {
            let bind = |pod: &Self, address| wait::until_ok("a socket", || pod.enter(|| UdpSocket::bind((address, 0))));
            let (from, to) = (bind(self, *own), bind(other, *theirs));
            to.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            from.send_to(SECRET, to.local_addr().unwrap()).is_ok() && to.recv(&mut [0; 16]).is_ok()
        };
        self.pairs(other).iter().filter(|pair| arrives(pair)).count() > 0
    }

    /// Keeps sending to `other`, in each family, until the stream is finished.
    pub fn stream_to(&self, other: &Self) -> Stream {
        let bind = |pod: &Self, address| pod.enter(|| UdpSocket::bind((address, 0))).unwrap();
        let sockets: Vec<_> =
            self.pairs(other).into_iter().map(|(own, theirs)| (bind(self, own), bind(other, theirs))).collect();
        let finished = Arc::new(AtomicBool::new(false));
        let is_finished = finished.clone();
        let sender = thread::spawn(move || {
            for number in 0_u32.. {
                let is_last = is_finished.load(Ordering::Relaxed);
                for (from, to) in &sockets {
                    to.set_read_timeout(Some(PATIENCE)).unwrap();
                    from.send_to(b"pulse", to.local_addr().unwrap()).unwrap();
                    assert!(to.recv(&mut [0; 8]).is_ok(), "datagram {number} to {to:?} was lost");
                }
                if is_last {
                    return;
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
        Stream { finished, sender }
    }
}

pub struct Stream {
    finished: Arc<AtomicBool>,
    sender: JoinHandle<()>,
}

impl Stream {
    #[track_caller]
    pub fn assert_nothing_was_lost(self) {
        self.finished.store(true, Ordering::Relaxed);
        assert!(self.sender.join().is_ok(), "a packet was lost");
    }
}

/// Both ends of a TCP connection.
pub struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    #[track_caller]
    pub fn open(from: &Namespace, to: &Namespace, address: IpAddr) -> Self {
        // A new IPv6 address cannot be bound for a moment.
        let listener = wait::until_ok("a listener", || to.enter(|| TcpListener::bind((address, 0))));
        let client = from.enter(|| TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE));
        let client = client.unwrap_or_else(|error| panic!("{} cannot connect to {address}: {error}", from.name));
        Self { client, server: listener.accept().unwrap().0 }
    }

    /// The client's address, as the server sees it.
    pub fn source(&self) -> IpAddr {
        self.server.peer_addr().unwrap().ip()
    }

    #[track_caller]
    pub fn assert_carries_bulk(&mut self) {
        let sent: Vec<u8> = SECRET.iter().copied().chain(0..235).cycle().take(300_000).collect();
        let mut received = vec![0; sent.len()];
        self.client.set_write_timeout(Some(PATIENCE)).unwrap();
        self.server.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| self.client.write_all(&sent).unwrap());
            self.server.read_exact(&mut received).unwrap();
        });
        assert!(received == sent);
    }
}
