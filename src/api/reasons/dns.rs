//! The reasons of DnsBindings and DnsProviders.

/// The reason of a `Ready` condition, of an entry in `status.problems`, or of an Event about DNS.
///
/// Both resources share one enum, because a provider's error also appears on the DnsBindings that it affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString, strum::VariantNames)]
pub enum DnsReason {
    // A DnsBinding is ready.
    /// Every record is published.
    Published,
    /// The records are in DNSEndpoints, for external-dns to publish.
    Delegated,
    /// Only a subset of the addresses is published, because of `maxAddresses`.
    Capped,
    /// No matching node is Ready, so all matching nodes are published.
    NoneReady,
    /// `suspend` is set, so the records stay as they are.
    Suspended,
    /// The binding was generated from another object, and none of its names is in a provider's zone.
    OutOfZone,

    // A DnsProvider is ready.
    /// The external provider can be reached.
    Connected,
    /// The built-in server answers for the zones.
    Serving,
    /// `dryRun` is set. A DnsBinding whose names go to such a provider is not ready, with this reason.
    DryRun,

    // A resource cannot be used as it is written.
    /// The spec, or a Secret or annotation that it depends on, cannot be used.
    Invalid,
    /// A name is not a usable DNS name.
    InvalidName,
    /// The source has no address to publish.
    NoAddresses,
    /// The object that the source refers to does not exist.
    SourceNotFound,
    /// No usable DnsProvider has a zone for the name.
    NoProvider,
    /// The DnsProvider's policy does not allow the name or the namespace.
    NotAllowed,
    /// The name or zone belongs to someone else.
    Conflict,
    /// One DnsBinding expands to too many names or values.
    TooManyNames,
    /// A namespace or the cluster is over one of its limits. Also an Event on an annotated object.
    LimitExceeded,

    // The built-in server answers, but others cannot use it as the DnsProvider intends.
    /// A name server in one of the provider's own zones has no address.
    NoNameserverAddress,
    /// A secondary server refuses NOTIFY.
    NotifyRefused,

    // An external provider fails.
    /// A Secret that the DnsProvider refers to, or a key in it, is missing.
    SecretNotFound,
    /// The provider does not answer, or answers with another protocol.
    Unreachable,
    /// The provider refuses the credentials.
    Unauthorized,
    /// The provider refuses signatures because the clocks differ.
    ClockSkew,
    /// The provider is limiting the rate of requests.
    Throttled,
    /// The provider does not have the zone, or allows no changes to it.
    ZoneRefused,
    /// The provider refused one change, or failed in some other way.
    ProviderError,

    // Only in Events.
    /// A DNS annotation on a Service, Ingress, Pod or Node cannot be used.
    BadAnnotation,
    /// An object has a setting of external-dns or consul-k8s that Moorline does not apply.
    IgnoredAnnotation,
    /// A DnsProvider was deleted while some of its records could not be removed.
    RecordsLeft,
}

impl DnsReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantNames;

    use super::*;

    #[test]
    fn the_released_texts_do_not_change() {
        let released = [
            "Published",
            "Delegated",
            "Capped",
            "NoneReady",
            "Suspended",
            "OutOfZone",
            "Connected",
            "Serving",
            "DryRun",
            "Invalid",
            "InvalidName",
            "NoAddresses",
            "SourceNotFound",
            "NoProvider",
            "NotAllowed",
            "Conflict",
            "TooManyNames",
            "LimitExceeded",
            "NoNameserverAddress",
            "NotifyRefused",
            "SecretNotFound",
            "Unreachable",
            "Unauthorized",
            "ClockSkew",
            "Throttled",
            "ZoneRefused",
            "ProviderError",
            "BadAnnotation",
            "IgnoredAnnotation",
            "RecordsLeft",
        ];
        assert_eq!(DnsReason::VARIANTS, released);
    }
}
