//! How a call to a provider fails.

use crate::{
    api::reasons::dns::DnsReason,
    dns::records::ProviderError,
    k8s::error::{ApiError, ErrorClass},
};

/// The message ends up in a status, so the same cause must always give the same message. Otherwise every retry
/// would rewrite the status.
#[derive(Debug, PartialEq)]
pub enum Error {
    /// No request will work until the cause is fixed.
    Down(ProviderError),
    /// This request was refused, but others may succeed.
    Rejected(ProviderError),
}

impl Error {
    pub(super) fn down(reason: DnsReason, message: impl Into<String>) -> Self {
        Self::Down(ProviderError::new(reason, message))
    }

    pub(super) fn rejected(message: impl Into<String>) -> Self {
        Self::Rejected(ProviderError::new(DnsReason::ProviderError, message))
    }

    pub fn into_fault(self) -> ProviderError {
        let (Self::Down(error) | Self::Rejected(error)) = self;
        error
    }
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

/// The name is in use through another DnsProvider that writes to the same server.
pub fn held_by(other_provider: &str) -> ProviderError {
    let remedy = "Choose another name, or remove it from that binding.";
    let message = format!("A binding holds this name through DnsProvider {other_provider}. {remedy}");
    ProviderError::new(DnsReason::Conflict, message)
}

/// Resolvers would never ask this provider for the name.
pub fn hidden_by_delegation(parent: &str) -> ProviderError {
    let remedy = "Publish the name at the servers that it is delegated to, or remove the NS records.";
    let message = format!("{parent} is delegated to other servers, so this name would not resolve. {remedy}");
    ProviderError::new(DnsReason::ProviderError, message)
}

pub fn invalid(message: impl Into<String>) -> ProviderError {
    ProviderError::new(DnsReason::Invalid, message)
}
