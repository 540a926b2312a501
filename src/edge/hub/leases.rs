//! Renews a node's Lease when its kubelet asks, because a message in the open session takes far fewer bytes than a
//! request to the API server. The hub never renews unasked, so Kubernetes sees a dead kubelet as early as otherwise.

use std::{sync::Once, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::api::Patch;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::{
    daemon::metrics::Metrics,
    edge::protocol::{RENEWAL_TIMEOUT, Renewal},
    k8s::{cluster::Cluster, error::ApiError, key::ObjectKey, kind::LEASE, request::ApiRequest},
    wellknown::NODE_LEASE_NAMESPACE,
};

/// Keeps the renewals from using up the operator's share of the API server. A node that is refused renews by itself.
const MAX_IN_FLIGHT: usize = 32;
/// The same protection against one node. A kubelet renews every 10 s.
const MIN_INTERVAL: Duration = Duration::from_secs(2);

pub struct LeaseRenewer {
    in_flight: Semaphore,
    renewals: Counter,
    failures: Counter,
    warn_of_missing_right: Once,
}

impl LeaseRenewer {
    pub fn new(metrics: &Metrics) -> Self {
        let counter = |name, help| metrics.register(name, help, Counter::default());
        Self {
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            renewals: counter("hub_lease_renewals", "Node Leases that the hub renewed for a kubelet"),
            failures: counter("hub_lease_renewal_failures", "Renewals that the hub left to the node"),
            warn_of_missing_right: Once::new(),
        }
    }

    /// Returns the reply for the node. `not_before` belongs to the node's session.
    pub async fn renew(&self, cluster: &Cluster, node: &str, renewal: Renewal, not_before: &mut Instant) -> Renewal {
        let (time, mut version) = (renewal.time, None);
        if *not_before <= Instant::now()
            && let Ok(_permit) = self.in_flight.try_acquire()
        {
            *not_before = Instant::now() + MIN_INTERVAL;
            match timeout(RENEWAL_TIMEOUT, patch(cluster, node, renewal)).await {
                Ok(Ok(new_version)) => version = new_version,
                Ok(Err(ApiError::Forbidden(_))) => self.warn_of_missing_right.call_once(|| {
                    tracing::warn!(
                        "the operator may not patch Leases in {NODE_LEASE_NAMESPACE}, so idle edge nodes use more \
                         data; apply the Role moorline-edge-leases from config/rbac/edge.yaml"
                    );
                }),
                Ok(Err(error)) => tracing::debug!(node, %error, "cannot renew a node's Lease"),
                Err(_elapsed) => tracing::debug!(node, "the renewal of a node's Lease timed out"),
            }
        }
        if version.is_some() { &self.renewals } else { &self.failures }.inc();
        Renewal { time, resource_version: version.unwrap_or_default() }
    }
}

/// Returns the Lease's new version. The old one is a precondition, so a renewal that arrives late changes nothing.
async fn patch(cluster: &Cluster, node: &str, renewal: Renewal) -> Result<Option<String>, ApiError> {
    let Ok(time) = Timestamp::from_microsecond(renewal.time) else { return Ok(None) };
    let lease = Lease {
        metadata: ObjectMeta { resource_version: Some(renewal.resource_version), ..ObjectMeta::default() },
        spec: Some(LeaseSpec { renew_time: Some(MicroTime(time)), ..LeaseSpec::default() }),
    };
    let request = ApiRequest::patch(&LEASE, &ObjectKey::new(NODE_LEASE_NAMESPACE, node), &Patch::Merge(lease))?;
    Ok(serde_json::from_str::<Lease>(&cluster.call(request).await?)?.metadata.resource_version)
}
