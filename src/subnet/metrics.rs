//! The Events and the gauge that follow a lease's `Connected`.

use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{
    api::SubnetLeaseStatus,
    controller::{
        conditions,
        conditions::{CONNECTED, NO_AGENT},
        events::Severity,
        writer::Writer,
    },
    daemon::metrics::Labels,
    k8s::{
        cache::{Cache, Subscription},
        kind,
        view::SubnetLease,
    },
};

/// Records an Event if `written`, the status that has replaced that of `lease`, changes the condition.
pub async fn record_change(writer: &Writer, lease: &SubnetLease, written: &SubnetLeaseStatus) {
    let Some(new) = conditions::find(&written.conditions, CONNECTED) else { return };
    let is_change = match conditions::find(&lease.status.conditions, CONNECTED) {
        Some(old) => (&old.status, &old.reason) != (&new.status, &new.reason),
        // Every node has no agent at first, and an Event for each would add to the writes of a large join.
        None => new.status == "False" && new.reason != NO_AGENT,
    };
    if is_change {
        let severity = if new.status == "False" { Severity::Warning } else { Severity::Normal };
        writer.record(lease.meta.identity(&kind::SUBNET_LEASE), severity, &new.reason, &new.message).await;
    }
}

/// Keeps one series for each lease whose condition is False.
pub fn measure(leases: &Cache<SubnetLease>, gauge: &Family<Labels<2, String>, Gauge>) -> Subscription {
    let gauge = gauge.clone();
    let labels = |lease: &SubnetLease| {
        let failing = conditions::find(&lease.status.conditions, CONNECTED).filter(|found| found.status == "False")?;
        Some([("node", lease.meta.key.name.to_string()), ("reason", failing.reason.clone())])
    };
    leases.subscribe(move |change| {
        let (old, new) = (change.old.and_then(|old| labels(old)), change.new.and_then(|new| labels(new)));
        if let Some(new) = &new {
            gauge.get_or_create(new).set(1);
        }
        if let Some(old) = old.filter(|old| Some(old) != new.as_ref()) {
            gauge.remove(&old);
        }
    })
}
