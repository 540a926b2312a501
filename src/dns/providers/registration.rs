//! The list of providers. A new provider needs one line in each of the five items that are marked REGISTER.

// REGISTER
use super::{Settings, Setup, cloudflare, consul, dns_endpoint, invalid, rfc2136, route53, webhook};
use crate::{api::DnsProviderSpec, dns::records::ProviderError};

/// A provider of any type. `Provider` has an associated type, so it cannot be a trait object.
// REGISTER
pub enum AnyProvider {
    Rfc2136(rfc2136::Rfc2136),
    Consul(consul::Consul),
    Route53(route53::Route53),
    DnsEndpoint(dns_endpoint::DnsEndpoint),
    Cloudflare(cloudflare::Cloudflare),
    Webhook(webhook::Webhook),
}

/// Evaluates `$work` with `$provider` bound to the provider inside an [`AnyProvider`].
// REGISTER
macro_rules! with_provider {
    ($any:expr, |$provider:ident| $work:expr) => {
        match $any {
            $crate::dns::providers::AnyProvider::Rfc2136($provider) => $work,
            $crate::dns::providers::AnyProvider::Consul($provider) => $work,
            $crate::dns::providers::AnyProvider::Route53($provider) => $work,
            $crate::dns::providers::AnyProvider::DnsEndpoint($provider) => $work,
            $crate::dns::providers::AnyProvider::Cloudflare($provider) => $work,
            $crate::dns::providers::AnyProvider::Webhook($provider) => $work,
        }
    };
}
pub(in crate::dns) use with_provider;

impl AnyProvider {
    // REGISTER
    pub async fn new(setup: Setup<'_>) -> Result<Self, ProviderError> {
        use DnsProviderSpec as Spec;
        Ok(match &setup.provider.spec {
            Spec { rfc2136: Some(spec), .. } => Self::Rfc2136(rfc2136::Rfc2136::new(spec, &setup)?),
            Spec { consul: Some(spec), .. } => Self::Consul(consul::Consul::new(spec, &setup)?),
            Spec { route53: Some(spec), .. } => Self::Route53(route53::Route53::new(spec, &setup).await?),
            Spec { dns_endpoint: Some(spec), .. } => Self::DnsEndpoint(dns_endpoint::DnsEndpoint::new(spec, &setup)),
            Spec { cloudflare: Some(spec), .. } => Self::Cloudflare(cloudflare::Cloudflare::new(spec, &setup)?),
            Spec { webhook: Some(spec), .. } => Self::Webhook(webhook::Webhook::new(spec, &setup)?),
            _ => {
                return Err(invalid(
                    "The spec has no provider type that this release knows. Fix it, or upgrade Moorline.",
                ));
            }
        })
    }
}

/// The block of the spec that selects the provider. `None` for the built-in server.
// REGISTER
pub(super) fn settings(spec: &DnsProviderSpec) -> Option<&dyn Settings> {
    match spec {
        DnsProviderSpec { rfc2136: Some(settings), .. } => Some(settings),
        DnsProviderSpec { consul: Some(settings), .. } => Some(settings),
        DnsProviderSpec { route53: Some(settings), .. } => Some(settings),
        DnsProviderSpec { dns_endpoint: Some(settings), .. } => Some(settings),
        DnsProviderSpec { cloudflare: Some(settings), .. } => Some(settings),
        DnsProviderSpec { webhook: Some(settings), .. } => Some(settings),
        _ => None,
    }
}

pub fn type_name(spec: &DnsProviderSpec) -> &'static str {
    settings(spec).map_or("builtin", Settings::type_name)
}

pub fn secret_names(spec: &DnsProviderSpec) -> Vec<&String> {
    settings(spec).map(Settings::secret_names).unwrap_or_default()
}

pub fn needs_keep(spec: &DnsProviderSpec) -> bool {
    settings(spec).is_some_and(Settings::needs_keep)
}
