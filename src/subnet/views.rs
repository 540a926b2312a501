//! What the subnet loops read of Leases and ServiceCIDRs.

use ipnet::IpNet;
use k8s_openapi::{
    api::coordination::v1::LeaseSpec,
    jiff::{SignedDuration, Timestamp},
};
use serde::Deserialize;

use super::Name;
use crate::{
    api::Cidr,
    k8s::{kind, owner, view::Meta},
};

/// How long a request to make a claim is expected to travel at most.
const LONGEST_CREATION: SignedDuration = SignedDuration::from_secs(2);

/// The Lease that stands for one held subnet.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub subnet: IpNet,
    pub meta: Meta,
    pub holder: String,
    /// Only the agent sets it.
    pub renewed: Option<Timestamp>,
    /// The agent has stopped cleanly, and has not started again.
    pub is_released: bool,
    /// When the operator made the claim or took it over.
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
        let (holder, renewed) = (spec.holder_identity.unwrap_or_default(), spec.renew_time.map(|time| time.0));
        let (is_released, acquired) = (spec.lease_duration_seconds.is_some(), spec.acquire_time.map(|time| time.0));
        Ok(Self { subnet, meta: metadata, holder, renewed, is_released, acquired })
    }

    /// Whether it seems to come from a backup: it has lost its owner, or it is newer than its own content.
    pub fn looks_restored(&self) -> bool {
        let is_copy = self.acquired.is_some_and(|time| self.meta.created.duration_since(time) > LONGEST_CREATION);
        self.is_ours() && (self.meta.controller.is_none() || is_copy)
    }

    fn controlling_lease(&self) -> Option<&str> {
        self.meta.controller.as_ref()?.name_if(&kind::SUBNET_LEASE)
    }

    /// The node that it is for. Editing the holder does not hand a claim over.
    pub fn node(&self) -> Name {
        self.controlling_lease().unwrap_or(&self.holder).into()
    }

    /// A Lease that someone else gave a claim's name blocks its subnet, and is never deleted.
    pub fn is_ours(&self) -> bool {
        self.controlling_lease().is_some() || owner::has_our_label(&self.meta.labels)
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceRange {
    pub spec: ServiceRangeSpec,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceRangeSpec {
    pub cidrs: Vec<Cidr>,
}
