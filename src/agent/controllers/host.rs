//! The host controller, which keeps the machine in its desired state.
//!
//! - **Watches** the node controller's updates, the kernel's netlink events, and timers for what has no events.
//! - **Owns** the tunnel devices, WireGuard's thread and key, the routes to peers, the firewall rules, the forwarding
//!   sysctls, the CNI files, `subnet.env` and the state file.
//! - **Writes** nothing to the API server. It sends a [`HostStatus`] to the node controller, and a plan to the prober.
//!
//! It does not implement [`Reconciler`](crate::controller::Reconciler). Its netlink calls and child processes block, so
//! it needs its own thread. Its parts retry at fixed intervals, where a work queue would back off. And a queue would
//! add `moorline_reconciles_total` series that count a file check every second.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    io,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::channels::{Announced, HostChannels, HostStatus, OwnEndpoint, Update};
use crate::{
    agent::{
        Options,
        backend::Datapath,
        desired::{LeaseState, NodeConfig, PeerChanges, Peers},
        error::{HostError, LastErrors, Subsystem},
        family::Family,
        firewall::{
            iptables,
            nftables::Nftables,
            ruleset::{Routing, Ruleset},
        },
        host::{cni, subnet_env, sysctl},
        metrics::{AgentMetrics, Repair},
        netlink::{self, Netlink, events::Events, snapshot::Snapshot},
        routing::Router,
        state::{NodeState, StateFile},
        uplink::{self, LastUplink},
        wireguard::{self, Wireguard},
    },
    api::reasons::agent::AgentReason,
    daemon::health::{Health, ReadinessCheck},
    wellknown::agent_report::{AgentReport, WireguardSupport},
};

/// The saved state may be older than what the kernel has, so the API server gets this long to answer first.
const API_SERVER_GRACE: Duration = Duration::from_secs(2);
/// Lets a burst of kernel events pass, and limits the work if another program keeps undoing ours.
const DEBOUNCE: Duration = Duration::from_millis(100);
const FILES_INTERVAL: Duration = Duration::from_secs(1);
const FIREWALL_INTERVAL: Duration = Duration::from_secs(5);
const ROUTING_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// In case the kernel changed something without an event.
const ROUTING_RESYNC_INTERVAL: Duration = Duration::from_secs(300);
const MAX_DEPARTED_SUBNETS: usize = 256;

pub struct HostReconciler {
    options: Options,
    channels: HostChannels,
    metrics: AgentMetrics,
    ready: Option<ReadinessCheck>,
    errors: LastErrors,
    state_file: StateFile,
    state: NodeState,
    /// The peer changes that the state file lacks. `None` if the whole file must be written.
    unsaved_peers: Option<PeerChanges>,
    router: Router,
    nftables: Nftables,
    ruleset: Ruleset,
    schedule: Schedule,
    wireguard_support: WireguardSupport,
    /// The routes in the kernel are those of the backend wireguard.
    is_encrypted: bool,
    has_received_update: bool,
    /// The current config has been applied once, so any further change to the machine counts as a repair.
    is_applied: bool,
    has_upgraded_plugins: bool,
}

impl HostReconciler {
    /// Fails, without changing anything, if the agent cannot work on this machine.
    pub fn new(
        options: Options,
        channels: HostChannels,
        wireguard: Wireguard,
        health: Health,
        ready: ReadinessCheck,
        metrics: AgentMetrics,
    ) -> Result<Self, HostError> {
        netlink::check_privileges()?;
        let mut netlink = Netlink::open()?;
        if let Some(iface) = &options.iface {
            uplink::find_named(&Snapshot::read(&mut netlink)?, iface)?;
        }
        let nftables = Nftables::find()?;
        if !iptables::is_installed() {
            tracing::warn!("iptables is not on PATH; install it if this machine's FORWARD policy may be DROP");
        }
        let state_file = StateFile::open(&options.paths.state_dir)?;
        // State that came with a cloned disk would give two nodes the same subnet and MAC address.
        let saved = state_file.load().filter(|(state, _)| state.node == options.node);
        let (state, peers) = saved.unwrap_or_else(|| (NodeState::new(options.node.clone()), Peers::new()));
        // No encrypted traffic flows until the agent has started its engine, so it cannot afford to wait.
        let is_encrypted = state.config.as_ref().is_some_and(|config| config.wireguard.is_some());
        let grace = if is_encrypted { Duration::ZERO } else { API_SERVER_GRACE };
        Ok(Self {
            wireguard_support: wireguard::support(),
            is_encrypted,
            errors: LastErrors::new(health),
            router: Router::new(netlink, peers, wireguard),
            schedule: Schedule::all_at(Instant::now() + grace),
            ready: Some(ready),
            unsaved_peers: None,
            ruleset: Ruleset::default(),
            has_received_update: false,
            is_applied: false,
            has_upgraded_plugins: false,
            options,
            channels,
            metrics,
            state_file,
            state,
            nftables,
        })
    }

    pub fn config(&self) -> Option<&NodeConfig> {
        self.state.config.as_ref()
    }

    pub fn peers(&self) -> &Peers {
        &self.router.peers.all
    }

    /// Blocks the thread, and returns only if the controller cannot start.
    pub fn run(mut self) -> HostError {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let Err(error) = runtime.and_then(|runtime| runtime.block_on(self.run_loop()));
        HostError::kernel("follow the kernel's events", &error)
    }

    async fn run_loop(&mut self) -> io::Result<Infallible> {
        let mut events = Events::subscribe()?;
        loop {
            self.watch(&mut events).await;
            self.reconcile();
        }
    }

    /// Waits for any input, and schedules the work that it calls for.
    async fn watch(&mut self, events: &mut Events) {
        tokio::select! {
            () = self.channels.updates.wait() => {}
            () = events.wait() => {}
            () = tokio::time::sleep_until(self.schedule.next().into()) => {}
        }
        // Events come before the update. The events that our own changes caused must be compared with the desired
        // state that led to those changes, or they would look like another program's.
        let mut needs_sync = false;
        events.drain(|event| needs_sync = needs_sync || self.router.needs_sync(&event));
        if needs_sync && self.is_applied {
            self.schedule.sync_routing_soon();
        }
        if let Some(update) = self.channels.updates.take() {
            self.accept(update);
        }
    }

    fn reconcile(&mut self) {
        self.follow_wireguard();
        let now = Instant::now();
        let Some(plan) = plan(self.schedule, now) else { return };
        let Some(mut config) = self.state.config.clone() else {
            self.schedule = Schedule::all_at(now + ROUTING_RESYNC_INTERVAL);
            return;
        };
        config.iface = self.options.iface.clone().or(config.iface);
        if let (Some(wireguard), Some(findings)) = (&mut config.wireguard, &self.state.findings) {
            wireguard.neighbours.clone_from(&findings.neighbours);
        }
        if !self.is_applied && !self.has_received_update {
            tracing::info!(peers = self.peers().len(), "the API server has not answered yet; using the saved state");
        }
        if plan.routing && config.wireguard.is_some() && !self.is_encrypted {
            // The rules against clear text must be in place before the routes of another backend go.
            self.ruleset = self.plan_ruleset(&config);
            self.errors.record(Subsystem::Nftables, self.nftables.ensure(&self.ruleset));
        }
        if plan.routing {
            self.sync_routing(&config);
            self.is_encrypted = config.wireguard.is_some();
        }
        if plan.firewall {
            self.sync_firewall(&config, plan.routing);
        }
        self.sync_sysctls_and_files(&config);
        self.is_applied = true;
        self.publish_status(config);
    }

    /// Takes over what the engine has found out, and notices if it needs a restart.
    fn follow_wireguard(&mut self) {
        if self.config().is_none_or(|config| config.wireguard.is_none()) {
            (self.state.findings, self.state.departed_subnets) = Default::default();
            return;
        }
        if self.router.wireguard.needs_repair() && !self.errors.has(Subsystem::Datapath) {
            self.schedule.sync_routing_soon();
        }
        self.router.wireguard.save_peer_addresses();
        let Some(findings) = self.router.wireguard.findings() else { return };
        let before = self.state.findings.replace(findings.clone()).unwrap_or_default();
        if before.neighbours != findings.neighbours {
            self.schedule_everything();
        }
    }

    fn accept(&mut self, Update { config, announced, peers }: Update) {
        self.adopt(announced, config.as_ref());
        if !self.has_received_update {
            self.has_received_update = true;
            // A saved peer may have lost its subnets while the agent was down.
            let saved = self.peers().keys().map(|name| (name.clone(), None));
            self.track_encrypted_subnets(&saved.chain(peers.clone()).collect());
            self.router.peers.all = peers.into_iter().filter_map(|(name, peer)| Some((name, peer?))).collect();
            self.unsaved_peers = None;
            self.schedule_everything();
        } else if !peers.is_empty() {
            self.update_peers(peers);
        }
        if let Some(config) = config.and_then(|config| next_config(self.config(), config)) {
            self.state.config = Some(config);
            self.schedule_everything();
        }
    }

    /// Where the saved state has no MAC address or uplink, carries on with the one that the Node announces.
    fn adopt(&mut self, announced: Announced, config: Option<&NodeConfig>) {
        for (family, mac) in announced.macs {
            self.state.macs.entry(family).or_insert(mac);
        }
        for address in announced.addresses {
            if !self.has_received_update && config.is_some_and(|config| config.node_addresses.contains(&address)) {
                let uplink = LastUplink { name: String::new(), addresses: vec![address] };
                self.state.uplinks.entry(Family::of(address)).or_insert(uplink);
            }
        }
    }

    fn schedule_everything(&mut self) {
        self.schedule = Schedule::all_at(Instant::now());
        self.is_applied = false;
    }

    /// The fast path for peers that join, change or leave. It does not read the kernel's tables.
    fn update_peers(&mut self, changes: PeerChanges) {
        let encrypted_subnets = self.track_encrypted_subnets(&changes);
        let (direct_subnets, result) = self.router.update_peers(&changes);
        if result.is_err() {
            self.schedule.sync_routing_soon();
        }
        if let Some(config) = self.config() {
            let is_in_pod_range = |subnet| config.pod_ranges.iter().any(|range| range.contains(subnet));
            // The ruleset names a peer's subnet only if it is stranded, if it is routed directly and in no known pod
            // range, or if the backend wireguard has to guard or to exempt it.
            let is_named = !direct_subnets.iter().chain(&encrypted_subnets).all(is_in_pod_range)
                || (config.wireguard.is_some() && !direct_subnets.is_empty());
            if !self.router.stranded.is_empty() || is_named {
                self.sync_firewall(&config.clone(), true);
            }
        }
        if let Some(unsaved) = &mut self.unsaved_peers {
            unsaved.extend(changes);
        }
        self.update_peer_gauges();
        self.schedule.files = Instant::now();
    }

    /// With wireguard, returns the changed peers' new subnets, and remembers those that they give up.
    fn track_encrypted_subnets(&mut self, changes: &PeerChanges) -> BTreeSet<IpNet> {
        let Some(config) = self.state.config.as_ref().filter(|config| config.wireguard.is_some()) else {
            return BTreeSet::new();
        };
        let new: BTreeSet<_> = changes.values().flatten().flat_map(|peer| peer.held_subnets()).collect();
        let old =
            changes.keys().filter_map(|name| self.router.peers.all.get(name)).flat_map(|peer| peer.held_subnets());
        let departed = &mut self.state.departed_subnets;
        departed.extend(old.filter(|subnet| !config.pod_ranges.iter().any(|range| range.contains(subnet))));
        departed.retain(|subnet| !new.contains(subnet));
        departed.drain(..departed.len().saturating_sub(MAX_DEPARTED_SUBNETS));
        new
    }

    fn plan_ruleset(&self, config: &NodeConfig) -> Ruleset {
        let (mut direct, mut encrypted): (Vec<_>, Vec<_>) = (self.router.direct_subnets().collect(), Vec::new());
        if config.wireguard.is_some() {
            encrypted.extend(self.router.held_subnets().chain(self.state.departed_subnets.iter().copied()));
            // Direct routes that another backend has left behind are no neighbours.
            direct.retain(|_| self.router.network.backend.has_direct_routes() && self.is_encrypted);
        }
        let uplinks = self.state.uplinks.values().map(|uplink| &*uplink.name).filter(|name| !name.is_empty());
        let stranded = &self.router.stranded_subnets();
        Ruleset::new(config, Routing { direct: &direct, stranded, encrypted: &encrypted, uplinks: uplinks.collect() })
    }

    fn sync_routing(&mut self, config: &NodeConfig) {
        let (datapaths, routes) = match self.router.sync(config, &mut self.state) {
            Ok(synced) => {
                if synced.routes.is_ok() {
                    for (repair, count) in synced.changes {
                        self.count_repairs(repair, Some(count));
                    }
                }
                (synced.datapaths, synced.routes)
            }
            Err(error) => (Err(error), Ok(())),
        };
        let succeeded = datapaths.is_ok() && routes.is_ok();
        self.schedule.routing =
            Instant::now() + if succeeded { ROUTING_RESYNC_INTERVAL } else { ROUTING_RETRY_INTERVAL };
        if datapaths.is_ok() || self.state.pod_mtu.is_none() {
            self.state.pod_mtu = self.router.network.datapaths.iter().map(|datapath| datapath.uplink.pod_mtu).min();
        }
        self.errors.record(Subsystem::Datapath, datapaths);
        self.errors.record(Subsystem::Routes, routes);
        self.update_peer_gauges();
    }

    /// Applies a changed ruleset at once. Looks for outside changes only when that check is due.
    fn sync_firewall(&mut self, config: &NodeConfig, routes_changed: bool) {
        let mut ruleset_changed = false;
        if routes_changed {
            let ruleset = self.plan_ruleset(config);
            ruleset_changed = ruleset != self.ruleset;
            self.ruleset = ruleset;
        }
        let is_check_due = self.schedule.firewall <= Instant::now();
        if ruleset_changed || is_check_due {
            let changes = self.errors.record(Subsystem::Nftables, self.nftables.ensure(&self.ruleset));
            if !ruleset_changed {
                self.count_repairs(Repair::Rules, changes);
            }
        }
        if is_check_due {
            let result = iptables::ensure(&config.subnets, &config.known_pod_ranges());
            let changes = self.errors.record(Subsystem::Iptables, result);
            self.count_repairs(Repair::Rules, changes);
            self.schedule.firewall = Instant::now() + FIREWALL_INTERVAL;
        }
    }

    fn sync_sysctls_and_files(&mut self, config: &NodeConfig) {
        self.schedule.files = Instant::now() + FILES_INTERVAL;
        let paths = &self.options.paths;
        let result = sysctl::ensure(&paths.sysctl_dir, &config.subnets, &self.router.ipv6_interfaces);
        let changes = self.errors.record(Subsystem::Sysctls, result);
        self.count_repairs(Repair::Sysctl, changes);

        match check_lease(&config.lease) {
            Err(awaited) if config.lease == LeaseState::Pending => self.errors.record_wait(Subsystem::Lease, awaited),
            result => _ = self.errors.record(Subsystem::Lease, result),
        }
        if let (LeaseState::Granted, Some(mtu)) = (&config.lease, self.state.pod_mtu) {
            let changes =
                self.errors.record(Subsystem::SubnetFile, subnet_env::ensure(&paths.subnet_file, config, mtu));
            self.count_repairs(Repair::File, changes);
            // The CNI configuration comes last, because it tells the kubelet that pods can start.
            if config.wireguard.is_none() || !self.errors.has(Subsystem::Nftables) {
                let result = cni::ensure(paths, config, mtu, &mut self.state.installed_plugins);
                let result = result.and_then(|changes| {
                    if changes > 0 || !self.has_upgraded_plugins {
                        cni::upgrade_plugins(paths, &mut self.state)?;
                        self.has_upgraded_plugins = true;
                    }
                    Ok(changes)
                });
                let changes = self.errors.record(Subsystem::Cni, result);
                self.count_repairs(Repair::File, changes);
            }
        }

        let unsaved = self.unsaved_peers.replace(PeerChanges::new());
        let result = self.state_file.save(&self.state, &self.router.peers.all, unsaved.as_ref());
        self.errors.record(Subsystem::StateFile, result);
    }

    fn publish_status(&mut self, config: NodeConfig) {
        let blocking_error = self.errors.first_blocking().cloned();
        if blocking_error.is_none()
            && let Some(ready) = self.ready.take()
        {
            ready.mark_ready();
        }
        if self.wireguard_support != WireguardSupport::Available {
            self.wireguard_support = wireguard::support();
        }
        let endpoints = self.own_endpoints(&config);
        let (interfaces, truncated) = self.router.reported_interfaces.clone();
        let report = AgentReport {
            interfaces,
            truncated,
            has_iface_flag: self.options.iface.is_some(),
            fault: self.errors.first_non_blocking().map(HostError::to_report),
            peers: None,
            wireguard: Some(self.wireguard_support),
        };
        let (subnets, backend) = (config.subnets, self.router.network.backend.name());
        let status = HostStatus { subnets, backend, endpoints, blocking_error, report };
        let probe_plan = self.router.probe_plan(&self.options.node);
        self.channels.probe_plan.send_if_modified(|current| current.replace(probe_plan) != *current);
        self.channels.status.send_if_modified(|current| current.replace(status) != *current);
    }

    fn own_endpoints(&self, config: &NodeConfig) -> Vec<OwnEndpoint> {
        let network = &self.router.network;
        if config.wireguard.is_none() {
            let endpoint = |datapath: &Datapath| OwnEndpoint {
                family: datapath.family(),
                address: Some(datapath.uplink.address),
                backend_data: network.backend.annotation_data(datapath),
            };
            return network.datapaths.iter().map(endpoint).collect();
        }
        // One key and port serve both families, whichever the node's pods and uplinks have.
        let data = self.router.wireguard.announcement(config, &self.state.findings.clone().unwrap_or_default());
        let endpoint = |family| {
            let data = data.as_ref()?;
            let address = data.addresses.iter().copied().find(|address| Family::of(*address) == family);
            let is_used = address.is_some() || family.among(&config.subnets).next().is_some();
            is_used.then_some(OwnEndpoint { family, address, backend_data: serde_json::to_string(data).ok()? })
        };
        Family::BOTH.into_iter().filter_map(endpoint).collect()
    }

    /// `changes` is `None` after an error.
    fn count_repairs(&self, repair: Repair, changes: Option<usize>) {
        if self.is_applied {
            self.metrics.count_repairs(repair, changes.unwrap_or(0));
        }
    }

    fn update_peer_gauges(&self) {
        let skipped = self.router.peers.skipped.len();
        self.metrics.set_peers(self.peers().len().saturating_sub(skipped), skipped);
    }
}

/// When each part of the machine is next compared with the desired state.
#[derive(Clone, Copy)]
struct Schedule {
    routing: Instant,
    firewall: Instant,
    files: Instant,
}

impl Schedule {
    fn all_at(time: Instant) -> Self {
        Self { routing: time, firewall: time, files: time }
    }

    fn next(self) -> Instant {
        self.routing.min(self.firewall).min(self.files)
    }

    fn sync_routing_soon(&mut self) {
        self.routing = self.routing.min(Instant::now() + DEBOUNCE);
    }
}

/// The costly parts that one reconcile covers. Every reconcile covers the sysctls and the files.
#[derive(Debug, PartialEq)]
struct Plan {
    routing: bool,
    firewall: bool,
}

/// `None` if nothing is due. The changes within each part are planned by `routing` and `firewall::ruleset`.
fn plan(schedule: Schedule, now: Instant) -> Option<Plan> {
    let routing = schedule.routing <= now;
    // The ruleset depends on the routes.
    let firewall = routing || schedule.firewall <= now;
    (schedule.next() <= now).then_some(Plan { routing, firewall })
}

/// The config that replaces `current`, or `None` if nothing changes.
fn next_config(current: Option<&NodeConfig>, mut received: NodeConfig) -> Option<NodeConfig> {
    // While a deleted lease is being created again, the operator's last decision on the same subnets stands.
    if let Some(current) = current
        && current.subnets == received.subnets
        && received.lease == LeaseState::Pending
    {
        received.lease = current.lease.clone();
    }
    (current != Some(&received)).then_some(received)
}

fn check_lease(lease: &LeaseState) -> Result<(), HostError> {
    let message = match lease {
        LeaseState::Granted => return Ok(()),
        LeaseState::Pending => "this node's SubnetLease is not Ready yet; if that lasts, check the operator".into(),
        LeaseState::Refused(reason) => format!("this node's SubnetLease is not Ready: {reason}"),
    };
    Err(HostError::new(AgentReason::LeaseNotReady, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reconcile_covers_what_is_due() {
        let now = Instant::now();
        let idle = Schedule::all_at(now + FILES_INTERVAL);
        let covers = |routing, firewall| Some(Plan { routing, firewall });
        assert_eq!(plan(idle, now), None);
        assert_eq!(plan(Schedule { files: now, ..idle }, now), covers(false, false));
        assert_eq!(plan(Schedule { firewall: now, ..idle }, now), covers(false, true));
        assert_eq!(plan(Schedule { routing: now, ..idle }, now), covers(true, true));
    }

    #[test]
    fn a_pending_lease_revokes_nothing() {
        let granted = NodeConfig::sample();
        let pending = NodeConfig { lease: LeaseState::Pending, ..granted.clone() };
        assert_eq!(next_config(Some(&granted), pending), None);
    }

    #[test]
    fn new_subnets_need_a_new_grant() {
        let granted = NodeConfig::sample();
        let subnets = vec!["10.244.9.0/24".parse().unwrap()];
        let moved = NodeConfig { lease: LeaseState::Pending, subnets, ..granted.clone() };
        assert_eq!(next_config(Some(&granted), moved.clone()), Some(moved));
    }
}
