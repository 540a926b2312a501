//! What the two controllers send each other. Unread messages are merged or replaced, so they never pile up.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{
    agent::{
        desired::{NodeConfig, Peer, PeerChanges, TunnelMacs},
        error::HostError,
        family::Family,
        probe::{ProbeResults, plan::ProbePlan},
        wireguard::EngineHandle,
    },
    wellknown::agent_report::AgentReport,
};

/// The host controller's ends of the channels.
pub struct HostChannels {
    pub updates: Arc<UpdateChannel>,
    pub status: watch::Sender<Option<HostStatus>>,
    pub probe_plan: watch::Sender<Option<ProbePlan>>,
}

/// The node controller's ends of the channels.
pub struct NodeChannels {
    pub updates: Arc<UpdateChannel>,
    pub status: watch::Receiver<Option<HostStatus>>,
    pub probe_results: watch::Receiver<Option<ProbeResults>>,
    pub engine: EngineHandle,
}

pub fn new(
    probe_plan: watch::Sender<Option<ProbePlan>>,
    probe_results: watch::Receiver<Option<ProbeResults>>,
) -> (HostChannels, NodeChannels) {
    let (updates, (sender, status)) = (Arc::<UpdateChannel>::default(), watch::channel(None));
    let host = HostChannels { updates: updates.clone(), status: sender, probe_plan };
    (host, NodeChannels { updates, status, probe_results, engine: EngineHandle::default() })
}

/// The observed state of the machine, which the node controller publishes on the Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostStatus {
    pub subnets: Vec<IpNet>,
    pub backend: &'static str,
    /// One for each IP family that works.
    pub endpoints: Vec<OwnEndpoint>,
    /// Why a new pod would have no working network.
    pub blocking_error: Option<HostError>,
    /// The agent's report, without the results of the probes.
    pub report: AgentReport,
}

/// What peers must know to reach this node's subnet of one family.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnEndpoint {
    pub family: Family,
    /// `None` if pods of this family are reached over the other.
    pub address: Option<IpAddr>,
    pub backend_data: String,
}

/// A change of the desired state. The first update holds every peer, and later ones the peers that have changed.
#[derive(Default)]
pub struct Update {
    pub config: Option<NodeConfig>,
    pub announced: Announced,
    pub peers: PeerChanges,
}

/// What this node's annotations say at present. Peers may be relying on it.
#[derive(Default)]
pub struct Announced {
    pub macs: TunnelMacs,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default)]
pub struct UpdateChannel {
    pending: Mutex<Pending>,
    notify: Notify,
}

#[derive(Default)]
struct Pending {
    update: Update,
    has_all_peers: bool,
}

impl UpdateChannel {
    pub fn send_peer(&self, name: Arc<str>, peer: Option<Arc<Peer>>) {
        self.pending.lock().update.peers.insert(name, peer);
        self.notify.notify_one();
    }

    /// The first call releases the first update, so every peer must have been sent before it.
    pub fn send_config(&self, config: Option<NodeConfig>, announced: Announced) {
        let mut pending = self.pending.lock();
        if config.is_some() {
            pending.update.config = config;
        }
        pending.update.announced = announced;
        pending.has_all_peers = true;
        self.notify.notify_one();
    }

    /// `None` until the first update is complete. After that, an update may be empty.
    pub fn take(&self) -> Option<Update> {
        let mut pending = self.pending.lock();
        if pending.has_all_peers { Some(std::mem::take(&mut pending.update)) } else { None }
    }

    pub async fn wait(&self) {
        self.notify.notified().await;
    }
}
