//! The cryptography of Moorline's own TLS connections.

use std::sync::Arc;

use rustls::{
    NamedGroup,
    client::ResolvesClientCert,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer},
    sign::{CertifiedKey, SingleCertAndKey},
};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::error::Error;

/// The provider prefers X25519. ring's P-384 is so slow that a fleet which reconnects would spend its time on nothing else.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the Kubernetes client uses too")]
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    Arc::new(provider)
}

/// A rustls server ignores both sides' order of preference, and would ask each client to start again with P-384. Every
/// client of TLS 1.3 must support P-256, so none is lost by leaving P-384 out.
pub fn server_provider() -> Arc<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(provider());
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    Arc::new(provider)
}

/// A client certificate of any X.509 version. rustls's own check that the key fits the certificate refuses version 1,
/// which `openssl x509 -req` makes and Kubernetes accepts.
pub fn client_identity(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<Arc<dyn ResolvesClientCert>, Error> {
    let key = provider().key_provider.load_private_key(key).map_err(|_| {
        "the client key is of a kind that Moorline cannot use; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
    })?;
    let own = chain.first().and_then(|own| X509Certificate::from_der(own).ok());
    let (_, own) = own.ok_or("the client certificate is not a PEM certificate")?;
    if key.public_key().is_some_and(|public_key| *public_key != *own.public_key().raw) {
        return Err("the client key does not belong to the client certificate".into());
    }
    Ok(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))))
}
