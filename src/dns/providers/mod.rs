//! The outside places that hold records, behind one trait. The unit of change is one name.

mod consul;
mod dns_endpoint;
mod http;
mod known;
pub mod registry;
mod rfc2136;
mod route53;
mod secrets;
mod session;

use std::{collections::HashMap, sync::Arc};

pub use known::Known;
pub use secrets::{Secret, Secrets, secret_names};
use serde::Serialize;
pub use session::{Round, Session, Task};

use super::{model, model::DesiredRecords, name::Name, records::ProviderError};
use crate::{
    api::reasons::dns::DnsReason,
    controller::writer::Writer,
    k8s::{
        cache::CacheFactory,
        error::{ApiError, ErrorClass},
    },
};

pub trait Provider {
    /// What it has at one name, whoever's that is.
    type Held: Clone;

    /// Another client of the same server, which can read while this one writes.
    fn reader(&self) -> Self;

    /// Cheap, and changes nothing.
    async fn check(&mut self) -> Result<(), Error>;

    /// Reads everything.
    async fn list(&mut self, wanted: &[Name]) -> Result<Survey<Self::Held>, Error>;

    async fn get(&mut self, name: &Name) -> Result<Self::Held, Error>;

    /// What it should have instead, or `None` if all is well. `wanted` has at least one value.
    fn plan(&self, name: &Name, held: &Self::Held, wanted: Option<&DesiredRecords>) -> Planned<Self::Held>;

    /// One line for each value, for `moorline plan`.
    fn describe(name: &Name, held: &Self::Held) -> Vec<String>;

    /// The share of one request that a change takes.
    fn load(change: &Change<Self::Held>) -> f64;

    /// Makes changes whose loads add up to at most 1, or one that is larger.
    async fn apply(&mut self, changes: &[Change<Self::Held>]) -> Result<(), Error>;

    /// Waits for an outside edit, where the provider tells of those.
    async fn edited(&mut self) -> Name {
        std::future::pending().await
    }

    /// The only call for a deleted DnsProvider whose records are to stay.
    async fn keep(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// The last call for a deleted DnsProvider whose records are gone.
    async fn retire(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

pub type Planned<Held> = Result<Option<(Verb, Held)>, ProviderError>;

pub struct Survey<Held> {
    /// The wanted names and all that are marked as ours, as far as they could be read.
    pub held: HashMap<Name, Held>,
    /// Says what could not be read.
    pub remark: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Create,
    Change,
    Adopt,
    Delete,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Change => "change",
            Self::Adopt => "adopt",
            Self::Delete => "delete",
        }
    }
}

pub struct Change<Held> {
    pub name: Name,
    pub verb: Verb,
    pub old: Held,
    pub new: Held,
}

/// A message must be the same each time that its cause is, or the status would never settle.
#[derive(Debug, PartialEq)]
pub enum Error {
    /// Nothing will work until this is mended.
    Down(ProviderError),
    /// This request was refused, and others may go through.
    Rejected(ProviderError),
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        match (&error, error.class()) {
            (ApiError::KindMissing(_), _) => Self::down(
                DnsReason::ZoneRefused,
                "The cluster does not serve DNSEndpoints. Install external-dns's CRD.",
            ),
            (ApiError::Forbidden(_), _) => Self::down(DnsReason::Unauthorized, error.to_string()),
            (_, ErrorClass::Transient) => Self::down(DnsReason::Unreachable, error.to_string()),
            _ => Self::rejected(error.to_string()),
        }
    }
}

impl Error {
    fn down(reason: DnsReason, message: impl Into<String>) -> Self {
        Self::Down(ProviderError::new(reason, message))
    }

    fn rejected(message: impl Into<String>) -> Self {
        Self::Rejected(ProviderError::new(DnsReason::ProviderError, message))
    }

    pub fn into_fault(self) -> ProviderError {
        let (Self::Down(fault) | Self::Rejected(fault)) = self;
        fault
    }
}

fn held_by(rival: &str) -> ProviderError {
    ProviderError::new(
        DnsReason::Conflict,
        format!("A binding holds this name through DnsProvider {rival}. Choose another, or remove it there."),
    )
}

fn invalid(message: impl Into<String>) -> ProviderError {
    ProviderError::new(DnsReason::Invalid, message)
}

/// What a provider is made from.
pub struct Setup<'a> {
    pub provider: &'a Arc<model::Provider>,
    pub owner: &'a str,
    pub secrets: Secrets,
    pub cache_factory: &'a CacheFactory,
    /// `None` for one that only reads.
    pub writer: Option<Writer>,
}

/// A provider of any type.
pub enum Any {
    Rfc2136(rfc2136::Rfc2136),
    Consul(consul::Consul),
    Route53(route53::Route53),
    DnsEndpoint(dns_endpoint::DnsEndpoint),
}

/// Evaluates `$work` with `$provider` bound to the provider inside an [`Any`].
macro_rules! with_provider {
    ($any:expr, |$provider:ident| $work:expr) => {
        match $any {
            $crate::dns::providers::Any::Rfc2136($provider) => $work,
            $crate::dns::providers::Any::Consul($provider) => $work,
            $crate::dns::providers::Any::Route53($provider) => $work,
            $crate::dns::providers::Any::DnsEndpoint($provider) => $work,
        }
    };
}
pub(super) use with_provider;

impl Any {
    pub async fn new(setup: Setup<'_>) -> Result<Self, ProviderError> {
        let spec = &setup.provider.spec;
        match (&spec.rfc2136, &spec.consul, &spec.route53, &spec.dns_endpoint) {
            (Some(spec), ..) => rfc2136::Rfc2136::new(spec, &setup).map(Self::Rfc2136),
            (_, Some(spec), ..) => consul::Consul::new(spec, &setup).map(Self::Consul),
            (_, _, Some(spec), _) => route53::Route53::new(spec, &setup).await.map(Self::Route53),
            (.., Some(spec)) => Ok(Self::DnsEndpoint(dns_endpoint::DnsEndpoint::new(spec, &setup))),
            _ => Err(invalid("It names no server that this release knows. Mend it, or upgrade Moorline.")),
        }
    }
}
