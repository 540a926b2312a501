//! The agent's side of the API server: what it follows, announces and renews.

mod annotations;
mod announce;
mod follow;
mod views;

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use announce::retract;
use views::{NetworkCondition, OwnLease};

use super::{
    inbox::Inbox,
    keeper::Report,
    meters::Meters,
    wanted::{Grant, Peer},
};
use crate::runtime::{
    cache::{Cache, Freshness, Scope, Subscription, View, Watches},
    claim,
    cluster::Cluster,
    health::Health,
    key::ObjectKey,
    kind,
    metrics::Metrics,
    queue::{Outcome, Queue, jittered},
    settings::{Settings, config_key},
    view,
    writer::PatchType,
};

const RENEWALS_PER_DURATION: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Job {
    Follow,
    Announce,
    Renew,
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
    peers: Cache<Peer>,
    pools: Cache<Vec<ipnet::IpNet>>,
    settings: Cache<Settings>,
}

impl Connection {
    pub fn new(
        cluster: Cluster,
        node: Arc<str>,
        is_joining: bool,
        health: Health,
        metrics: Metrics,
        meters: Meters,
    ) -> Self {
        let watches = Watches::new(cluster.clone(), health.clone(), metrics.clone());
        let own = ObjectKey::global(node.clone());
        // A list that lags would cost a running node its newest routes for a moment. A joining one has none.
        let leases = Scope::all(&kind::SUBNET_LEASE).with_first_list(if is_joining {
            Freshness::Cached
        } else {
            Freshness::Latest
        });
        let own_node = Scope::one(&kind::NODE, &own);
        let (name, enabled, accepted) = (node.clone(), Mutex::default(), Mutex::default());
        Self {
            node: watches.cache(own_node.clone()),
            condition: watches.cache_with(own_node, |_, json| views::network_condition(json)),
            lease: watches.cache_with(leases.clone(), move |key, json| {
                (key.name == name).then(|| views::own_lease(json)).transpose()
            }),
            peers: watches
                .cache_with(leases, move |key, json| (key.name != node).then(|| views::peer(json)).transpose()),
            pools: watches.cache_with(Scope::all(&kind::SUBNET_POOL), move |_, json| {
                views::pool_ranges(json, &mut accepted.lock())
            }),
            settings: watches.cache_with(Scope::one(&kind::MOORLINE_CONFIG, &config_key()), move |_, json| {
                views::settings(json, &mut enabled.lock())
            }),
            queue: Queue::new("agent", &metrics),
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

    pub async fn run(&self, inbox: &Arc<Inbox>, reports: watch::Receiver<Option<Report>>) {
        tokio::join!(
            self.node.synced(),
            self.condition.synced(),
            self.lease.synced(),
            self.peers.synced(),
            self.pools.synced(),
            self.settings.synced(),
        );
        let peers = inbox.clone();
        let _subscriptions = [
            self.peers.subscribe(move |change| peers.post_peer(change.key.name.clone(), change.new.cloned())),
            self.wake_on(&self.node, &[Job::Follow, Job::Announce]),
            self.wake_on(&self.condition, &[Job::Announce]),
            self.wake_on(&self.lease, &[Job::Follow, Job::Renew]),
            self.wake_on(&self.pools, &[Job::Follow]),
            self.wake_on(&self.settings, &[Job::Follow, Job::Renew]),
        ];
        self.queue.add(Job::Follow);

        let (waiting, announced) = (&self.health.problem().into(), &Default::default());
        let latest = &reports;
        let work = self.queue.run(3, |job| async move {
            match job {
                Job::Follow => self.follow(inbox, waiting),
                Job::Announce => {
                    let report = latest.borrow().clone();
                    self.announce(report, announced).await
                }
                Job::Renew => self.renew().await,
            }
        });
        let mut reports = reports.clone();
        let wake = async {
            while reports.changed().await.is_ok() {
                self.queue.add(Job::Announce);
            }
            std::future::pending().await
        };
        tokio::select! {
            () = work => {}
            () = wake => {}
        }
    }

    async fn renew(&self) -> Outcome {
        // The claim on a subnet in conflict is another node's.
        let lease = self.lease.get(&self.own).filter(|lease| lease.grant == Grant::Granted);
        let (Some(lease), Some(settings)) = (lease, self.settings.get(&config_key())) else { return Ok(None) };
        for subnet in &lease.subnets {
            let spec = LeaseSpec { renew_time: Some(MicroTime(Timestamp::now())), ..LeaseSpec::default() };
            let path = kind::LEASE.object_path(&self.cluster.own_key(&claim::name(*subnet)));
            let patch = Lease { spec: Some(spec), ..Lease::default() };
            self.cluster.call(PatchType::Merge.call(&kind::LEASE, path, &patch)?).await?;
        }
        let duration = Duration::from(settings.network.lease_duration).max(Duration::from_secs(1));
        Ok(Some(jittered(duration / RENEWALS_PER_DURATION)))
    }
}
