//! The agent's side of the API server: what it follows, announces and renews.

mod annotations;
mod announce;
mod departures;
mod follow;
mod renew;
mod roster;
mod views;

use std::{fmt, sync::Arc};

pub use announce::retract;
use departures::NodeWatch;
use ipnet::IpNet;
use parking_lot::Mutex;
use roster::Roster;
use tokio::{sync::watch, time::Instant};
use views::{NetworkCondition, OwnLease, PeerLease};

use super::{
    inbox::Inbox,
    keeper::Report,
    meters::Meters,
    probe::Findings,
    wanted::{Local, Peers},
};
use crate::{
    controller::Queue,
    daemon::{health::Health, metrics::Metrics},
    k8s::{
        cache::{Cache, CacheFactory, Freshness, Scope, Subscription, View},
        cluster::Cluster,
        key::ObjectKey,
        kind, view,
    },
    settings::{Settings, config_key},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Job {
    Follow,
    Announce,
    Renew,
    CheckNodes,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub struct Connection {
    cluster: Cluster,
    own: ObjectKey,
    health: Health,
    meters: Meters,
    queue: Queue<Job>,
    node: Cache<view::Node>,
    condition: Cache<NetworkCondition>,
    lease: Cache<OwnLease>,
    peers: Cache<PeerLease>,
    /// Each pool's name and ranges.
    pools: Cache<(String, Vec<IpNet>)>,
    settings: Cache<Settings>,
    cache_factory: CacheFactory,
    inbox: Arc<Inbox>,
    roster: Arc<Mutex<Roster>>,
    node_watch: Mutex<Option<NodeWatch>>,
    /// It stands in for settings and pools that vanish.
    last_local: Mutex<Option<Local>>,
}

impl Connection {
    pub fn new(
        cluster: Cluster,
        node: Arc<str>,
        (saved_local, saved_peers): (Option<Local>, Peers),
        inbox: Arc<Inbox>,
        health: Health,
        metrics: Metrics,
        meters: Meters,
    ) -> Self {
        let cache_factory = CacheFactory::new(cluster.clone(), health.clone(), metrics.clone());
        let own = ObjectKey::global(node.clone());
        // A list that lags would cost a running node its newest routes for a moment. A joining one has none.
        let leases = Scope::all(&kind::SUBNET_LEASE).with_first_list(if saved_peers.is_empty() {
            Freshness::Cached
        } else {
            Freshness::Latest
        });
        let own_node = Scope::one(&kind::NODE, &own);
        let (name, enabled, accepted) = (node.clone(), Mutex::default(), Mutex::default());
        Self {
            node: cache_factory.cache(own_node.clone()),
            condition: cache_factory.cache_with(own_node, |_, json| views::network_condition(json)),
            lease: cache_factory.cache_with(leases.clone(), move |key, json| {
                (key.name == name).then(|| views::own_lease(json)).transpose()
            }),
            peers: cache_factory
                .cache_with(leases, move |key, json| (key.name != node).then(|| PeerLease::decode(json)).transpose()),
            pools: cache_factory.cache_with(Scope::all(&kind::SUBNET_POOL), move |key, json| {
                Ok(views::pool_ranges(json, &mut accepted.lock())?.map(|ranges| (key.name.to_string(), ranges)))
            }),
            settings: cache_factory.cache_with(Scope::one(&kind::MOORLINE_CONFIG, &config_key()), move |_, json| {
                views::settings(json, &mut enabled.lock())
            }),
            queue: Queue::new("agent", &metrics),
            roster: Arc::new(Mutex::new(Roster::new(saved_peers, Instant::now()))),
            node_watch: Mutex::default(),
            last_local: Mutex::new(saved_local),
            cache_factory,
            inbox,
            cluster,
            own,
            health,
            meters,
        }
    }

    fn wake_on<T: View>(&self, cache: &Cache<T>, jobs: &'static [Job]) -> Subscription {
        let queue = self.queue.clone();
        cache.subscribe(move |_| jobs.iter().for_each(|job| queue.add(*job)))
    }

    pub async fn run(&self, reports: watch::Receiver<Option<Report>>, findings: watch::Receiver<Option<Findings>>) {
        tokio::join!(
            self.node.synced(),
            self.condition.synced(),
            // The agent must still follow the Nodes while a CRD is deleted.
            self.lease.synced_or_crd_missing(),
            self.peers.synced_or_crd_missing(),
            self.pools.synced_or_crd_missing(),
            self.settings.synced_or_crd_missing(),
        );
        let _subscriptions = [
            self.follow_peers(),
            self.wake_on(&self.node, &[Job::Follow, Job::Announce, Job::CheckNodes]),
            self.wake_on(&self.condition, &[Job::Announce]),
            self.wake_on(&self.lease, &[Job::Follow, Job::Renew]),
            self.wake_on(&self.pools, &[Job::Follow]),
            self.wake_on(&self.settings, &[Job::Follow, Job::Renew]),
        ];
        self.queue.add(Job::Follow);

        let (waiting, announced) = (&self.health.problem().into(), &Default::default());
        let (latest_report, latest_findings) = (&reports, &findings);
        let work = self.queue.run(4, |job| async move {
            match job {
                Job::Follow => self.follow(waiting),
                Job::Announce => {
                    let (report, findings) = (latest_report.borrow().clone(), latest_findings.borrow().clone());
                    self.announce(report, findings, announced).await
                }
                Job::Renew => self.renew().await,
                Job::CheckNodes => self.check_nodes().await,
            }
        });
        tokio::join!(work, self.announce_changes(reports.clone()), self.announce_changes(findings.clone()));
    }

    async fn announce_changes<T>(&self, mut source: watch::Receiver<T>) {
        while source.changed().await.is_ok() {
            self.queue.add(Job::Announce);
        }
    }
}
