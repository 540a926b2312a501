//! The fields that the subnet controllers cache of claims and ServiceCIDRs.

use ipnet::IpNet;
use k8s_openapi::{
    api::coordination::v1::LeaseSpec,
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
    /// The agent has stopped cleanly and has not started again. It marks that by setting `spec.leaseDurationSeconds`.
    pub agent_stopped: bool,
    /// `spec.acquireTime`: when the operator created or repaired the claim.
    pub acquired: Option<Timestamp>,
}

impl Claim {
    pub fn decode(subnet: IpNet, json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Lease {
            metadata: Meta,
            #[serde(default)]
            spec: LeaseSpec,
        }
        let Lease { metadata, spec } = serde_json::from_str(json)?;
        Ok(Self {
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
