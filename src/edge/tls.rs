//! Moorline's own certificate authorities: the hub's, and that of each local API.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{NoServerSessionStorage, danger::ClientCertVerifier},
};
use x509_parser::prelude::{FromDer, X509Certificate};

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// In PEM.
#[derive(Clone, PartialEq)]
pub struct Authority {
    pub certificate: String,
    pub key: String,
}

/// Valid from 1970 on, for nodes that boot with no clock.
fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    Ok(params)
}

impl Authority {
    pub fn generate(name: &str) -> Result<Self, Error> {
        let (key, mut params) = (KeyPair::generate()?, params(name, Vec::new())?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Serves under a new certificate for `names`.
    pub fn server(&self, names: Vec<String>, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig, Error> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let key = KeyPair::generate()?;
        let certificate = params("moorline", names)?.signed_by(&key, &issuer)?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        // A resumed session would skip the check of the client's certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the Kubernetes client uses too")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

pub fn roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem.as_bytes()));
    roots
}

/// The node that Kubernetes takes this user for.
pub fn node_of<'a>(user: &str, mut groups: impl Iterator<Item = &'a str>) -> Option<String> {
    let name = user.strip_prefix("system:node:").filter(|name| !name.is_empty() && !name.contains('/'))?;
    groups.any(|group| group == "system:nodes").then(|| name.into())
}

/// The node that a certificate names, and the second in which it expires.
pub fn node_in(certificate: &CertificateDer) -> Option<(String, i64)> {
    let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
    // Of several common names, the API server reads the last.
    let user = parsed.subject().iter_common_name().last()?.as_str().ok()?;
    let node = node_of(user, parsed.subject().iter_organization().filter_map(|group| group.as_str().ok()))?;
    Some((node, parsed.validity().not_after.timestamp()))
}

/// Compares in a time that tells nothing about either.
pub fn same_secret(one: &[u8], other: &[u8]) -> bool {
    let digest = |secret| ring::digest::digest(&ring::digest::SHA256, secret);
    digest(one).as_ref() == digest(other).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificates_are_valid_on_a_clock_that_shows_1970() {
        let pem = Authority::generate("test").unwrap().certificate;
        let der = certificates(pem.as_bytes()).remove(0);
        assert_eq!(X509Certificate::from_der(&der).unwrap().1.validity().not_before.timestamp(), 0);
    }
}
