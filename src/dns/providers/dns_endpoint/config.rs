//! `spec.dnsEndpoint` needs no parsing and no Secret, because this provider writes to the cluster itself.

use crate::{api::DnsEndpointProvider, dns::providers::Settings};

impl Settings for DnsEndpointProvider {
    fn type_name(&self) -> &'static str {
        "dnsEndpoint"
    }

    fn secret_names(&self) -> Vec<&String> {
        Vec::new()
    }

    /// external-dns and its provider decide what becomes of it.
    fn takes_host_at_apex(&self) -> bool {
        true
    }

    /// The garbage collector would delete the DNSEndpoints with their owner.
    fn needs_keep(&self) -> bool {
        true
    }
}
