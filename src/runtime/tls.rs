//! The cryptography of Moorline's own TLS connections.

use std::sync::Arc;

use rustls::{NamedGroup, crypto::CryptoProvider};

/// It prefers X25519. ring's P-384 is so slow that a fleet which reconnects would spend its time on nothing else.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the Kubernetes client uses too")]
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    Arc::new(provider)
}
