//! Renews the Leases that claim this node's subnets, which tells the operator that the agent is running.

use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::api::Patch;
use serde::Serialize;

use crate::{
    k8s::{cluster::Cluster, error::ApiError, kind, request::ApiRequest},
    wellknown::claim,
};

const RENEWALS_PER_DURATION: u32 = 4;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// The operator asks for heartbeats while no peer's probes can vouch for this agent.
pub fn renewal_interval(lease_duration: Duration, wants_heartbeats: bool) -> Duration {
    let interval = lease_duration.max(Duration::from_secs(1)) / RENEWALS_PER_DURATION;
    if wants_heartbeats { interval.min(HEARTBEAT_INTERVAL) } else { interval }
}

pub async fn renew(cluster: &Cluster, subnets: &[IpNet]) -> Result<(), ApiError> {
    patch(cluster, subnets, None).await
}

/// Sets `leaseDurationSeconds` to 1, as a leader does when it gives up its Lease. The next renewal removes the field.
pub async fn mark_stopped(cluster: &Cluster, subnets: &[IpNet]) -> Result<(), ApiError> {
    patch(cluster, subnets, Some(1)).await
}

async fn patch(cluster: &Cluster, subnets: &[IpNet], duration_seconds: Option<u32>) -> Result<(), ApiError> {
    #[derive(Serialize)]
    struct Body {
        spec: Spec,
    }
    /// Unlike `LeaseSpec`, it sends `None` as null, which removes the field.
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        renew_time: MicroTime,
        lease_duration_seconds: Option<u32>,
    }
    for subnet in subnets {
        let spec = Spec { renew_time: MicroTime(Timestamp::now()), lease_duration_seconds: duration_seconds };
        let key = cluster.own_key(&claim::name(*subnet));
        cluster.call(ApiRequest::patch(&kind::LEASE, &key, &Patch::Merge(Body { spec }))?).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heartbeats_only_ever_shorten_the_interval() {
        let seconds = |duration, heartbeats| renewal_interval(Duration::from_secs(duration), heartbeats).as_secs();
        assert_eq!([seconds(400, false), seconds(400, true), seconds(8, true)], [100, 10, 2]);
    }
}
