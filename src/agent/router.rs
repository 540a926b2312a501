//! Keeps the tunnels and the peers' entries in the kernel.

use std::{collections::BTreeMap, sync::Arc};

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
        peer::{Layout, Path, Tunnel},
        table::Table,
        uplink::{self, Survey, Vxlan},
    },
    wanted::{Family, Local, Macs, Peer, PeerChanges, Peers},
};

/// The CNI plugin's bridge. It may still hold a subnet that has since gone to another node.
const POD_BRIDGE: &str = "cni0";
/// When the uplink fails, every peer is skipped at once.
const MOST_WARNINGS: usize = 20;

pub struct Router {
    netlink: Netlink,
    pub layout: Layout,
    pub peers: Peers,
    pub skipped: BTreeMap<Arc<str>, String>,
    /// The interfaces of the IPv6 default routes, and the uplinks, whose router may not have advertised one yet.
    pub ipv6_exits: Vec<String>,
    table: Table,
    /// Some family has no path, so any new interface or address may matter.
    is_searching: bool,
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
        let (layout, table, skipped) = Default::default();
        Self { netlink, layout, peers, skipped, ipv6_exits: Vec::new(), table, is_searching: true }
    }

    /// Compares everything with the kernel, and mends what differs. A new tunnel's MAC is added to `macs`.
    pub fn converge(&mut self, local: &Local, macs: &mut Macs) -> Result<Findings, Fault> {
        let survey = survey::take(&mut self.netlink)?;
        let mut findings = Findings { tunnels: Ok(()), routes: Ok(()), changes: BTreeMap::new() };
        let names = Family::BOTH.map(|family| local.tunnel_name(family));
        for stale in
            survey.links.iter().filter(|link| tunnel::is_ours(link) && !names.contains(&Some(link.name.clone())))
        {
            tunnel::remove(&mut self.netlink, stale)?;
        }
        let (mut paths, mut pathless) = (Vec::new(), Vec::new());
        for subnet in &local.subnets {
            match self.path(&survey, local, *subnet, macs) {
                Ok((path, changed)) => {
                    paths.push(path);
                    *findings.changes.entry("device").or_default() += usize::from(changed);
                }
                Err(fault) => {
                    findings.tunnels = findings.tunnels.and(Err(fault));
                    match self.last_good_path(&survey, local, *subnet) {
                        Some(path) => paths.push(path),
                        None => pathless.push(Family::of(subnet.addr())),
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
        self.replan();

        let (table, tunnels) = (&self.table, self.layout.tunnels());
        let matters = |entry: Entry| match entry {
            // They may well work, and there is nothing to put in their place.
            Entry::Route { subnet, .. } if pathless.contains(&Family::of(subnet.addr())) => false,
            _ => entry.is_ours(&tunnels) || table.wanted(entry).is_some(),
        };
        let steps = table.mend(entries::read(&mut self.netlink, &tunnels, matters)?, &tunnels);
        let counted = steps.inspect(|step| *findings.changes.entry(step.entry().kind()).or_default() += 1);
        findings.routes = entries::apply(&mut self.netlink, counted);
        Ok(findings)
    }

    /// Also says whether the tunnel had to be changed.
    fn path(&mut self, survey: &Survey, local: &Local, subnet: IpNet, macs: &mut Macs) -> Result<(Path, bool), Fault> {
        let family = Family::of(subnet.addr());
        let uplink = uplink::choose(survey, local, family)?;
        let (mut tunnel, mut changed) = (None, false);
        if let Some(name) = local.tunnel_name(family) {
            let present = survey.link_named(&name).and_then(|link| link.mac);
            let mac = *macs.entry(family).or_insert_with(|| present.unwrap_or_else(tunnel::random_mac));
            let (vni, port, source) = (local.vni, local.port, Some(uplink.address));
            let vxlan = Vxlan { vni, port, uplink: uplink.index, local: source, exotic: false };
            let device = Device { name, vxlan, mac, mtu: uplink.pod_mtu, address: subnet.network() };
            let (index, was_changed) = device.ensure(&mut self.netlink, survey)?;
            (tunnel, changed) = (Some(Tunnel { index, mac }), was_changed);
        }
        let on_link = survey.connected.iter().filter(|(_, link)| *link == uplink.index).map(|(range, _)| *range);
        Ok((Path { subnet, on_link: on_link.collect(), uplink, tunnel }, changed))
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
        self.table = Table::default();
        let (known, mut warnings) = (std::mem::take(&mut self.skipped), self.warnings_allowed());
        for (name, peer) in &self.peers {
            let routing = self.layout.route(peer);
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
            old.extend(self.peers.remove(name).into_iter().flat_map(|peer| self.layout.route(&peer).entries));
            let Some(peer) = peer else { continue };
            let routing = self.layout.route(peer);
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

    /// The peers' subnets that are reached outside the tunnel.
    pub fn direct_subnets(&self) -> impl Iterator<Item = IpNet> {
        self.table.entries().filter_map(direct_subnet)
    }

    /// Whether an event calls for a comparison. Those that the agent's own steps cause for a peer do not.
    pub fn is_disturbed_by(&self, event: &Event) -> bool {
        let is_used = |index: u32| {
            let uses = |path: &Path| path.uplink.index == index || path.tunnel.is_some_and(|own| own.index == index);
            self.is_searching || self.layout.paths.iter().any(uses)
        };
        match event {
            Event::Missed => true,
            Event::Link(index) => is_used(*index),
            Event::Address(address) => is_used(address.link) || is_network(address.net),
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
