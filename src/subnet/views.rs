//! The fields that the subnet controllers cache of claims and ServiceCIDRs.

use ipnet::IpNet;
use k8s_openapi::{
    api::coordination::v1::LeaseSpec,
    apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry,
    jiff::{SignedDuration, Timestamp},
};
use serde::Deserialize;

use super::Name;
use crate::{
    api::Cidr,
    k8s::{cache::ViewOf, kind, kind::Untyped, owner, view::Meta},
};

/// The longest expected delay between the operator's setting `acquireTime` and the API server's storing the claim.
const MAX_CREATION_DELAY: SignedDuration = SignedDuration::from_secs(2);

/// The `coordination.k8s.io` Lease that records which node holds one subnet.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub subnet: IpNet,
    pub meta: Meta,
    pub holder: String,
    /// `spec.renewTime`, which only the agent sets.
    pub renewed: Option<Timestamp>,
    /// When the API server stored that renewal. Unlike `renewed`, it does not depend on the node's clock.
    pub renewal_stored: Option<Timestamp>,
    /// The agent has stopped cleanly and has not started again. It marks that by setting `spec.leaseDurationSeconds`.
    pub agent_stopped: bool,
    /// `spec.acquireTime`: when the operator created or repaired the claim.
    pub acquired: Option<Timestamp>,
}

impl Claim {
    pub fn decode(subnet: IpNet, json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Stored {
            metadata: Meta,
            #[serde(default)]
            spec: LeaseSpec,
        }
        let Stored { metadata, spec } = serde_json::from_str(json)?;
        // The second pass is skipped while subnets are allocated, because a new claim has no renewal.
        let renewal_stored = if spec.renew_time.is_some() { time_of_renewal(json)? } else { None };
        // A restore writes every field as it creates the claim, and that is no renewal.
        let is_after_creation = |time: &Timestamp| time.duration_since(metadata.created) > MAX_CREATION_DELAY;
        Ok(Self {
            renewal_stored: renewal_stored.filter(is_after_creation),
            subnet,
            meta: metadata,
            holder: spec.holder_identity.unwrap_or_default(),
            renewed: spec.renew_time.map(|time| time.0),
            agent_stopped: spec.lease_duration_seconds.is_some(),
            acquired: spec.acquire_time.map(|time| time.0),
        })
    }

    /// Whether the claim seems to be from a backup: it has no owner, or was created well after its `acquireTime`.
    pub fn looks_restored(&self) -> bool {
        let is_copy = self.acquired.is_some_and(|time| self.meta.created.duration_since(time) > MAX_CREATION_DELAY);
        self.is_ours() && (self.meta.controller.is_none() || is_copy)
    }

    fn controlling_lease(&self) -> Option<&str> {
        self.meta.controller.as_ref()?.name_if(&kind::SUBNET_LEASE)
    }

    /// The node that the claim belongs to. The owner reference decides, so editing the holder transfers nothing.
    pub fn node(&self) -> Name {
        self.controlling_lease().unwrap_or(&self.holder).into()
    }

    /// False for someone else's Lease that merely has a claim's name. It blocks the subnet, and is never deleted.
    pub fn is_ours(&self) -> bool {
        self.controlling_lease().is_some() || owner::has_our_label(&self.meta.labels)
    }
}

/// The API server records in `managedFields` when each client last changed its fields.
fn time_of_renewal(json: &str) -> serde_json::Result<Option<Timestamp>> {
    #[derive(Deserialize)]
    struct Stored {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        managed_fields: Option<Vec<ManagedFieldsEntry>>,
    }
    let renews = |entry: &ManagedFieldsEntry| {
        entry.fields_v1.as_ref().is_some_and(|fields| fields.0.pointer("/f:spec/f:renewTime").is_some())
    };
    let managers = serde_json::from_str::<Stored>(json)?.metadata.managed_fields.unwrap_or_default();
    let time = managers.into_iter().filter(renews).filter_map(|entry| entry.time).max();
    // The record leaves out fractions of a second.
    Ok(time.and_then(|time| time.0.checked_add(SignedDuration::from_secs(1)).ok()))
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceCidr {
    pub spec: ServiceCidrSpec,
}

impl ViewOf<Untyped> for ServiceCidr {}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<Cidr>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_api_servers_record_dates_a_renewal_but_not_a_restore() {
        let stored_at = |time: &str| {
            let managers = json!([
                {"time": "2030-01-09T00:00:00Z", "fieldsV1": {"f:spec": {"f:holderIdentity": {}}}},
                {"time": time, "fieldsV1": {"f:spec": {"f:renewTime": {}}}},
            ]);
            let metadata = json!({"name": "a", "creationTimestamp": "2030-01-01T00:00:00Z", "managedFields": managers});
            let lease = json!({"metadata": metadata, "spec": {"renewTime": "1970-01-01T00:05:00.000000Z"}});
            let claim = Claim::decode("10.0.0.0/24".parse().unwrap(), &lease.to_string()).unwrap();
            claim.renewal_stored.map(|time| time.to_string())
        };
        assert_eq!(stored_at("2030-01-02T00:00:00Z").as_deref(), Some("2030-01-02T00:00:01Z"));
        assert_eq!(stored_at("2030-01-01T00:00:00Z"), None);
    }
}
