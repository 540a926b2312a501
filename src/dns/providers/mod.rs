//! The external systems that store DNS records, behind the [`Provider`] trait. The unit of change is one name.
//!
//! # Adding a provider
//!
//! 1. In `api/dns_provider.rs`, add its settings to `DnsProviderSpec`. Name it in the validation rule there, in that
//!    rule's message, and in the description of `status.type`.
//! 2. Create a folder here with two files, and declare it below. `config.rs` implements [`Settings`] for those
//!    settings, and parses them and their Secrets. `mod.rs` implements [`Provider`], and has a constructor
//!    `new(settings, &Setup)`.
//! 3. Add it to each item in `registration.rs` that is marked REGISTER.
//! 4. If it writes Kubernetes objects, add the permissions to `install/rbac/dns.rs`. Then run `make manifests`.
//! 5. Add a test to `tests/cluster/dns/conformance.rs`. Its server goes into `tests/support/src/servers/`, and
//!    `scripts/setup/dns.sh` installs that server.
//! 6. Describe it in `docs/reference/dns-providers.md`, and add a manifest to `examples/`.
//!
//! The model assumes that a provider stores ordinary zones. Consul does not, and `dns/model/shape.rs` and
//! `dns/model/size.rs` have its exceptions.
//!
//! [`http`] is the client for an HTTP API. [`registry`] tracks ownership with TXT records, for any provider that
//! stores ordinary zones. [`Session`] batches changes and isolates a rejected one, so a provider does neither.

mod cloudflare;
mod consul;
mod dns_endpoint;
mod rfc2136;
mod route53;
mod webhook;

mod config;
mod error;
mod http;
mod known;
mod policy;
mod rate_limit;
mod registration;
pub mod registry;
mod secrets;
mod session;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

pub use config::{DEFAULT_PROVIDER, ProviderConfig};
pub use consul::check_meta as check_consul_meta;
pub use error::{Error, hidden_by_delegation};
use error::{held_by, invalid};
pub use known::Known;
pub(super) use registration::with_provider;
pub use registration::{AnyProvider, needs_keep, secret_names, type_name};
pub use secrets::{Secret, Secrets};
use serde::Serialize;
pub use session::{Round, Session, Task};

use super::{model::DesiredRecords, name::Name, records::ProviderError};
use crate::{controller::writer::Writer, k8s::cache::CacheFactory};

/// One provider's own block of a DnsProvider's spec, such as `spec.consul`.
trait Settings {
    /// The name of the block's field, which `status.type` shows.
    fn type_name(&self) -> &'static str;

    /// The Secrets that the block refers to. They are watched, and passed to the provider in [`Setup::secrets`].
    fn secret_names(&self) -> Vec<&String>;

    /// The most addresses, per name and IP family, that one atomic change can carry.
    fn address_limit(&self) -> u32 {
        u32::MAX
    }

    /// Whether a write can be made to fail if someone else has changed the name since it was read.
    fn has_conditional_writes(&self) -> bool {
        false
    }

    /// Whether the apex of a zone may point at a host name, which the provider then resolves itself.
    fn takes_host_at_apex(&self) -> bool {
        false
    }

    /// Whether retaining the records takes a call to [`Provider::keep`]. If not, deleting a DnsProvider that retains
    /// its records needs neither a connection nor credentials.
    fn needs_keep(&self) -> bool {
        false
    }
}

/// Everything that a provider is constructed from.
pub struct Setup<'a> {
    pub provider: &'a Arc<ProviderConfig>,
    /// The owner ID that marks this cluster's records.
    pub owner: &'a str,
    pub secrets: Secrets,
    pub cache_factory: &'a CacheFactory,
    /// `None` if the provider is only read, as by `moorline plan`.
    pub writer: Option<Writer>,
}

/// A client of one external system.
pub trait Provider {
    /// What the system holds at one name, in the provider's own terms. It may include other owners' records.
    type Held: Clone;

    /// Whether requests count against an allowance, so that few may be spent on finding the bad change in a batch.
    const IS_METERED: bool = false;

    /// A second client of the same system, so that a slow listing delays no write.
    fn reader(&self) -> Self;

    /// Checks that the system is reachable and accepts the credentials. It must be cheap and change nothing.
    async fn check(&mut self) -> Result<(), Error>;

    /// Reads the `wanted` names and every name that this provider owns.
    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<Self::Held>, Error>;

    /// Reads one name.
    async fn get(&mut self, name: &Name) -> Result<Self::Held, Error>;

    /// Decides, without I/O, what the name should hold. `wanted` has at least one value, or is `None` to delete.
    fn plan(&self, name: &Name, held: &Self::Held, wanted: Option<&DesiredRecords>) -> Planned<Self::Held>;

    /// Lets the system amend a planned change to what it would store. Returns whether anything is left to change.
    async fn adjust(&mut self, _change: &mut Change<Self::Held>) -> Result<bool, Error> {
        Ok(true)
    }

    /// Whether other clusters write to the name too, so that a rejection may only mean that one of them was quicker.
    fn is_contended(_change: &Change<Self::Held>) -> bool {
        false
    }

    /// One line for each value, for `moorline plan`.
    fn describe(name: &Name, held: &Self::Held) -> Vec<String>;

    /// The fraction of one request's capacity that a change takes up.
    fn request_share(change: &Change<Self::Held>) -> f64;

    /// Writes a batch of changes whose shares add up to at most 1, or a single larger change. On success it may
    /// add to each `new` what only the system's response tells, such as IDs.
    async fn apply(&mut self, changes: &mut [Change<Self::Held>]) -> Result<(), Error>;

    /// Waits until a name is edited, if the system can be watched. Otherwise the periodic resync finds the edit.
    async fn edited(&mut self) -> Name {
        std::future::pending().await
    }

    /// Lets the records outlive a deleted DnsProvider that retains them. It is called only if
    /// [`Settings::needs_keep`] says so, and no other method is called then.
    async fn keep(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Cleans up after the last record of a deleted DnsProvider has been removed.
    async fn retire(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

/// The action to take and what the name holds afterwards. `None` if the name needs no change.
pub type Planned<Held> = Result<Option<(Verb, Held)>, ProviderError>;

/// The result of [`Provider::list`].
pub struct Listing<Held> {
    /// A wanted name is absent only if it could not be listed. The caller then uses [`Provider::get`].
    pub held: HashMap<Name, Held>,
    /// Tells the user what could not be listed. Empty if the listing is complete.
    pub remark: String,
    /// The record sets of the owners in `adopt.owners`. It is filled only for a provider that has no writer.
    pub adoptable: Vec<registry::AdoptableSet>,
    /// The zones that may still have our records for names which now belong to a parent or a child zone.
    pub zones_with_moved_names: BTreeSet<Name>,
}

impl<Held> Listing<Held> {
    fn complete(held: HashMap<Name, Held>) -> Self {
        Self { held, remark: String::new(), adoptable: Vec::new(), zones_with_moved_names: BTreeSet::new() }
    }

    fn map<T>(self, convert: impl Fn(Held) -> T) -> Listing<T> {
        let Self { held, remark, adoptable, zones_with_moved_names } = self;
        let held = held.into_iter().map(|(name, held)| (name, convert(held))).collect();
        Listing { held, remark, adoptable, zones_with_moved_names }
    }
}

/// What a change does to a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Create,
    Change,
    /// Takes the name over from external-dns, another owner ID or another DnsProvider.
    Adopt,
    Delete,
    /// Removes some of our values from a name that is in conflict. The name must then be planned again.
    Withdraw,
    /// Leaves the records, and marks them as external-dns's.
    HandBack,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether the name is no longer Moorline's afterwards.
    pub fn releases_name(self) -> bool {
        matches!(self, Self::Delete | Self::HandBack)
    }
}

pub struct Change<Held> {
    pub name: Name,
    pub verb: Verb,
    pub old: Held,
    pub new: Held,
}
