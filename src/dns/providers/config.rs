//! Parses the parts of a DnsProvider's spec that are needed without a connection to the provider.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{Settings, invalid, policy::Policy, registration::settings};
use crate::{
    api::DnsProviderSpec,
    dns::{
        address::ServerAddress,
        name::{self, Name},
        records::{ProviderError, Type},
        sources::SourceFilter,
    },
    k8s::selector::{Labels, Selector},
};

/// The provider of the built-in server's default zone, which needs no DnsProvider. No object can have this name.
pub const DEFAULT_PROVIDER: &str = "(built-in)";

/// One version of a DnsProvider, parsed.
#[derive(Debug)]
pub struct ProviderConfig {
    pub name: Arc<str>,
    pub uid: String,
    pub created: Timestamp,
    pub deleting: bool,
    pub spec: DnsProviderSpec,
    pub zones: Vec<Name>,
    /// Zones that earlier versions of the spec had. They may still contain Moorline's records.
    pub former_zones: Vec<Name>,
    /// `builtin.nameservers`.
    pub nameservers: Vec<Name>,
    /// `builtin.notify`.
    pub secondaries: Vec<ServerAddress>,
    /// Describes a list entry that could not be parsed. The other entries still apply, so that a typo withdraws as
    /// few records as possible.
    pub invalid_entry: Option<String>,
    /// `spec.sources`.
    pub sources: Option<SourceFilter>,
    policy: Policy,
}

/// Equal configurations were parsed from the same version of the same object.
impl PartialEq for ProviderConfig {
    fn eq(&self, other: &Self) -> bool {
        (&self.spec, self.deleting, self.created, &self.uid) == (&other.spec, other.deleting, other.created, &other.uid)
    }
}

impl ProviderConfig {
    /// The error is a message for the `Ready` condition. The caller fills in the fields that come from metadata.
    pub fn parse(name: Arc<str>, spec: DnsProviderSpec) -> Result<Self, String> {
        let builtin = spec.builtin.clone().unwrap_or_default();
        let mut invalid_entry = None;
        let zones = parse_list("zones", &spec.zones, Name::host, &mut invalid_entry);
        let nameservers = parse_list("nameservers", &builtin.nameservers, Name::host, &mut invalid_entry);
        let secondaries = parse_list("notify", &builtin.notify, ServerAddress::parse, &mut invalid_entry);
        let patterns = spec.allowed_names.as_ref();
        let policy = Policy {
            namespaces: Selector::new(Some(&spec.namespace_selector))?,
            patterns: patterns.map(|texts| parse_list("allowedNames", texts, name::normalized, &mut invalid_entry)),
            types: spec.allowed_types.clone().unwrap_or(Type::WHOLE_SET.into()),
        };
        let sources = spec.sources.as_ref().map(SourceFilter::parse).transpose()?;
        Ok(Self {
            name,
            uid: String::new(),
            created: Timestamp::MAX,
            deleting: false,
            spec,
            zones,
            former_zones: Vec::new(),
            nameservers,
            secondaries,
            invalid_entry,
            sources,
            policy,
        })
    }

    /// Skips the zones that the spec still has.
    pub fn add_former_zones(&mut self, earlier_zones: impl Iterator<Item = Name>) {
        for zone in earlier_zones {
            if !self.zones.contains(&zone) && !self.former_zones.contains(&zone) {
                self.former_zones.push(zone);
            }
        }
    }

    /// Fails while the spec has a bad entry. The names in a misspelt zone would look unwanted and be deleted, so
    /// nothing is written to the provider until the spec is fixed.
    pub fn check_usable(&self) -> Result<(), ProviderError> {
        match &self.invalid_entry {
            Some(message) if !self.deleting => Err(invalid(message)),
            _ => Ok(()),
        }
    }

    pub fn is_builtin(&self) -> bool {
        self.spec.builtin.is_some()
    }

    /// Whether the built-in server answers from this provider's records.
    pub fn is_served(&self) -> bool {
        self.is_builtin() && !self.spec.dry_run
    }

    pub fn priority(&self) -> i32 {
        self.spec.priority.unwrap_or(0)
    }

    /// The most addresses, per name and IP family, that one atomic change can carry.
    pub fn address_limit(&self) -> u32 {
        settings(&self.spec).map_or(u32::MAX, Settings::address_limit)
    }

    pub fn has_conditional_writes(&self) -> bool {
        settings(&self.spec).is_some_and(Settings::has_conditional_writes)
    }

    pub fn takes_host_at_apex(&self) -> bool {
        settings(&self.spec).is_some_and(Settings::takes_host_at_apex)
    }

    pub fn serves_namespace(&self, labels: &Labels) -> bool {
        self.policy.namespaces.matches(labels)
    }

    pub fn allows_type(&self, type_: Type) -> bool {
        self.policy.types.contains(&type_)
    }

    pub fn admit_type(&self, type_: Type) -> Result<(), ProviderError> {
        self.policy.check_type(&self.name, type_)
    }

    /// Checks that a binding in `namespace`, which has these labels, may publish `name` here.
    pub fn admit(&self, name: &Name, namespace: &str, labels: &Labels) -> Result<(), ProviderError> {
        self.policy.check(&self.name, name, namespace, labels)
    }
}

/// Skips the entries that cannot be parsed, and describes the last of them in `problem`.
fn parse_list<T>(
    field: &str,
    entries: &[String],
    parse: fn(&str) -> Result<T, String>,
    problem: &mut Option<String>,
) -> Vec<T> {
    let mut parsed = Vec::new();
    for entry in entries {
        match parse(entry) {
            Ok(value) => parsed.push(value),
            Err(cause) => *problem = Some(format!("{entry:?} in {field} cannot be used: {cause}. Fix the entry.")),
        }
    }
    parsed
}
