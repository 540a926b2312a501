//! Keeps the tunnels and the peers' entries in the kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    fault::Fault,
    kernel::{
        Netlink, entries,
        events::Event,
        survey,
        tunnel::{self, Device},
    },
    plan::{
        entry::Entry,
        interfaces::{self, POD_BRIDGE},
        peer::{Layout, Path, Routing, Tunnel},
        sample::{ProbePlan, Ring, Target},
        selection::LastUplink,
        table::Table,
        uplink::{self, Survey, Vxlan},
    },
    state::Header,
    wanted::{Family, Local, Peer, PeerChanges, Peers},
};
use crate::{
    util::text::clipped,
    wellknown::agent_report::{Interface, MAX_MESSAGE_BYTES, MAX_PEERS, PeerProblem},
};

/// When the uplink fails, every peer is skipped at once.
const MOST_WARNINGS: usize = 20;

pub struct Router {
    netlink: Netlink,
    pub layout: Layout,
    pub peers: Peers,
    pub skipped: BTreeMap<Arc<str>, String>,
    /// The interfaces of the IPv6 default routes, and the uplinks, whose router may not have advertised one yet.
    pub ipv6_exits: Vec<String>,
    /// For the agent's report, with whether the list is truncated.
    pub interfaces: (Vec<Interface>, bool),
    /// The families whose routes have gone with their uplink.
    pub stranded: Vec<Family>,
    /// The subnets that still have a route although their family is stranded or has no path, as after a restart with
    /// a mistyped interface.
    still_routed: BTreeSet<IpNet>,
    table: Table,
    probed: ProbedPeers,
    /// For each interface with an address, whether it could be the uplink.
    candidates: BTreeMap<u32, bool>,
    /// Some family has no path, so any new interface or address may matter.
    is_searching: bool,
}

#[derive(Default)]
struct ProbedPeers {
    routed: Ring,
    /// The skipped peers whose own lease shows nothing wrong.
    unroutable: BTreeSet<Arc<str>>,
}

impl ProbedPeers {
    fn insert(&mut self, name: &Arc<str>, peer: &Peer, routing: &Routing) {
        if !routing.entries.is_empty() {
            self.routed.insert(name);
        }
        if routing.skipped.is_some() && matches!(peer, Peer::Announced { .. }) {
            self.unroutable.insert(name.clone());
        }
    }

    fn remove(&mut self, name: &Arc<str>) {
        self.routed.remove(name);
        self.unroutable.remove(name);
    }
}

/// What a comparison with the kernel found.
pub struct Findings {
    pub tunnels: Result<(), Fault>,
    pub routes: Result<(), Fault>,
    /// How many things of each kind were changed.
    pub changes: BTreeMap<&'static str, usize>,
}

impl Router {
    pub fn new(netlink: Netlink, peers: Peers) -> Self {
        let (layout, table, skipped, ipv6_exits, interfaces, stranded, probed, candidates) = Default::default();
        Self {
            netlink,
            layout,
            peers,
            skipped,
            ipv6_exits,
            interfaces,
            stranded,
            still_routed: BTreeSet::new(),
            table,
            probed,
            candidates,
            is_searching: true,
        }
    }

    /// Compares everything with the kernel, and mends what differs. The uplinks and new MACs are noted in `state`.
    pub fn converge(&mut self, local: &Local, state: &mut Header) -> Result<Findings, Fault> {
        let survey = survey::take(&mut self.netlink)?;
        let mut findings = Findings { tunnels: Ok(()), routes: Ok(()), changes: BTreeMap::new() };
        let names = Family::BOTH.map(|family| local.tunnel_name(family));
        for stale in
            survey.links.iter().filter(|link| tunnel::is_ours(link) && !names.contains(&Some(link.name.clone())))
        {
            tunnel::remove(&mut self.netlink, stale)?;
        }
        let (mut paths, mut pathless) = (Vec::new(), Vec::new());
        self.stranded.clear();
        for subnet in &local.subnets {
            let (family, outcome) = (Family::of(subnet.addr()), self.path(&survey, local, *subnet, state));
            if self.has_lost_uplink(&survey, local, *subnet, state, outcome.as_ref().map(|(path, _)| path)) {
                self.stranded.push(family);
            }
            match outcome {
                Ok((path, changed)) => {
                    paths.push(path);
                    *findings.changes.entry("device").or_default() += usize::from(changed);
                }
                Err(fault) => {
                    findings.tunnels = findings.tunnels.and(Err(fault));
                    match self.last_good_path(&survey, local, *subnet) {
                        Some(path) => paths.push(path),
                        None => pathless.push(family),
                    }
                }
            }
        }
        self.is_searching = findings.tunnels.is_err();
        let bridge = survey.link_named(POD_BRIDGE).map(|bridge| bridge.index);
        let attached = survey.addresses.iter().filter(|held| Some(held.link) != bridge && is_network(held.net));
        let attached = attached.map(|held| held.net.trunc()).collect();
        self.layout = Layout { backend: local.backend, direct_routing: local.direct_routing, paths, attached };
        let defaults = survey.default_routes.iter().filter(|(family, _)| *family == Family::V6);
        let exits = defaults.map(|(_, index)| *index).chain(self.layout.paths.iter().map(|path| path.uplink.index));
        self.ipv6_exits = exits.filter_map(|index| Some(survey.link(index)?.name.clone())).collect();
        self.note_interfaces(&survey);
        self.replan();
        self.still_routed = self.routed_subnets(&[&*self.stranded, &*pathless].concat())?;
        let gateways =
            tunnel::remove_addresses(&mut self.netlink, &interfaces::stale_gateways(&survey, &local.subnets));

        let (table, tunnels) = (&self.table, self.layout.tunnels());
        let matters = |entry: Entry| match entry {
            // They may well work, and there is nothing to put in their place.
            Entry::Route { subnet, .. } if pathless.contains(&Family::of(subnet.addr())) => false,
            _ => entry.is_ours(&tunnels) || table.wanted(entry).is_some(),
        };
        let steps = table.mend(entries::read(&mut self.netlink, &tunnels, matters)?, &tunnels);
        let counted = steps.inspect(|step| *findings.changes.entry(step.entry().kind()).or_default() += 1);
        findings.routes = entries::apply(&mut self.netlink, counted).and(gateways);
        Ok(findings)
    }

    fn routed_subnets(&mut self, families: &[Family]) -> Result<BTreeSet<IpNet>, Fault> {
        if families.is_empty() {
            return Ok(BTreeSet::new());
        }
        let routes = entries::read(&mut self.netlink, &[], |entry| entry.is_ours(&[]))?;
        let subnets = routes.into_iter().filter_map(|entry| match entry {
            Entry::Route { subnet, .. } => Some(subnet),
            _ => None,
        });
        Ok(subnets.filter(|subnet| families.contains(&Family::of(subnet.addr()))).collect())
    }

    fn note_interfaces(&mut self, survey: &Survey) {
        let uplinks: Vec<_> = self.layout.paths.iter().map(|path| &path.uplink).collect();
        self.interfaces = interfaces::to_report(survey, &uplinks);
        let with_address = survey.links.iter().filter(|link| survey.addresses_of(link).next().is_some());
        self.candidates = with_address.map(|link| (link.index, interfaces::could_be_uplink(link))).collect();
    }

    /// Also says whether the tunnel had to be changed.
    fn path(
        &mut self,
        survey: &Survey,
        local: &Local,
        subnet: IpNet,
        state: &mut Header,
    ) -> Result<(Path, bool), Fault> {
        let family = Family::of(subnet.addr());
        let uplink = uplink::choose(survey, local, family, state.uplinks.get(&family))?;
        if local.iface.is_some() {
            // When the setting is removed, the choice starts afresh.
            state.uplinks.remove(&family);
        } else {
            state.uplinks.insert(family, LastUplink::of(survey, local, &uplink));
        }
        let (mut tunnel, mut changed) = (None, false);
        if let Some(name) = local.tunnel_name(family) {
            let present = survey.link_named(&name).and_then(|link| link.mac);
            let mac = *state.macs.entry(family).or_insert_with(|| present.unwrap_or_else(tunnel::random_mac));
            let (vni, port, source) = (local.vni, local.port, Some(uplink.address));
            let vxlan = Vxlan { vni, port, uplink: uplink.index, local: source, exotic: false };
            let device = Device { name, vxlan, mac, mtu: uplink.pod_mtu, address: subnet.network() };
            let (index, was_changed) = device.ensure(&mut self.netlink, survey)?;
            (tunnel, changed) = (Some(Tunnel { index, mac }), was_changed);
        }
        let on_link = survey.connected.iter().filter(|(_, link)| *link == uplink.index).map(|(range, _)| *range);
        Ok((Path { subnet, on_link: on_link.collect(), uplink, tunnel }, changed))
    }

    /// Whether the routes to the peers have gone with the uplink, so that their traffic would take the default route.
    fn has_lost_uplink(
        &self,
        survey: &Survey,
        local: &Local,
        subnet: IpNet,
        state: &Header,
        outcome: Result<&Path, &Fault>,
    ) -> bool {
        let family = Family::of(subnet.addr());
        let tunnel = local.tunnel_name(family);
        match outcome {
            Err(fault) if fault.reason != "NoUplink" => false,
            Ok(path) => tunnel.is_none() && survey.link(path.uplink.index).is_some_and(|link| !link.up),
            Err(_) => {
                let has_plain_routes = tunnel.is_none() || local.direct_routing;
                let lost_tunnel = tunnel.is_some_and(|name| survey.link_named(&name).is_none());
                // A plain route needs its interface to be up and to have an address.
                let is_attached = |path: Path| survey.holder(path.uplink.address).is_some_and(|link| link.up);
                let lost_plain_routes = !self.last_good_path(survey, local, subnet).is_some_and(is_attached);
                (lost_tunnel && state.macs.contains_key(&family))
                    || (has_plain_routes && lost_plain_routes && state.pod_mtu.is_some())
            }
        }
    }

    /// A setting that cannot be used, such as a mistyped interface, must not cut off the pods that run.
    fn last_good_path(&self, survey: &Survey, local: &Local, subnet: IpNet) -> Option<Path> {
        let path = self.layout.paths.iter().find(|path| path.subnet == subnet)?;
        let tunnel = path.tunnel.and_then(|tunnel| survey.link(tunnel.index)).filter(|link| link.up);
        let is_usable = self.layout.backend == local.backend
            && survey.link(path.uplink.index).is_some()
            && tunnel.map(|link| link.name.clone()) == local.tunnel_name(Family::of(subnet.addr()));
        is_usable.then(|| path.clone())
    }

    /// With no path of its own, this node is at fault and not its peers.
    fn warnings_allowed(&self) -> usize {
        if self.layout.paths.is_empty() { 0 } else { MOST_WARNINGS }
    }

    fn replan(&mut self) {
        (self.table, self.probed) = Default::default();
        let (known, mut warnings) = (std::mem::take(&mut self.skipped), self.warnings_allowed());
        for (name, peer) in &self.peers {
            let routing = self.layout.route(peer);
            self.probed.insert(name, peer, &routing);
            routing.entries.into_iter().for_each(|entry| self.table.add(entry));
            if let Some(why) = routing.skipped {
                report(name, peer, &why, known.get(name), &mut warnings);
                self.skipped.insert(name.clone(), why);
            }
        }
    }

    /// Touches only the entries of these peers. Returns the subnets that came or went outside the tunnel.
    pub fn change_peers(&mut self, changes: &PeerChanges) -> (Vec<IpNet>, Result<(), Fault>) {
        let (mut old, mut new, mut warnings) = (Vec::new(), Vec::new(), self.warnings_allowed());
        for (name, peer) in changes {
            let known = self.skipped.remove(name);
            self.probed.remove(name);
            old.extend(self.peers.remove(name).into_iter().flat_map(|peer| self.layout.route(&peer).entries));
            let Some(peer) = peer else { continue };
            let routing = self.layout.route(peer);
            self.probed.insert(name, peer, &routing);
            new.extend(routing.entries);
            self.peers.insert(name.clone(), peer.clone());
            if let Some(why) = routing.skipped {
                report(name, peer, &why, known.as_ref(), &mut warnings);
                self.skipped.insert(name.clone(), why);
            }
        }
        let direct = old.iter().chain(&new).copied().filter_map(direct_subnet).collect();
        (direct, entries::apply(&mut self.netlink, self.table.swap(&old, &new)))
    }

    /// The peers' subnets that are, or may still be, reached outside the tunnel.
    pub fn direct_subnets(&self) -> impl Iterator<Item = IpNet> {
        self.table.entries().filter_map(direct_subnet).chain(self.still_routed.iter().copied())
    }

    /// The peers' subnets that have no route because the uplink is away.
    pub fn stranded_subnets(&self) -> Vec<IpNet> {
        if self.stranded.is_empty() {
            return Vec::new();
        }
        let overlaps = |subnet: &IpNet, attached: &IpNet| attached.contains(subnet) || subnet.contains(attached);
        let mut subnets: Vec<_> = self.peers.values().flat_map(|peer| peer.subnets()).collect();
        subnets.retain(|subnet| {
            self.stranded.contains(&Family::of(subnet.addr()))
                && !self.still_routed.contains(subnet)
                && !self.layout.attached.iter().any(|attached| overlaps(subnet, attached))
        });
        subnets
    }

    pub fn probe_plan(&self, own: &Arc<str>) -> ProbePlan {
        if self.layout.paths.is_empty() {
            return ProbePlan::default();
        }
        let target = |name: &Arc<str>| {
            Some(Target { name: name.clone(), addresses: self.layout.probe_addresses(self.peers.get(name)?) })
        };
        let problem = |name: &Arc<str>| {
            Some(PeerProblem { name: name.clone(), detail: clipped(self.skipped.get(name)?, MAX_MESSAGE_BYTES) })
        };
        ProbePlan {
            sources: self.layout.paths.iter().map(Path::probe_source).collect(),
            sides: self.probed.routed.neighbours(own).map(|side| side.into_iter().filter_map(target).collect()),
            skipped: self.probed.unroutable.iter().take(MAX_PEERS).filter_map(problem).collect(),
        }
    }

    /// Whether an event calls for a comparison. Those that the agent's own steps cause for a peer do not.
    pub fn is_disturbed_by(&self, event: &Event) -> bool {
        let is_used = |index: u32| {
            let uses = |path: &Path| path.uplink.index == index || path.tunnel.is_some_and(|own| own.index == index);
            self.is_searching || self.layout.paths.iter().any(uses)
        };
        match event {
            Event::Missed => true,
            Event::Link(index) => is_used(*index) || self.candidates.get(index) == Some(&true),
            Event::Address(address) => {
                // kube-proxy may put an address on its own device for each Service.
                is_used(address.link) || is_network(address.net) || self.candidates.get(&address.link) != Some(&false)
            }
            Event::Reach { link, is_default } => *is_default || is_used(*link),
            Event::Made(entry) => match self.table.wanted(*entry) {
                Some(wanted) => wanted != *entry,
                None => entry.is_ours(&self.layout.tunnels()),
            },
            Event::Gone(entry) => self.table.wanted(*entry).is_some(),
        }
    }
}

fn is_network(net: IpNet) -> bool {
    net.prefix_len() < net.max_prefix_len()
}

fn direct_subnet(entry: Entry) -> Option<IpNet> {
    match entry {
        Entry::Route { subnet, onlink: false, .. } => Some(subnet),
        _ => None,
    }
}

fn report(name: &str, peer: &Peer, why: &String, known: Option<&String>, warnings_left: &mut usize) {
    if known == Some(why) {
        return;
    }
    // Every node is silent while it joins.
    if *peer == Peer::Silent || *warnings_left == 0 {
        return tracing::debug!("skipping the peer {name}: {why}");
    }
    *warnings_left -= 1;
    tracing::warn!("skipping the peer {name}: {why}");
}
