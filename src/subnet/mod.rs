//! Gives each node its pod subnets.
//!
//! ```text
//! Nodes, SubnetLeases, claims, ──▶ Ledger ──▶ plan ──▶ one write ─┐
//! SubnetPools, ServiceCIDRs          ▲                            │
//!                                    └────────────────────────────┘
//! ```
//!
//! A pass makes one write, whose answer wakes the next: lease, claims, Node, status. So a crash
//! between any two leaves a state from which the same plan goes on.

mod allocator;
pub mod announcement;
mod connected;
mod controllers;
mod crd_retry;
mod lease_status;
mod metrics;
#[cfg(test)]
mod tests;
mod views;

use std::{sync::Arc, time::Duration};

use allocator::index::{Ledger, Woken};
use controllers::{subnet_lease, subnet_pool};
use crd_retry::CrdRetry;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use views::{Claim, ServiceRange};

use crate::{
    controller::{Queue, writer::Writer},
    daemon::{health::ReadinessCheck, metrics::Labels},
    k8s::{
        cache::{Cache, Change, Scope, Subscription, View},
        error::ApiError,
        kind,
        view::{Node, SubnetLease, SubnetPool},
    },
    operator::Operator,
    wellknown::claim,
};

/// The name of a node and of its lease, or of a pool.
type Name = Arc<str>;

/// Each takes a connection, and with it some 60 KiB.
const CONCURRENT_WRITES: usize = 16;
/// Keeps a burst of joining nodes from rewriting their pool's status once each.
const POOL_STATUS_DELAY: Duration = Duration::from_millis(250);

struct Caches {
    nodes: Cache<Node>,
    leases: Cache<SubnetLease>,
    claims: Cache<Claim>,
    pools: Cache<SubnetPool>,
    service_ranges: Cache<ServiceRange>,
}

struct Gauges {
    pool_subnets: Family<Labels<3, String>, Gauge>,
    leases: Family<Labels<1>, Gauge>,
    unconnected: Family<Labels<2, String>, Gauge>,
}

/// What the two loops have during one term as leader.
struct Context<'a> {
    operator: &'a Operator,
    caches: &'a Caches,
    gauges: &'a Gauges,
    writer: Writer,
    books: Books,
    crd_retry: CrdRetry,
}

/// The ledger, with the queues that its changes wake.
#[derive(Clone)]
struct Books {
    ledger: Arc<Mutex<Ledger>>,
    leases: Queue<Name>,
    pools: Queue<Name>,
}

impl Books {
    fn record(&self, change: impl FnOnce(&mut Ledger) -> Woken) {
        let woken = change(&mut self.ledger.lock());
        self.wake(woken);
    }

    fn wake(&self, woken: Woken) {
        woken.leases.into_iter().for_each(|name| self.leases.add(name));
        woken.pools.into_iter().for_each(|name| self.pools.add_after(name, POOL_STATUS_DELAY));
    }

    fn follow<T: View>(&self, cache: &Cache<T>, record: fn(&mut Ledger, Change<T>) -> Woken) -> Subscription {
        let books = self.clone();
        cache.subscribe(move |change| books.record(|ledger| record(ledger, change)))
    }
}

pub async fn run(operator: Operator, ready: ReadinessCheck) {
    let Operator { cache_factory, cluster, metrics, .. } = &operator;
    let own_leases = Scope::all(&kind::LEASE).in_namespace(Some(&cluster.namespace));
    let caches = Caches {
        nodes: cache_factory.cache(Scope::all(&kind::NODE)),
        leases: cache_factory.cache(Scope::all(&kind::SUBNET_LEASE)),
        claims: cache_factory.cache_with(own_leases, |key, json| {
            claim::subnet(&key.name).map(|subnet| Claim::decode(subnet, json)).transpose()
        }),
        pools: cache_factory.cache(Scope::all(&kind::SUBNET_POOL).retaining()),
        service_ranges: cache_factory.cache(Scope::all(&kind::SERVICE_CIDR).optional()),
    };
    let gauges = Gauges {
        pool_subnets: metrics.register("pool_subnets", "A pool's node subnets, by family and state", Family::default()),
        leases: metrics.register(
            "subnet_leases",
            "SubnetLeases that are ready, not ready, or expired",
            Family::default(),
        ),
        unconnected: metrics.register(
            "node_unconnected",
            "1 for each node whose SubnetLease has Connected=False",
            Family::default(),
        ),
    };
    let Caches { nodes, leases, claims, pools, service_ranges } = &caches;
    // Nodes that have their subnets need no pool, so a deleted pool CRD does not hold up the start.
    let pools_known = pools.synced_or_crd_missing();
    tokio::join!(nodes.synced(), leases.synced(), claims.synced(), pools_known, service_ranges.synced());
    ready.mark_ready();
    operator.while_leader(|writer| lead(&operator, &caches, &gauges, writer)).await;
}

async fn lead(operator: &Operator, caches: &Caches, gauges: &Gauges, writer: Writer) {
    let books = Books {
        ledger: Arc::new(Mutex::new(Ledger::starting_at(Timestamp::now()))),
        leases: Queue::new("subnet_lease", &operator.metrics),
        pools: Queue::new("subnet_pool", &operator.metrics),
    };
    let _subscriptions = [
        books.follow(&caches.service_ranges, |ledger, change| {
            ledger.set_service_range(&change.key.name, change.old, change.new)
        }),
        books.follow(&caches.nodes, |ledger, change| {
            if let (Some(old), Some(new)) = (change.old, change.new)
                && old.uid == new.uid
                && old.agent_report != new.agent_report
            {
                ledger.note_agent_write(&change.key.name, Timestamp::now());
            }
            ledger.set_node(&change.key.name, change.new)
        }),
        books.follow(&caches.leases, |ledger, change| ledger.set_lease(&change.key.name, change.new)),
        books.follow(&caches.claims, |ledger, change| {
            if let (Some(old), Some(new)) = (change.old, change.new)
                && (old.renewed, old.is_released) != (new.renewed, new.is_released)
            {
                ledger.note_agent_write(&new.node(), Timestamp::now());
            }
            ledger.set_claim(change.old, change.new)
        }),
        books.follow(&caches.pools, |ledger, change| ledger.set_pool(&change.key.name, change.new)),
        subnet_lease::count(&caches.leases, gauges),
        metrics::measure(&caches.leases, &gauges.unconnected),
    ];
    let context = Context { operator, caches, gauges, writer, books, crd_retry: CrdRetry::default() };
    let mut settings = operator.settings.clone();
    let follow_settings = async {
        while settings.changed().await.is_ok() {
            context.books.record(|ledger| ledger.everything());
        }
    };
    let mut pool_trouble = caches.pools.last_error();
    let follow_pool_crd = async {
        loop {
            let is_missing = *pool_trouble.borrow_and_update() == Some(ApiError::CrdsMissing);
            context.books.record(|ledger| ledger.set_pool_crd_missing(is_missing));
            if pool_trouble.changed().await.is_err() {
                return;
            }
        }
    };
    tokio::join!(
        follow_pool_crd,
        context.books.leases.run(CONCURRENT_WRITES, |name| subnet_lease::reconcile(&context, name)),
        context.books.pools.run(2, |name| subnet_pool::reconcile(&context, name)),
        follow_settings,
    );
}

/// Only the leader reports these, so that sums over replicas are right.
impl Drop for Context<'_> {
    fn drop(&mut self) {
        self.gauges.pool_subnets.clear();
        self.gauges.leases.clear();
        self.gauges.unconnected.clear();
    }
}
