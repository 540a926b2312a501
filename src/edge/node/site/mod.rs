//! Exchanges the addresses and the readiness of pods with the other nodes of this node's site, without the cloud.
//!
//! ```text
//! store ──own pods──▶ link ══ TLS ══▶ each neighbour
//! store ◀──words── neighbours ◀── link
//! ```

mod identity;
mod link;
mod neighbours;
pub mod protocol;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use identity::Identity;
pub use neighbours::Neighbours;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use protocol::Report;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Node, objects::Members, store::Note};
use crate::{
    api::reasons::edge::EdgeProblemReason::{NeighbourUnreachable, SitePortUnavailable},
    daemon::{
        accept::{Limits, accept},
        listen::ListenAddress,
        metrics::Metrics,
    },
    util::{error::Error, keyed_limit::KeyedLimit},
    wellknown::site::Announcement,
};

const LIMITS: Limits = Limits { connections: 256, unauthenticated: 64, grace: Duration::from_secs(1) };
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const JUDGE_INTERVAL: Duration = Duration::from_millis(500);
/// Applying a report costs as much as the site has pods, and a whole site may power on at once.
const MIN_APPLY_INTERVAL: Duration = Duration::from_millis(250);
/// For this long after a session has ended, the cloud's word still counts as current. A hub restarts in less.
const HUB_GRACE: Duration = Duration::from_secs(30);
/// By then the cloud would have noticed that the neighbour is down.
const REPORT_UNREACHABLE_AFTER: Duration = Duration::from_secs(60);

struct Site {
    node: Arc<Node>,
    identity: Identity,
    own_report: watch::Sender<Report>,
    neighbours: Mutex<Neighbours>,
    has_news: Notify,
    /// By the neighbour's name.
    open_links: KeyedLimit<String>,
}

/// A node opens its port, and announces it, only while it is in a site.
pub async fn run(node: &Arc<Node>, address: ListenAddress, metrics: &Metrics) {
    let linked: Gauge = metrics.register("edge_site_neighbours", "Neighbours that this node hears", Gauge::default());
    let mut members = node.store.members();
    loop {
        let is_in_site = members.borrow_and_update().contains_key(&node.name);
        if !is_in_site {
            node.report.set_announcement(None);
            node.store.edit_circumstances(|circumstances| circumstances.neighbours.clear());
            if node.store.note(Note::Neighbours).is_some() {
                node.store.set_json_note(Note::Neighbours, &Neighbours::default());
            }
            [SitePortUnavailable, NeighbourUnreachable]
                .into_iter()
                .for_each(|reason| node.report.set_problem(reason, None));
            linked.set(0);
            let _ = members.wait_for(|members| members.contains_key(&node.name)).await;
        }
        let failure = tokio::select! {
            outcome = take_part(node, address, &linked) => outcome.err(),
            _ = members.wait_for(|members| !members.contains_key(&node.name)) => None,
        };
        if let Some(error) = failure {
            node.store.edit_circumstances(|circumstances| circumstances.neighbours.clear());
            node.report.set_problem(SitePortUnavailable, Some(format!("The node cannot join its site: {error}.")));
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}

async fn take_part(node: &Arc<Node>, address: ListenAddress, linked: &Gauge) -> Result<(), Error> {
    let (identity, listener) = (Identity::load(&node.state_dir, &node.name)?, address.tcp("--site-listen")?);
    node.report.set_problem(SitePortUnavailable, None);
    node.report.set_announcement(Some(Announcement::new(identity.fingerprint.clone(), listener.local_addr()?.port())));
    let site = Arc::new(Site {
        node: node.clone(),
        identity,
        own_report: watch::Sender::new(Report::new(fastrand::u64(1..), 0, &node.store.pod_states())),
        neighbours: Mutex::new(node.store.json_note(Note::Neighbours)),
        has_news: Notify::new(),
        open_links: KeyedLimit::new(link::MAX_LINKS_PER_NEIGHBOUR),
    });
    // The links get tasks of their own, so that a slow disk cannot hold up their heartbeats.
    let (for_listener, for_dialler) = (site.clone(), site.clone());
    let serve = move |stream, _, unauthenticated| link::accept(for_listener.clone(), stream, unauthenticated);
    let _listener = AbortOnDropHandle::new(tokio::spawn(accept(listener, LIMITS, serve)));
    let _dialler = AbortOnDropHandle::new(tokio::spawn(for_dialler.dial_members()));
    tokio::join!(site.report_own_pods(), site.apply_words(linked));
    Ok(())
}

impl Site {
    async fn dial_members(self: Arc<Self>) {
        let (mut members, mut diallers) = (self.node.store.members(), BTreeMap::new());
        loop {
            let names: Vec<String> = members.borrow_and_update().keys().cloned().collect();
            diallers.retain(|name, _| names.contains(name));
            for name in names.into_iter().filter(|name| *name != self.node.name) {
                let dial = link::keep_dialling(self.clone(), name.clone());
                diallers.entry(name).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(dial)));
            }
            let _ = members.changed().await;
        }
    }

    async fn report_own_pods(&self) {
        let mut changes = self.node.store.changes();
        loop {
            let pods = self.node.store.pod_states();
            self.own_report.send_if_modified(|report| {
                let has_changed = Report::new(report.run, report.serial, &pods) != *report;
                if has_changed {
                    *report = Report::new(report.run, report.serial + 1, &pods);
                }
                has_changed
            });
            let _ = changes.changed().await;
        }
    }

    async fn apply_words(&self, linked: &Gauge) {
        let (node, started) = (&self.node, Instant::now());
        let (mut last_in_sync, mut unheard_since, mut has_news) = (None, HashMap::new(), true);
        loop {
            let (now, members) = (Instant::now(), node.store.members().borrow().clone());
            let is_in_sync = *node.in_sync.borrow();
            if is_in_sync {
                last_in_sync = Some(now);
            }
            let is_cloud_reachable = !node.upstream.is_offline() && last_in_sync.is_some_and(|at| now - at < HUB_GRACE);
            let (words, has_lost_one) = {
                let mut neighbours = self.neighbours.lock();
                let has_lost_one = neighbours.judge(&members, is_cloud_reachable, started, now);
                (neighbours.words(), has_lost_one)
            };
            if has_lost_one {
                // Whether the silence counts depends on the uplink, which may have failed at the same moment.
                node.upstream.request_probe();
            }
            let mut has_changed = false;
            node.store.edit_circumstances(|circumstances| {
                has_changed = circumstances.neighbours != words;
                circumstances.neighbours = words;
            });
            if has_changed || has_news {
                let note = serde_json::to_string(&*self.neighbours.lock()).unwrap_or_default();
                node.store.set_note(Note::Neighbours, note);
            }
            linked.set(self.open_links.keys_in_use() as i64);
            self.track_unheard(&members, is_in_sync, &mut unheard_since, now);
            if has_changed {
                tokio::time::sleep(MIN_APPLY_INTERVAL).await;
            }
            has_news = tokio::time::timeout(JUDGE_INTERVAL, self.has_news.notified()).await.is_ok();
        }
    }

    /// Reports the neighbours that are up, as the cloud sees them, and that this node still does not hear.
    fn track_unheard(&self, members: &Members, is_in_sync: bool, since: &mut HashMap<String, Instant>, now: Instant) {
        let mut unheard = Vec::new();
        let mut previous = std::mem::take(since);
        for (name, member) in members.iter().filter(|(name, _)| **name != self.node.name) {
            let is_heard = self.neighbours.lock().last_heard(name).is_some_and(|at| now - at < neighbours::SILENCE);
            if is_in_sync && member.ready && !is_heard {
                let start = previous.remove(name).unwrap_or(now);
                since.insert(name.clone(), start);
                if now - start >= REPORT_UNREACHABLE_AFTER {
                    unheard.push(match &member.link {
                        Some(link) => format!("{name} (let this node reach its TCP port {})", link.port),
                        None => format!("{name} (start or upgrade `moorline edge` on it)"),
                    });
                }
            }
        }
        let message = format!(
            "Offline, this node would not learn of new pod addresses on these nodes of its site: {}.",
            unheard.join(", ")
        );
        self.node.report.set_problem(NeighbourUnreachable, (!unheard.is_empty()).then_some(message));
    }
}
