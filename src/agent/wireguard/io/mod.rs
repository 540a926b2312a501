//! The thread that moves packets between the TUN device, the UDP socket, the hub and the [`Engine`].
//!
//! One thread does all of it. It needs no locks, keeps packets in order, and leaves the other cores to the pods.

pub mod hub;
pub mod tun;
mod udp;

use std::{
    cell::RefCell,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use hub::{HubClient, HubSettings};
use rustix::io::Errno;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::MissedTickBehavior,
};
use tun_rs::{AsyncDevice, SyncDevice};

use super::{
    engine::{Engine, Findings, LocalNode, Output, UdpTarget},
    metrics::WireguardMetrics,
    peer_addresses::PeerAddresses,
};
use crate::{
    agent::desired::{PeerChanges, Peers},
    relay::{outbox::Outbox, protocol::Frame},
    wellknown::{path_report::PathReport, wireguard::NodeId},
};

/// After this many reads from one side, the other side and the timers get their turn.
const TUN_READS_PER_TURN: usize = 64;
const TUN_BYTES_PER_TURN: usize = 256 << 10;
const TICKS_PER_GAUGE_UPDATE: u64 = 5;
const SEGMENTATION_RETRY: Duration = Duration::from_secs(60);
/// An IPv6 header and a UDP header.
const UDP_OVERHEAD: usize = 48;

pub enum Command {
    Configure(Box<Configuration>),
    UpdatePeers(PeerChanges),
    Report(oneshot::Sender<PathReport>),
    Stop,
}

pub struct Configuration {
    pub local: LocalNode,
    pub uplink_mtu: usize,
    pub hub: HubSettings,
    pub peers: Peers,
}

pub struct Sockets {
    udp: udp::Sender,
    tun: tun::Writer,
    hub: Option<Arc<Outbox>>,
    has_sent_to_hub: bool,
    pod_mtu: usize,
}

impl Output for Sockets {
    fn send_udp(&mut self, target: UdpTarget, pieces: &[&[u8]]) {
        self.udp.push(target, pieces);
    }

    fn send_to_hub(&mut self, from: NodeId, to: NodeId, packet: &[u8]) {
        if let Some(outbox) = &self.hub {
            outbox.push(Frame::Packet { from, to, packet });
            self.has_sent_to_hub = true;
        }
    }

    fn deliver(&mut self, packet: &[u8]) {
        self.tun.push(packet);
    }
}

/// Runs one batch of work on the engine, and then sends what that has produced.
fn with_engine<T>(engine: &RefCell<Engine<Sockets>>, work: impl FnOnce(&mut Engine<Sockets>) -> T) -> T {
    let mut engine = engine.borrow_mut();
    engine.set_time(Instant::now());
    let result = work(&mut engine);
    engine.output.udp.flush();
    engine.output.tun.flush();
    result
}

pub struct PacketLoop {
    pub device: SyncDevice,
    pub socket: std::net::UdpSocket,
    pub hub_client: HubClient,
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub findings: watch::Sender<Findings>,
    pub peer_addresses: watch::Sender<PeerAddresses>,
    pub metrics: WireguardMetrics,
}

impl PacketLoop {
    /// Blocks the thread until it is told to stop, or the device fails.
    pub fn run(self) -> io::Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            let result = runtime.block_on(self.run_loops());
            // A lookup of the hub's name that hangs must not hold up the next engine.
            runtime.shutdown_background();
            result
        })
    }

    async fn run_loops(self) -> io::Result<()> {
        let Self { device, socket, hub_client, mut commands, findings, peer_addresses, metrics } = self;
        let (device, (udp, receiver)) = (Arc::new(AsyncDevice::new(device)?), udp::prepare(socket)?);
        let sockets =
            Sockets { udp, tun: tun::Writer::new(device.clone()), hub: None, has_sent_to_hub: false, pod_mtu: 0 };
        let saved = (findings.borrow().clone(), peer_addresses.borrow().clone());
        let engine = RefCell::new(Engine::new(hub_client.key.clone(), saved, sockets, metrics, Instant::now()));
        let (hub_settings, hub_changes) = watch::channel(HubSettings::default());
        let mut obey = async || {
            let command = commands.recv().await.filter(|command| !matches!(command, Command::Stop))?;
            with_engine(&engine, |engine| apply(engine, command, &hub_settings));
            Some(())
        };
        // Packets stay in the kernel's queues until the peers are known.
        while engine.borrow().output.pod_mtu == 0 {
            let Some(()) = obey().await else { return Ok(()) };
        }
        tokio::select! {
            biased;
            result = read_socket(&engine, receiver) => result,
            result = read_device(&engine, device) => result,
            never = hub_client.run(&engine, hub_changes) => match never {},
            () = tick(&engine, &findings, &peer_addresses) => Ok(()),
            () = async { while obey().await.is_some() {} } => Ok(()),
        }
    }
}

fn apply(engine: &mut Engine<Sockets>, command: Command, hub_settings: &watch::Sender<HubSettings>) {
    match command {
        Command::Configure(configuration) => {
            let Configuration { local, uplink_mtu, hub, peers } = *configuration;
            engine.output.udp.max_segment_bytes = uplink_mtu.saturating_sub(UDP_OVERHEAD);
            engine.output.pod_mtu = local.pod_mtu;
            engine.configure(local, &peers);
            hub_settings.send_if_modified(|current| std::mem::replace(current, hub) != *current);
        }
        Command::UpdatePeers(changes) => changes.iter().for_each(|(name, peer)| engine.set_peer(name, peer.as_ref())),
        Command::Report(answer) => _ = answer.send(engine.report()),
        Command::Stop => {}
    }
}

async fn read_socket(engine: &RefCell<Engine<Sockets>>, mut receiver: udp::Receiver) -> io::Result<()> {
    loop {
        receiver.socket.readable().await?;
        let receive =
            |engine: &mut Engine<_>| receiver.receive(|remote, local, bytes| engine.receive_udp(remote, local, bytes));
        end_turn(with_engine(engine, receive)).await;
    }
}

async fn read_device(engine: &RefCell<Engine<Sockets>>, device: Arc<AsyncDevice>) -> io::Result<()> {
    let mut reader = tun::Reader::new(device.clone());
    loop {
        device.readable().await?;
        end_turn(with_engine(engine, |engine| send_some(engine, &mut reader))?).await;
    }
}

/// Keeps a side that is always ready from starving the others.
async fn end_turn(has_more: bool) {
    if has_more { tokio::task::yield_now().await } else { tokio::task::consume_budget().await }
}

/// Returns whether more packets may wait in the device.
fn send_some(engine: &mut Engine<Sockets>, reader: &mut tun::Reader) -> io::Result<bool> {
    let mut bytes = 0;
    for _ in 0..TUN_READS_PER_TURN {
        match reader.read(engine.output.pod_mtu) {
            Ok(packets) => {
                bytes += packets.len() * engine.output.pod_mtu;
                engine.send_packets(packets);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::BADFD) => return Err(error),
            // The packet could not be cut into segments, and is lost.
            Err(error) => tracing::trace!(%error, "dropped a packet"),
        }
        if bytes >= TUN_BYTES_PER_TURN {
            break;
        }
    }
    Ok(true)
}

async fn tick(
    engine: &RefCell<Engine<Sockets>>,
    findings: &watch::Sender<Findings>,
    peer_addresses: &watch::Sender<PeerAddresses>,
) {
    let mut ticks = tokio::time::interval(Engine::<Sockets>::TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut segmentation_retried = Instant::now();
    for number in 0_u64.. {
        ticks.tick().await;
        with_engine(engine, |engine| {
            engine.tick();
            if number.is_multiple_of(TICKS_PER_GAUGE_UPDATE) {
                engine.update_gauges();
            }
            if *findings.borrow() != *engine.findings() {
                findings.send_replace(engine.findings().clone());
            }
            if *peer_addresses.borrow() != *engine.peer_addresses() {
                peer_addresses.send_replace(engine.peer_addresses().clone());
            }
            if segmentation_retried.elapsed() >= SEGMENTATION_RETRY {
                segmentation_retried = Instant::now();
                engine.output.udp.retry_segmentation();
            }
        });
    }
}
