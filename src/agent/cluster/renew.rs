//! Renews this node's claims, which tells the operator that the agent runs.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde::Serialize;

use super::Connection;
use crate::{
    agent::wanted::Grant,
    controller::{queue::Outcome, writer::PatchType},
    k8s::{error::ApiError, kind},
    settings::{Settings, config_key},
    util::jitter::jittered,
    wellknown::claim,
};

const RENEWALS_PER_DURATION: u32 = 4;
/// While the operator asks for heartbeats.
const HEARTBEAT: Duration = Duration::from_secs(10);
const SIGN_OFF_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct Patch {
    spec: Spec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    renew_time: MicroTime,
    /// An agent that stops sets it to 1, as a leader does that gives up its Lease. `None` removes it.
    lease_duration_seconds: Option<u32>,
}

impl Connection {
    pub(super) async fn renew(&self) -> Outcome {
        if !self.patch_claims(None).await? {
            return Ok(None);
        }
        let settings = self.settings.get(&config_key()).unwrap_or_else(|| Settings::default().into());
        let duration = Duration::from(settings.network.lease_duration).max(Duration::from_secs(1));
        let mut interval = duration / RENEWALS_PER_DURATION;
        if self.lease.get(&self.own).is_some_and(|lease| lease.wants_heartbeats) {
            interval = interval.min(HEARTBEAT);
        }
        Ok(Some(jittered(interval)))
    }

    /// Says that the agent stops. If that fails, the peers' probes will tell.
    pub async fn sign_off(&self) {
        let _ = tokio::time::timeout(SIGN_OFF_TIMEOUT, self.patch_claims(Some(1))).await;
    }

    /// Returns whether the node has claims.
    async fn patch_claims(&self, lease_duration_seconds: Option<u32>) -> Result<bool, ApiError> {
        // The claim on a subnet in conflict is another node's.
        let Some(lease) = self.lease.get(&self.own).filter(|lease| lease.grant == Grant::Granted) else {
            return Ok(false);
        };
        for subnet in &lease.subnets {
            let patch = Patch { spec: Spec { renew_time: MicroTime(Timestamp::now()), lease_duration_seconds } };
            let path = kind::LEASE.object_path(&self.cluster.own_key(&claim::name(*subnet)));
            self.cluster.call(PatchType::Merge.call(&kind::LEASE, path, &patch)?).await?;
        }
        Ok(true)
    }
}
