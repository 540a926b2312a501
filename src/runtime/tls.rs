//! The one source of cryptography for every TLS connection.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the Kubernetes client uses too")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
