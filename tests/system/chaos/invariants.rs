//! What must hold at every moment. Each place, such as a DNS server, has a thread that checks it repeatedly.

use std::{
    collections::BTreeSet,
    fs,
    io::BufRead,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use ipnet::IpNet;
use serde_json::Value;
use support::{
    cluster::{items, text},
    tunnel::Tunnel,
};

use super::{
    Facts,
    churn::{KEPT, NODES, secret_prefix},
    model::{self, name},
    observed,
    stage::{BUILT_IN_ZONE, Stage},
};

const PAUSE: Duration = Duration::from_millis(200);

/// `None` if the place is down or holds nothing to check.
type Violations = Option<Vec<String>>;

#[derive(Default)]
pub struct Invariants {
    broken: Arc<Mutex<BTreeSet<String>>>,
    stopped: Arc<AtomicBool>,
    /// The name of each place, and a thread that returns how many checks it has made.
    watchers: Vec<(String, JoinHandle<u32>)>,
}

impl Invariants {
    pub fn watch(stage: &Stage) -> Self {
        let mut invariants = Self::default();
        let list = observed::lister(&stage.cluster.admin_kubeconfig);
        invariants.add("subnets".into(), move || Some(overlaps(&list(NODES).ok()?)));

        for (number, replica) in stage.replicas.iter().enumerate() {
            let (server, mut kept) = (replica.operator.dns, Kept::default());
            let check = move || Some(kept.vanished(&observed::zone(server, BUILT_IN_ZONE).ok()?));
            invariants.add(format!("operator {number}'s DNS"), check);
        }
        let (read, mut kept) = (stage.zone_host.reader(), stage.zone_host.has_atomic_changes().then(Kept::default));
        invariants.add(format!("{:?}", stage.scenario.zone_host), move || {
            let (zone, before) = (read().ok()?, model::foreign_records());
            let now: Facts = zone.iter().filter(|record| record.contains("stranger-")).cloned().collect();
            let changed = now.symmetric_difference(&before).map(|record| format!("a foreign record changed: {record}"));
            Some(changed.chain(kept.iter_mut().flat_map(|kept| kept.vanished(&zone))).collect())
        });
        let (server, mut kept) = (stage.consul.http, Kept::default());
        invariants.add("Consul".into(), move || {
            let catalog = observed::catalog(server).ok()?;
            let changed =
                (!catalog.contains(&model::foreign_instance())).then(|| "the foreign instance changed".into());
            Some(changed.into_iter().chain(kept.vanished(&catalog)).collect())
        });

        for site in &stage.edges {
            let (store, node) = (site.edge.state_dir.join("store"), site.node);
            invariants.add(format!("{node}'s Secrets"), move || foreign_secrets(&store, node));
            let (tunnels, port, mut turn) = (stage.tunnels.clone(), site.kubelet_port, 0);
            invariants.add(format!("{node}'s tunnel"), move || {
                turn += 1;
                wrong_kubelet(&tunnels[turn % tunnels.len()], node, port)
            });
        }
        invariants
    }

    fn add(&mut self, place: String, mut check: impl FnMut() -> Violations + Send + 'static) {
        let (broken, stopped, label) = (self.broken.clone(), self.stopped.clone(), place.clone());
        let watcher = thread::spawn(move || {
            let mut checks = 0;
            while !stopped.load(Ordering::Relaxed) {
                if let Some(violations) = check() {
                    checks += 1;
                    broken.lock().unwrap().extend(violations.iter().map(|violation| format!("{label}: {violation}")));
                }
                thread::sleep(PAUSE);
            }
            checks
        });
        self.watchers.push((place, watcher));
    }

    #[track_caller]
    pub fn assert_unbroken(&self) {
        let broken = self.broken.lock().unwrap().clone();
        assert!(broken.is_empty(), "an invariant is broken: {broken:#?}");
    }

    /// Stops the threads, and reports how often each place was checked.
    pub fn finish(mut self) -> String {
        self.stopped.store(true, Ordering::Relaxed);
        let count = |(place, watcher): (String, JoinHandle<u32>)| format!("{place} {}", watcher.join().unwrap());
        let counts: Vec<_> = self.watchers.drain(..).map(count).collect();
        self.assert_unbroken();
        assert!(!counts.iter().any(|count| count.ends_with(" 0")), "a place was never checked: {counts:?}");
        format!("checks of {}", counts.join(", "))
    }
}

fn overlaps(nodes: &[Value]) -> Vec<String> {
    let (mut held, mut violations) = (Vec::<(IpNet, &str)>::new(), Vec::new());
    for node in nodes {
        for subnet in items(&node["spec"]["podCIDRs"]).map(|subnet| text(subnet).parse::<IpNet>().unwrap()) {
            let clashes = held.iter().filter(|(other, _)| other.contains(&subnet) || subnet.contains(other));
            violations
                .extend(clashes.map(|(other, holder)| format!("{holder} holds {other}, and {} {subnet}", name(node))));
            held.push((subnet, name(node)));
        }
    }
    violations
}

/// The names that must never vanish from a place, once they have appeared there.
#[derive(Default)]
struct Kept(BTreeSet<String>);

impl Kept {
    fn vanished(&mut self, facts: &Facts) -> Vec<String> {
        let names = facts.iter().filter_map(|fact| fact.split(' ').next()).filter(|name| name.starts_with(KEPT));
        let now: BTreeSet<_> = names.map(String::from).collect();
        self.0.extend(now.clone());
        self.0.difference(&now).map(|name| format!("{name} has vanished")).collect()
    }
}

/// Reads the disk, because that could hold a Secret which the local API does not show.
fn foreign_secrets(store: &Path, node: &str) -> Violations {
    let files = fs::read_dir(store).ok()?.flatten().map(|file| file.path());
    let files = files.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    let objects = files.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
    let secrets: Vec<_> = objects.filter(|object| object["kind"] == "Secret").collect();
    let foreign = secrets.iter().map(name).filter(|name| !name.starts_with(&secret_prefix(node)));
    (!secrets.is_empty()).then(|| foreign.map(|name| format!("it was given {name}")).collect())
}

fn wrong_kubelet(tunnel: &Tunnel, node: &str, port: u16) -> Violations {
    let (mut stream, mut name) = (tunnel.connect(node, port).ok()?, String::new());
    // A fault may freeze or end the stream at any byte.
    stream.get_ref().set_read_timeout(Some(Duration::from_secs(2))).unwrap();
    stream.read_line(&mut name).ok()?;
    let name = name.strip_suffix('\n')?;
    Some((name != node).then(|| format!("it led to {name}")).into_iter().collect())
}
