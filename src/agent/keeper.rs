//! The loop that keeps the machine as it is wanted. It blocks, so it runs on a thread of its own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{
    Options,
    fault::{Fault, Faults, Part},
    host::{cni, iptables, nftables::Nftables, ruleset::Ruleset, subnet_env, sysctl},
    inbox::{Inbox, News},
    kernel::{self, Netlink, events::Events, survey},
    meters::Meters,
    plan::{sample::ProbePlan, selection::LastUplink},
    router::Router,
    state::{Header, Store},
    wanted::{End, Family, Grant, Local, PeerChanges, Peers},
};
use crate::{
    api::Backend,
    daemon::health::{Health, ReadinessCheck},
    wellknown::agent_report::AgentReport,
};

/// Saved state may be older than what the kernel has, so the API server gets this long to answer first.
const HEAD_START: Duration = Duration::from_secs(2);
/// Lets a burst of kernel events pass, and bounds the work in a fight with another program.
const SETTLE: Duration = Duration::from_millis(100);
const FILES_INTERVAL: Duration = Duration::from_secs(1);
const RULES_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// In case a change in the kernel came with no event.
const KERNEL_INTERVAL: Duration = Duration::from_secs(300);

/// What the node has to tell the cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub subnets: Vec<ipnet::IpNet>,
    pub backend: Backend,
    pub vni: u32,
    /// Those of the families that work.
    pub ends: Vec<End>,
    /// Why a new pod would have no working network.
    pub fault: Option<Fault>,
    /// The agent's report, without the findings of the probes.
    pub details: AgentReport,
}

pub struct Wiring {
    pub inbox: Arc<Inbox>,
    pub reporter: watch::Sender<Option<Report>>,
    pub probe_plans: watch::Sender<Option<ProbePlan>>,
    pub health: Health,
    pub meters: Meters,
}

/// When each part is next compared with what is wanted.
#[derive(Clone, Copy)]
struct Due {
    kernel: Instant,
    rules: Instant,
    files: Instant,
}

impl Due {
    fn at(time: Instant) -> Self {
        Self { kernel: time, rules: time, files: time }
    }
}

pub struct Keeper {
    options: Options,
    wiring: Wiring,
    ready: Option<ReadinessCheck>,
    faults: Faults,
    store: Store,
    state: Header,
    /// The peers that the store has yet to hear of; `None` for all.
    unsaved: Option<PeerChanges>,
    router: Router,
    nftables: Nftables,
    ruleset: Ruleset,
    due: Due,
    has_heard: bool,
    /// The machine has been as it is wanted now, so whatever differs is damage.
    is_settled: bool,
}

impl Keeper {
    /// Fails, having changed nothing, if the agent cannot work here.
    pub fn new(options: Options, wiring: Wiring, ready: ReadinessCheck) -> Result<Self, Fault> {
        kernel::check_privileges()?;
        let mut netlink = Netlink::open()?;
        if let Some(iface) = &options.iface {
            survey::take(&mut netlink)?.find(iface)?;
        }
        let nftables = Nftables::find()?;
        if !iptables::is_installed() {
            tracing::warn!("iptables is not on PATH; install it if this machine's FORWARD policy may be DROP");
        }
        let store = Store::open(&options.paths.state_dir)?;
        // State that came with a cloned disk would give two nodes one subnet and one MAC.
        let saved = store.load().filter(|(header, _)| header.node == options.node);
        let (state, peers) = saved.unwrap_or_else(|| (Header::new(options.node.clone()), Default::default()));
        Ok(Self {
            faults: Faults::new(wiring.health.clone()),
            router: Router::new(netlink, peers),
            due: Due::at(Instant::now() + HEAD_START),
            ready: Some(ready),
            unsaved: None,
            ruleset: Ruleset::default(),
            has_heard: false,
            is_settled: false,
            options,
            wiring,
            store,
            state,
            nftables,
        })
    }

    /// What was saved before this start.
    pub fn saved(&self) -> (Option<Local>, Peers) {
        (self.state.local.clone(), self.router.peers.clone())
    }

    pub fn run(mut self) -> Fault {
        let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let Err(error) = outcome.and_then(|runtime| runtime.block_on(self.keep()));
        Fault::kernel("follow the kernel's events", &error)
    }

    async fn keep(&mut self) -> std::io::Result<std::convert::Infallible> {
        let mut events = Events::subscribe()?;
        loop {
            let Due { kernel, rules, files } = self.due;
            tokio::select! {
                () = self.wiring.inbox.arrival() => {}
                () = events.arrival() => {}
                () = tokio::time::sleep_until(kernel.min(rules).min(files).into()) => {}
            }
            // Before the news, so that the echo of our own steps is judged by the table that they came from.
            let mut is_disturbed = false;
            events.drain(|event| is_disturbed = is_disturbed || self.router.is_disturbed_by(&event));
            if is_disturbed && self.is_settled {
                self.due.kernel = self.due.kernel.min(Instant::now() + SETTLE);
            }
            if let Some(news) = self.wiring.inbox.take() {
                self.hear(news);
            }
            self.pass();
        }
    }

    fn hear(&mut self, News { local, announced, peers }: News) {
        for (family, mac) in announced.macs {
            self.state.macs.entry(family).or_insert(mac);
        }
        // Without saved state, the announcement shows which of the Node's addresses has been in use.
        for address in announced.addresses {
            if !self.has_heard && local.as_ref().is_some_and(|local| local.node_addresses.contains(&address)) {
                let uplink = LastUplink { name: String::new(), addresses: vec![address] };
                self.state.uplinks.entry(Family::of(address)).or_insert(uplink);
            }
        }
        if !std::mem::replace(&mut self.has_heard, true) {
            self.router.peers = peers.into_iter().filter_map(|(name, peer)| Some((name, peer?))).collect();
            self.unsaved = None;
            self.start_over();
        } else if !peers.is_empty() {
            self.change_peers(peers);
        }
        let Some(mut local) = local else { return };
        // A lease that is being made again takes nothing back.
        if let Some(old) = self.state.local.as_ref().filter(|old| old.subnets == local.subnets)
            && local.grant == Grant::Pending
        {
            local.grant = old.grant.clone();
        }
        if self.state.local.as_ref() != Some(&local) {
            self.state.local = Some(local);
            self.start_over();
        }
    }

    fn start_over(&mut self) {
        (self.due, self.is_settled) = (Due::at(Instant::now()), false);
    }

    fn change_peers(&mut self, changes: PeerChanges) {
        let (direct, outcome) = self.router.change_peers(&changes);
        if outcome.is_err() {
            self.due.kernel = self.due.kernel.min(Instant::now() + SETTLE);
        }
        if let Some(local) = &self.state.local
            && (!self.router.stranded.is_empty()
                || direct.iter().any(|subnet| !local.pod_ranges.iter().any(|range| range.contains(subnet))))
        {
            self.keep_rules(&local.clone(), true);
        }
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.extend(changes);
        }
        self.count_peers();
        self.due.files = Instant::now();
    }

    fn pass(&mut self) {
        let (now, due) = (Instant::now(), self.due);
        if due.kernel.min(due.rules).min(due.files) > now {
            return;
        }
        let Some(mut local) = self.state.local.clone() else {
            self.due = Due::at(now + KERNEL_INTERVAL);
            return;
        };
        local.iface = self.options.iface.clone().or(local.iface);
        if !self.is_settled && !self.has_heard {
            tracing::info!(peers = self.router.peers.len(), "no word from the cluster yet; using the saved state");
        }
        if due.kernel <= now {
            self.keep_kernel(&local);
        }
        if due.kernel <= now || due.rules <= now {
            self.keep_rules(&local, due.kernel <= now);
        }
        self.keep_files(&local);
        self.is_settled = true;
        self.report(local);
    }

    fn count(&self, what: &'static str, changed: Option<usize>) {
        if self.is_settled {
            self.wiring.meters.count_repairs(what, changed.unwrap_or(0));
        }
    }

    fn count_peers(&self) {
        let skipped = self.router.skipped.len();
        self.wiring.meters.set_peers(self.router.peers.len() - skipped, skipped);
    }

    fn keep_kernel(&mut self, local: &Local) {
        let (tunnels, routes) = match self.router.converge(local, &mut self.state) {
            Ok(findings) => {
                for (what, count) in findings.changes.into_iter().filter(|_| findings.routes.is_ok()) {
                    self.count(what, Some(count));
                }
                (findings.tunnels, findings.routes)
            }
            Err(fault) => (Err(fault), Ok(())),
        };
        let interval = if tunnels.is_ok() && routes.is_ok() { KERNEL_INTERVAL } else { RETRY_INTERVAL };
        self.due.kernel = Instant::now() + interval;
        if tunnels.is_ok() || self.state.pod_mtu.is_none() {
            self.state.pod_mtu = self.router.layout.paths.iter().map(|path| path.uplink.pod_mtu).min();
        }
        self.faults.note(Part::Tunnel, tunnels);
        self.faults.note(Part::Routes, routes);
        self.count_peers();
    }

    fn keep_rules(&mut self, local: &Local, routes_changed: bool) {
        let ruleset =
            routes_changed.then(|| Ruleset::new(local, self.router.direct_subnets(), &self.router.stranded_subnets()));
        let is_new = ruleset.filter(|ruleset| *ruleset != self.ruleset).map(|ruleset| self.ruleset = ruleset).is_some();
        let is_due = self.due.rules <= Instant::now();
        if is_new || is_due {
            let changed = self.faults.note(Part::Rules, self.nftables.ensure(&self.ruleset));
            self.count("rules", changed.filter(|_| !is_new));
        }
        if is_due {
            let changed = self.faults.note(Part::Iptables, iptables::ensure(&local.subnets, &local.known_pod_ranges()));
            self.count("rules", changed);
            self.due.rules = Instant::now() + RULES_INTERVAL;
        }
    }

    fn keep_files(&mut self, local: &Local) {
        self.due.files = Instant::now() + FILES_INTERVAL;
        let paths = &self.options.paths;
        let changed =
            self.faults.note(Part::Sysctls, sysctl::ensure(&paths.sysctl_dir, local, &self.router.ipv6_exits));
        self.count("sysctl", changed);
        match granted(&local.grant) {
            Err(awaited) if local.grant == Grant::Pending => self.faults.note_wait(Part::Lease, awaited),
            outcome => drop(self.faults.note(Part::Lease, outcome)),
        }
        if let (Grant::Granted, Some(mtu)) = (&local.grant, self.state.pod_mtu) {
            // The list comes last, as it tells the kubelet that pods can start.
            let changed = self.faults.note(Part::SubnetFile, subnet_env::ensure(&paths.subnet_file, local, mtu));
            self.count("file", changed);
            let outcome = cni::ensure_plugins(paths, &mut self.state.installed_plugins)
                .and_then(|copied| Ok(copied + cni::ensure_list(paths, &local.subnets, mtu)?));
            let changed = self.faults.note(Part::Cni, outcome);
            self.count("file", changed);
        }
        let unsaved = self.unsaved.replace(PeerChanges::new());
        self.faults.note(Part::State, self.store.save(&self.state, &self.router.peers, unsaved.as_ref()));
    }

    fn report(&mut self, Local { subnets, backend, vni, .. }: Local) {
        let ends = self.router.layout.paths.iter().map(|path| End {
            subnet: path.subnet,
            address: Some(path.uplink.address),
            mac: path.tunnel.map(|tunnel| tunnel.mac),
        });
        let fault = self.faults.stopping_pods().cloned();
        if let Some(gate) = self.ready.take_if(|_| fault.is_none()) {
            gate.mark_ready();
        }
        let (interfaces, truncated) = self.router.interfaces.clone();
        let details = AgentReport {
            interfaces,
            truncated,
            has_iface_flag: self.options.iface.is_some(),
            fault: self.faults.sparing_pods().map(Fault::to_report),
            peers: None,
        };
        let report = Some(Report { subnets, backend, vni, ends: ends.collect(), fault, details });
        let plan = self.router.probe_plan(&self.options.node);
        self.wiring.probe_plans.send_if_modified(|known| known.replace(plan) != *known);
        self.wiring.reporter.send_if_modified(|known| std::mem::replace(known, report) != *known);
    }
}

fn granted(grant: &Grant) -> Result<(), Fault> {
    let message = match grant {
        Grant::Granted => return Ok(()),
        Grant::Pending => "this node's SubnetLease is not Ready yet; if that lasts, check the operator".into(),
        Grant::Refused(why) => format!("this node's SubnetLease is not Ready: {why}"),
    };
    Err(Fault::new("LeaseNotReady", message))
}
