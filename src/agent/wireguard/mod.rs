//! WireGuard in user space, with NAT traversal and relays.
//!
//! ```text
//! pods ──▶ moorline.wg ──▶ io ──▶ engine ──▶ tunnel (gotatun) ──▶ the best proven path:  the LAN, direct,
//!                                   │                                                     a node's relay, the hub's
//!                                   └──▶ paths ──▶ probes, on the same UDP socket
//! ```
//!
//! This file is the host controller's side: it starts and configures the thread in [`io`]. The routes into the device
//! are the business of the backend in `agent::backend::wireguard`.

pub mod datagram;
mod directory;
mod engine;
mod io;
mod key;
mod metrics;
mod nat;
pub mod parts;
mod paths;
mod peer_addresses;
pub mod probe;
mod tunnel;

use std::{
    fs::File,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

pub use engine::Findings;
use engine::LocalNode;
use io::{
    Command, Configuration, PacketLoop,
    hub::{HubClient, HubSettings, PROXY_FILE},
};
use metrics::WireguardMetrics;
use parking_lot::Mutex;
use peer_addresses::PeerAddresses;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    backend::Datapath,
    desired::{NodeConfig, PeerChanges, Peers, WireguardConfig},
    error::HostError,
    netlink::snapshot::Snapshot,
};
use crate::{
    daemon::{listen::ListenAddress, metrics::Metrics},
    util::dialer::Dialer,
    wellknown::{
        agent_report::WireguardSupport,
        path_report::PathReport,
        wireguard::{BackendData, MAX_ADDRESSES, PrivateKey, PublicKey, TUN_DEVICE},
    },
};

pub const DEVICE: &str = "moorline.wg";
/// IPv6 needs it. A path that is narrower still gets its packets in parts.
pub const MIN_POD_MTU: u32 = 1280;
/// Keeps a relay with thousands of clients from writing their addresses without pause.
const SAVE_DELAY_PER_ADDRESS: Duration = Duration::from_millis(20);

/// The files that the backend keeps in the state folder.
pub fn state_files(state_dir: &Path) -> [PathBuf; 2] {
    [key::path(state_dir), peer_addresses::path(state_dir)]
}

pub fn support() -> WireguardSupport {
    match File::options().read(true).write(true).open(TUN_DEVICE) {
        Ok(_) => WireguardSupport::Available,
        Err(_) => WireguardSupport::NoTunDevice,
    }
}

/// Leads to the engine's thread, while there is one.
#[derive(Clone, Default)]
pub struct EngineHandle(Arc<Mutex<Option<mpsc::UnboundedSender<Command>>>>);

impl EngineHandle {
    fn send(&self, command: Command) {
        if let Some(commands) = &*self.0.lock() {
            let _ = commands.send(command);
        }
    }

    pub async fn report(&self) -> PathReport {
        let (sender, answer) = oneshot::channel();
        self.send(Command::Report(sender));
        let not_running = "WireGuard does not run on it. The condition Connected of its SubnetLease says why.";
        answer.await.unwrap_or_else(|_| PathReport { nat: not_running.into(), ..PathReport::default() })
    }
}

pub struct Wireguard {
    node: Arc<str>,
    state_dir: PathBuf,
    dialer: Dialer,
    metrics: WireguardMetrics,
    handle: EngineHandle,
    running: Option<Running>,
}

struct Running {
    key: PublicKey,
    port: u16,
    thread: JoinHandle<()>,
    findings: watch::Receiver<Findings>,
    peer_addresses: watch::Receiver<PeerAddresses>,
    save_after: Instant,
    /// The addresses of the uplinks.
    addresses: Vec<IpAddr>,
}

impl Wireguard {
    pub fn new(node: Arc<str>, state_dir: &Path, dialer: Dialer, registry: &Metrics, handle: EngineHandle) -> Self {
        Self {
            node,
            state_dir: state_dir.into(),
            dialer,
            metrics: WireguardMetrics::new(registry),
            handle,
            running: None,
        }
    }

    /// Starts, restarts or stops the engine. Unless this returns `Ok(false)`, the device may be newer than `snapshot`.
    pub fn ensure_engine(
        &mut self,
        config: Option<&WireguardConfig>,
        snapshot: &Snapshot,
        findings: &Findings,
    ) -> Result<bool, HostError> {
        let Some(config) = config else {
            self.stop();
            return Ok(false);
        };
        // If the key cannot be read or replaced, a running engine carries on with the old one.
        let key = key::ensure(&key::path(&self.state_dir), &self.node, config.rotation.as_deref())?;
        let is_current = |running: &Running| (running.key, running.port) == (key.public, config.port);
        if self.running.as_ref().is_some_and(|running| is_current(running) && !running.thread.is_finished())
            && snapshot.link_named(DEVICE).is_some()
        {
            return Ok(false);
        }
        self.stop();
        self.running = Some(self.start(key, config.port, findings.clone())?);
        Ok(true)
    }

    fn start(&self, key: PrivateKey, port: u16, findings: Findings) -> Result<Running, HostError> {
        let socket = ListenAddress::Everywhere(port).udp("--wireguard-port").map_err(|error| {
            let remedy = "stop what uses that port, such as the device flannel-wg, or set spec.network.wireguard.port";
            HostError::kernel_with_remedy(&format!("listen on UDP port {port}"), &error.cause, remedy)
        })?;
        // The device comes last. Attaching to it causes a link event, which would retry a failure without pause.
        let device = io::tun::open().map_err(|error| {
            let remedy = format!(
                "load the kernel module tun, let the agent's container open {TUN_DEVICE}, and remove any other device \
                 of that name"
            );
            HostError::kernel_with_remedy(&format!("open the device {DEVICE}"), &error, &remedy)
        })?;
        let (address_sender, peer_addresses) = watch::channel(peer_addresses::load(&self.state_dir));
        let ((command_sender, commands), (findings_sender, findings)) =
            (mpsc::unbounded_channel(), watch::channel(findings));
        let public_key = key.public;
        let hub_client = HubClient { key, dialer: self.dialer.clone(), proxy_file: self.state_dir.join(PROXY_FILE) };
        let packet_loop = PacketLoop {
            device,
            socket,
            hub_client,
            commands,
            findings: findings_sender,
            peer_addresses: address_sender,
            metrics: self.metrics.clone(),
        };
        let thread = std::thread::Builder::new().name("wireguard".into()).spawn(|| {
            if let Err(error) = packet_loop.run() {
                tracing::warn!(%error, "WireGuard has stopped, and will be started again");
            }
        });
        let thread = thread.map_err(|error| HostError::kernel("start WireGuard's thread", &error))?;
        *self.handle.0.lock() = Some(command_sender);
        Ok(Running {
            key: public_key,
            port,
            thread,
            findings,
            peer_addresses,
            save_after: Instant::now(),
            addresses: Vec::new(),
        })
    }

    /// Returns once the device and the port are free.
    fn stop(&mut self) {
        if let Some(running) = self.running.take() {
            self.handle.send(Command::Stop);
            *self.handle.0.lock() = None;
            let _ = running.thread.join();
            self.metrics.clear();
        }
    }

    /// Whether [`Self::ensure_engine`] has something to repair that causes no netlink event.
    pub fn needs_repair(&self) -> bool {
        self.running
            .as_ref()
            .is_some_and(|running| running.thread.is_finished() || !key::path(&self.state_dir).exists())
    }

    pub fn configure(&mut self, config: &NodeConfig, datapaths: &[Datapath], snapshot: &Snapshot, peers: &Peers) {
        let (Some(running), Some(wireguard)) = (&mut self.running, &config.wireguard) else { return };
        let uplinks =
            datapaths.iter().flat_map(|datapath| [&datapath.uplink].into_iter().chain(&datapath.other_uplink));
        let mut links: Vec<_> = uplinks.map(|uplink| (uplink.address, uplink.index)).collect();
        links.sort_unstable();
        links.dedup();
        running.addresses = links.iter().map(|(address, _)| *address).collect();
        let is_uplink = |index: u32| links.iter().any(|(_, uplink)| *uplink == index);
        let local = LocalNode {
            subnets: config.subnets.clone(),
            addresses: running.addresses.clone(),
            on_link: snapshot.connected.iter().filter(|(_, link)| is_uplink(*link)).map(|(range, _)| *range).collect(),
            port: wireguard.port,
            pod_mtu: datapaths.first().map_or(MIN_POD_MTU, |datapath| datapath.uplink.pod_mtu) as usize,
            relay: wireguard.relay,
            direct_routing: wireguard.direct_routing,
        };
        let uplink_mtu = snapshot.links.iter().filter(|link| is_uplink(link.index)).map(|link| link.mtu).min();
        let urls = wireguard.hub_urls.iter().filter(|_| wireguard.relay).filter_map(|url| url.parse().ok());
        let hub = HubSettings { urls: urls.collect(), authorities: wireguard.hub_authorities.clone() };
        let configuration =
            Configuration { local, uplink_mtu: uplink_mtu.unwrap_or(0) as usize, hub, peers: peers.clone() };
        self.handle.send(Command::Configure(configuration.into()));
    }

    pub fn update_peers(&self, changes: &PeerChanges) {
        if self.running.is_some() {
            self.handle.send(Command::UpdatePeers(changes.clone()));
        }
    }

    pub fn save_peer_addresses(&mut self) {
        let Some(running) = self.running.as_mut().filter(|running| running.save_after <= Instant::now()) else {
            return;
        };
        if running.peer_addresses.has_changed().unwrap_or(false) {
            let addresses = running.peer_addresses.borrow_and_update().clone();
            running.save_after = Instant::now() + SAVE_DELAY_PER_ADDRESS * addresses.len() as u32;
            // The state file is in the same folder, and its errors are reported.
            let _ = peer_addresses::save(&self.state_dir, &addresses);
        }
    }

    pub fn findings(&self) -> Option<Findings> {
        self.running.as_ref().map(|running| running.findings.borrow().clone())
    }

    /// What peers must know of this node. `None` while the engine does not run, or the node has no address.
    pub fn announcement(&self, config: &NodeConfig, findings: &Findings) -> Option<BackendData> {
        let running = self.running.as_ref().filter(|running| !running.addresses.is_empty())?;
        let external = config.public_addresses.iter().chain(&config.external_addresses).copied();
        let external = external.filter(|address| !running.addresses.contains(address));
        Some(BackendData {
            public_key: running.key,
            port: running.port,
            version: datagram::VERSION,
            addresses: running.addresses[..].into(),
            external_addresses: external.take(MAX_ADDRESSES.saturating_sub(running.addresses.len())).collect(),
            reachable: findings.is_reachable && findings.addresses == running.addresses,
        })
    }
}
