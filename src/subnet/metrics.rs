//! The gauges of the subnet component. Only the leader reports them, so that a sum over all replicas is right.

use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{
    api::SubnetPoolStatus,
    controller::conditions::{self, CONNECTED, EXPIRED, READY},
    daemon::metrics::{Labels, Metrics},
    k8s::{
        cache::{Cache, Subscription},
        view::SubnetLease,
    },
};

pub struct Gauges {
    pool_subnets: Family<Labels<3, String>, Gauge>,
    leases: Family<Labels<1>, Gauge>,
    unconnected: Family<Labels<2, String>, Gauge>,
}

impl Gauges {
    pub fn register(metrics: &Metrics) -> Self {
        let pool_subnets_help = "A pool's node subnets, by family and state";
        let leases_help = "SubnetLeases that are ready, not ready, or expired";
        let unconnected_help = "1 for each node whose SubnetLease has Connected=False";
        Self {
            pool_subnets: metrics.register("pool_subnets", pool_subnets_help, Family::default()),
            leases: metrics.register("subnet_leases", leases_help, Family::default()),
            unconnected: metrics.register("node_unconnected", unconnected_help, Family::default()),
        }
    }

    pub fn clear(&self) {
        self.pool_subnets.clear();
        self.leases.clear();
        self.unconnected.clear();
    }

    /// With no `status`, the pool is gone and its series are removed.
    pub fn set_pool_usage(&self, pool: &str, status: Option<&SubnetPoolStatus>) {
        let (ipv4, ipv6) = status.map_or((None, None), |status| (status.ipv4, status.ipv6));
        for (family, usage) in [("ipv4", ipv4), ("ipv6", ipv6)] {
            let (capacity, allocated) = usage.map(|usage| (usage.capacity, usage.allocated)).unzip();
            for (state, count) in [("capacity", capacity), ("allocated", allocated)] {
                let labels = [("pool", pool.into()), ("family", family.into()), ("state", state.into())];
                match count.and_then(|count| count.try_into().ok()) {
                    Some(count) => _ = self.pool_subnets.get_or_create(&labels).set(count),
                    None => _ = self.pool_subnets.remove(&labels),
                }
            }
        }
    }

    /// Counts the leases by state, for as long as the subscription lives.
    pub fn track_lease_states(&self, leases: &Cache<SubnetLease>) -> Subscription {
        let [ready, not_ready, expired] =
            ["ready", "not_ready", "expired"].map(|state| self.leases.get_or_create(&[("state", state)]).clone());
        leases.subscribe(move |change| {
            for (lease, delta) in [(change.old, -1), (change.new, 1)] {
                let Some(lease) = lease else { continue };
                let readiness = if conditions::is_true(&lease.status.conditions, READY) { &ready } else { &not_ready };
                readiness.inc_by(delta);
                if conditions::is_true(&lease.status.conditions, EXPIRED) {
                    expired.inc_by(delta);
                }
            }
        })
    }

    /// Keeps one series for each lease that has `Connected=False`, for as long as the subscription lives.
    pub fn track_unconnected_nodes(&self, leases: &Cache<SubnetLease>) -> Subscription {
        let gauge = self.unconnected.clone();
        let labels = |lease: &SubnetLease| {
            let connected = conditions::find(&lease.status.conditions, CONNECTED)?;
            (connected.status == "False")
                .then(|| [("node", lease.meta.key.name.to_string()), ("reason", connected.reason.clone())])
        };
        leases.subscribe(move |change| {
            let (old, new) = (change.old.and_then(|old| labels(old)), change.new.and_then(|new| labels(new)));
            if let Some(new) = &new {
                gauge.get_or_create(new).set(1);
            }
            if old != new
                && let Some(old) = &old
            {
                gauge.remove(old);
            }
        })
    }
}
