//! Keeps the tunnels, and the routes to the peers, in the kernel.
//!
//! [`Router`] does the I/O. Its submodules are pure: `network` gives the entries for one peer, `peers` keeps track of
//! all peers, and `table` turns the desired entries into steps.

mod network;
mod peers;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use ipnet::IpNet;
use network::LocalNetwork;
use peers::PeerRoutes;

use super::{
    backend::{self, Backend, Datapath},
    desired::{NodeConfig, PeerChanges, Peers},
    error::HostError,
    family::Family,
    metrics::Repair,
    netlink::{Netlink, entries, entry::Entry, events::Event, link, snapshot::Snapshot},
    probe::plan::ProbePlan,
    state::NodeState,
    uplink::interfaces::{self, POD_BRIDGE},
    wireguard::Wireguard,
};
use crate::{api::reasons::agent::AgentReason, wellknown::agent_report::Interface};

pub struct Router {
    netlink: Netlink,
    pub network: LocalNetwork,
    pub peers: PeerRoutes,
    pub wireguard: Wireguard,
    /// The interfaces that may get IPv6 routes from router advertisements: the uplinks, and those of default routes.
    pub ipv6_interfaces: Vec<String>,
    /// The interfaces for the agent's report, and whether that list is truncated.
    pub reported_interfaces: (Vec<Interface>, bool),
    /// A family is stranded when its routes have disappeared with its uplink. The firewall then drops its pod traffic.
    pub stranded: Vec<Family>,
    /// The subnets that still have a route, although their family is stranded or has no datapath. That happens after a
    /// restart with a mistyped interface.
    still_routed: BTreeSet<IpNet>,
    /// For each link with an address, whether it could be the uplink.
    could_be_uplink: BTreeMap<u32, bool>,
    /// While a datapath cannot be set up, any new link or address may be the fix.
    has_datapath_error: bool,
}

/// The outcome of [`Router::sync`].
pub struct Synced {
    pub datapaths: Result<(), HostError>,
    pub routes: Result<(), HostError>,
    /// How many things of each kind were changed.
    pub changes: BTreeMap<Repair, usize>,
}

impl Router {
    pub fn new(netlink: Netlink, peers: Peers, wireguard: Wireguard) -> Self {
        Self {
            wireguard,
            netlink,
            network: LocalNetwork::default(),
            peers: PeerRoutes::new(peers),
            ipv6_interfaces: Vec::new(),
            reported_interfaces: Default::default(),
            stranded: Vec::new(),
            still_routed: BTreeSet::new(),
            could_be_uplink: BTreeMap::new(),
            has_datapath_error: true,
        }
    }

    /// Compares everything with the kernel, and fixes what differs. Records the uplinks and new MACs in `state`.
    pub fn sync(&mut self, config: &NodeConfig, state: &mut NodeState) -> Result<Synced, HostError> {
        let mut snapshot = Snapshot::read(&mut self.netlink)?;
        let findings = state.findings.clone().unwrap_or_default();
        let engine = self.wireguard.ensure_engine(config.wireguard.as_ref(), &snapshot, &findings);
        if engine != Ok(false) {
            snapshot = Snapshot::read(&mut self.netlink)?;
        }
        let mut synced = Synced { datapaths: engine.map(drop), routes: Ok(()), changes: BTreeMap::new() };
        let without_datapath = self.sync_datapaths(&snapshot, config, state, &mut synced)?;
        self.wireguard.configure(config, &self.network.datapaths, &snapshot, &self.peers.all);
        self.record_interfaces(&snapshot);
        self.peers.plan_all(&self.network);
        self.still_routed = self.routed_subnets(&[&*self.stranded, &*without_datapath].concat())?;
        let stale_gateways = interfaces::stale_gateways(&snapshot, &config.subnets);
        let gateways_removed = link::remove_stale_addresses(&mut self.netlink, &stale_gateways);

        let (table, tunnels) = (&self.peers.table, self.network.tunnel_indexes());
        let is_managed = |entry: Entry| match entry {
            // These routes may still work, and there is nothing to replace them with.
            Entry::Route { subnet, .. } if without_datapath.contains(&Family::of(subnet.addr())) => false,
            _ => entry.is_ours(&tunnels) || table.desired_for(entry).is_some(),
        };
        let observed = entries::read(&mut self.netlink, &tunnels, is_managed)?;
        let steps = table.diff(observed, &tunnels);
        let steps = steps.inspect(|step| *synced.changes.entry(repair_of(step.entry())).or_default() += 1);
        synced.routes = entries::apply(&mut self.netlink, steps).and(gateways_removed);
        Ok(synced)
    }

    /// Sets up a datapath for each of the node's subnets. Returns the families that are left without one.
    fn sync_datapaths(
        &mut self,
        snapshot: &Snapshot,
        config: &NodeConfig,
        state: &mut NodeState,
        synced: &mut Synced,
    ) -> Result<Vec<Family>, HostError> {
        let backend = backend::for_config(config);
        let families = config.subnets.iter().map(|subnet| Family::of(subnet.addr()));
        let desired_tunnels: Vec<_> = families.filter_map(|family| backend.tunnel_name(family)).collect();
        for tunnel in &snapshot.links {
            if backend::is_own_tunnel(tunnel) && !desired_tunnels.contains(&tunnel.name) {
                link::remove(&mut self.netlink, tunnel)?;
            }
        }

        let (mut datapaths, mut without_datapath) = (Vec::new(), Vec::new());
        self.stranded.clear();
        for subnet in &config.subnets {
            let family = Family::of(subnet.addr());
            let is_stranded = match self.ensure_datapath(&*backend, snapshot, config, *subnet, state) {
                Ok((datapath, changed)) => {
                    *synced.changes.entry(Repair::Device).or_default() += usize::from(changed);
                    let is_uplink_down = snapshot.link(datapath.uplink.index).is_some_and(|link| !link.up);
                    let is_stranded = datapath.tunnel.is_none() && is_uplink_down;
                    datapaths.push(datapath);
                    is_stranded
                }
                Err(error) => {
                    // An unusable setting, such as a mistyped interface, must not cut off the pods that are running.
                    let previous = self.network.reusable_datapath(&*backend, snapshot, *subnet);
                    let is_stranded = error.reason == AgentReason::NoUplink
                        && has_lost_routes(&*backend, snapshot, family, previous, state);
                    let is_stranded = is_stranded || (config.wireguard.is_some() && previous.is_none());
                    match previous {
                        Some(datapath) => datapaths.push(datapath.clone()),
                        None => without_datapath.push(family),
                    }
                    if synced.datapaths.is_ok() {
                        synced.datapaths = Err(error);
                    }
                    is_stranded
                }
            };
            if is_stranded {
                self.stranded.push(family);
            }
        }
        self.has_datapath_error = synced.datapaths.is_err();
        self.network = LocalNetwork { backend, datapaths, attached: attached_networks(snapshot) };
        Ok(without_datapath)
    }

    /// Also returns whether the tunnel device had to change.
    fn ensure_datapath(
        &mut self,
        backend: &dyn Backend,
        snapshot: &Snapshot,
        config: &NodeConfig,
        subnet: IpNet,
        state: &mut NodeState,
    ) -> Result<(Datapath, bool), HostError> {
        let family = Family::of(subnet.addr());
        let (uplink, other_uplink) = backend.choose_uplinks(snapshot, config, family, &state.uplinks)?;
        for uplink in [&uplink].into_iter().chain(&other_uplink) {
            if config.iface.is_some() {
                // A named interface is not remembered, so that the selection starts afresh when the setting is removed.
                state.uplinks.remove(&Family::of(uplink.address));
            } else {
                state.uplinks.insert(Family::of(uplink.address), uplink.to_last(snapshot, config));
            }
        }
        let public_address = config.public_addresses.iter().copied().find(|address| Family::of(*address) == family);
        let on_link = snapshot.connected.iter().filter(|(_, link)| *link == uplink.index).map(|(range, _)| *range);
        let mut datapath =
            Datapath { subnet, on_link: on_link.collect(), uplink, other_uplink, public_address, tunnel: None };
        let changed = backend.ensure_tunnel(&mut self.netlink, snapshot, &mut datapath, &mut state.macs)?;
        Ok((datapath, changed))
    }

    fn record_interfaces(&mut self, snapshot: &Snapshot) {
        let uplinks: Vec<_> = self.network.datapaths.iter().map(|datapath| &datapath.uplink).collect();
        let ipv6_links = snapshot.default_route_links(Family::V6).chain(uplinks.iter().map(|uplink| uplink.index));
        self.ipv6_interfaces = ipv6_links.filter_map(|index| Some(snapshot.link(index)?.name.clone())).collect();
        self.reported_interfaces = interfaces::to_report(snapshot, &uplinks);
        let links = snapshot.links_with_an_address();
        self.could_be_uplink = links.map(|link| (link.index, interfaces::could_be_uplink(link))).collect();
    }

    /// The subnets of these families to which the kernel has one of the agent's routes.
    fn routed_subnets(&mut self, families: &[Family]) -> Result<BTreeSet<IpNet>, HostError> {
        let mut subnets = BTreeSet::new();
        if !families.is_empty() {
            for entry in entries::read_own_routes(&mut self.netlink)? {
                if let Entry::Route { subnet, .. } = entry
                    && families.contains(&Family::of(subnet.addr()))
                {
                    subnets.insert(subnet);
                }
            }
        }
        Ok(subnets)
    }

    /// Touches only the entries of these peers. Also returns the subnets whose direct route was added or removed.
    pub fn update_peers(&mut self, changes: &PeerChanges) -> (Vec<IpNet>, Result<(), HostError>) {
        self.wireguard.update_peers(changes);
        let (old, new) = self.peers.plan_changes(&self.network, changes);
        let direct = old.iter().chain(&new).copied().filter_map(direct_subnet).collect();
        (direct, entries::apply(&mut self.netlink, self.peers.table.replace(&old, &new)))
    }

    /// The peers' subnets that are, or may still be, reached outside the tunnel.
    pub fn direct_subnets(&self) -> impl Iterator<Item = IpNet> {
        self.peers.table.entries().filter_map(direct_subnet).chain(self.still_routed.iter().copied())
    }

    /// The peers' subnets that have no route because their family is stranded.
    pub fn stranded_subnets(&self) -> Vec<IpNet> {
        if self.stranded.is_empty() {
            return Vec::new();
        }
        let mut subnets: Vec<_> = self.peers.all.values().flat_map(|peer| peer.subnets()).collect();
        subnets.retain(|subnet| {
            self.stranded.contains(&Family::of(subnet.addr()))
                && !self.still_routed.contains(subnet)
                && !self.is_attached(subnet)
        });
        subnets
    }

    /// Every subnet that another node holds, except those that would take in one of this machine's own networks.
    pub fn held_subnets(&self) -> impl Iterator<Item = IpNet> {
        self.peers.all.values().flat_map(|peer| peer.held_subnets()).filter(|subnet| !self.is_attached(subnet))
    }

    fn is_attached(&self, subnet: &IpNet) -> bool {
        self.network.attached.iter().any(|attached| attached.contains(subnet) || subnet.contains(attached))
    }

    pub fn probe_plan(&self, own_name: &Arc<str>) -> ProbePlan {
        self.peers.probe_plan(&self.network, own_name)
    }

    /// Whether an event calls for [`Self::sync`]. The events that [`Self::update_peers`] causes do not.
    pub fn needs_sync(&self, event: &Event) -> bool {
        let is_relevant = |link: u32| self.has_datapath_error || self.network.uses_link(link);
        match event {
            Event::Lost => true,
            Event::Link(link) => is_relevant(*link) || self.could_be_uplink.get(link) == Some(&true),
            Event::Address(address) => {
                // kube-proxy may add a single address to its own device for each Service, and those do not matter.
                let is_on_cluster_device = self.could_be_uplink.get(&address.link) == Some(&false);
                is_relevant(address.link) || is_network(address.net) || !is_on_cluster_device
            }
            Event::BaseRoute { link, is_default } => *is_default || is_relevant(*link),
            Event::EntryAdded(entry) => match self.peers.table.desired_for(*entry) {
                Some(desired) => desired != *entry,
                None => entry.is_ours(&self.network.tunnel_indexes()),
            },
            Event::EntryRemoved(entry) => self.peers.table.desired_for(*entry).is_some(),
        }
    }
}

/// For a family that has no uplink: whether it had routes to its peers, which the kernel has removed since.
/// `previous` is the family's last datapath, if its devices still exist.
fn has_lost_routes(
    backend: &dyn Backend,
    snapshot: &Snapshot,
    family: Family,
    previous: Option<&Datapath>,
    state: &NodeState,
) -> bool {
    let had_tunnel = state.macs.contains_key(&family);
    let is_tunnel_gone = backend.tunnel_name(family).is_some_and(|name| snapshot.link_named(&name).is_none());
    let had_direct_routes = backend.has_direct_routes() && state.pod_mtu.is_some();
    // A direct route lasts only while its interface is up and has an address.
    let uplink = previous.and_then(|datapath| snapshot.link_with_address(datapath.uplink.address));
    (had_tunnel && is_tunnel_gone) || (had_direct_routes && !uplink.is_some_and(|link| link.up))
}

/// The networks in which the machine has an address, apart from that of the pod bridge.
fn attached_networks(snapshot: &Snapshot) -> BTreeSet<IpNet> {
    let bridge = snapshot.link_named(POD_BRIDGE).map(|bridge| bridge.index);
    let attached = snapshot.addresses.iter().filter(|address| Some(address.link) != bridge && is_network(address.net));
    attached.map(|address| address.net.trunc()).collect()
}

/// False for a single address, such as a /32.
fn is_network(net: IpNet) -> bool {
    net.prefix_len() < net.max_prefix_len()
}

/// The destination of a route that does not lead into a tunnel.
fn direct_subnet(entry: Entry) -> Option<IpNet> {
    match entry {
        Entry::Route { subnet, onlink: false, .. } => Some(subnet),
        _ => None,
    }
}

fn repair_of(entry: Entry) -> Repair {
    match entry {
        Entry::Neighbour { .. } => Repair::Neighbour,
        Entry::Fdb { .. } => Repair::Fdb,
        Entry::Route { .. } => Repair::Route,
    }
}
