//! The certificate authorities of the hub and of each local API, and how a node is recognised by its credential.

pub mod clients;

use std::{ops::Range, sync::Arc};

use k8s_openapi::api::authentication::v1::UserInfo;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{NoServerSessionStorage, danger::ClientCertVerifier},
};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::util::{error::Error, tls::server_provider};

/// A CA's certificate and private key, in PEM.
#[derive(Clone, PartialEq)]
pub struct Authority {
    pub certificate: String,
    pub key: String,
}

/// Certificates are valid from 1970 on, because a node may boot without a real-time clock.
fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    Ok(params)
}

/// Uses P-256, as the kubelet does. Every handshake signs and verifies with these keys, so they must be fast.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Authority {
    pub fn generate(name: &str) -> Result<Self, Error> {
        let (key, mut params) = (new_key()?, params(name, Vec::new())?);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Derives a secret that every holder of the CA's key can compute, and that reveals nothing about the key.
    pub fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, self.key.as_bytes());
        ring::hmac::sign(&key, purpose.as_bytes()).as_ref().into()
    }

    /// Issues a server certificate for `names`, and returns a TLS configuration that presents it.
    pub fn server(&self, names: Vec<String>, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig, Error> {
        let ca_key = KeyPair::from_pem(&self.key)?;
        let ca_certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes())?;
        let (_, parsed) = X509Certificate::from_der(&ca_certificate)?;
        if *parsed.public_key().subject_public_key.data != *ca_key.public_key_raw() {
            return Err("the key is not that of the certificate".into());
        }
        let issuer = Issuer::from_ca_cert_der(&ca_certificate, ca_key)?;
        let key = new_key()?;
        let certificate = params("moorline", names)?.signed_by(&key, &issuer)?;
        let mut config = ServerConfig::builder_with_provider(server_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        // A resumed session would skip the check of the client's certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

pub fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

pub fn roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem.as_bytes()));
    roots
}

/// The name of the node, if Kubernetes would treat this user as a node.
pub fn node_of(user: &UserInfo) -> Option<String> {
    let name = user.username.as_ref()?.strip_prefix("system:node:");
    let name = name.filter(|name| !name.is_empty() && !name.contains('/'))?;
    user.groups.iter().flatten().any(|group| group == "system:nodes").then(|| name.into())
}

/// The user that a client certificate names, and when the certificate is valid, in Unix seconds.
pub fn user_in(certificate: &CertificateDer) -> Option<(UserInfo, Range<i64>)> {
    let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
    // Of several common names, the API server reads the last.
    let name = parsed.subject().iter_common_name().last()?.as_str().ok()?;
    let groups = parsed.subject().iter_organization().filter_map(|group| group.as_str().ok());
    let groups = groups.chain(["system:authenticated"]).map(String::from).collect();
    let user = UserInfo { username: Some(name.into()), groups: Some(groups), ..UserInfo::default() };
    Some((user, parsed.validity().not_before.timestamp()..parsed.validity().not_after.timestamp()))
}

/// Like [`user_in`], for a certificate that names a node.
pub fn node_in(certificate: &CertificateDer) -> Option<(String, Range<i64>)> {
    let (user, validity) = user_in(certificate)?;
    Some((node_of(&user)?, validity))
}

/// Compares digests, so that the time that the comparison takes reveals nothing about the secrets.
pub fn same_secret(one: &[u8], other: &[u8]) -> bool {
    let digest = |secret| ring::digest::digest(&ring::digest::SHA256, secret);
    digest(one).as_ref() == digest(other).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatched_ca_key_is_refused() {
        let [one, other] = ["one", "other"].map(|name| Authority::generate(name).unwrap());
        let serve = |authority: &Authority| {
            authority.server(Vec::new(), rustls::server::WebPkiClientVerifier::no_client_auth())
        };
        assert!(serve(&one).is_ok());
        assert!(serve(&Authority { key: other.key, ..one }).is_err());
    }

    #[tokio::test]
    async fn a_handshake_uses_x25519_and_takes_one_round_trip() {
        let authority = Authority::generate("test").unwrap();
        let server = authority.server(vec!["hub".into()], rustls::server::WebPkiClientVerifier::no_client_auth());
        let client = rustls::ClientConfig::builder_with_provider(crate::util::tls::provider());
        let client = client.with_safe_default_protocol_versions().unwrap();
        let client = client.with_root_certificates(roots(&authority.certificate)).with_no_client_auth();
        let (one_end, other_end) = tokio::io::duplex(1 << 16);
        let (accepted, _connected) = tokio::try_join!(
            tokio_rustls::TlsAcceptor::from(Arc::new(server.unwrap())).accept(one_end),
            tokio_rustls::TlsConnector::from(Arc::new(client)).connect("hub".try_into().unwrap(), other_end),
        )
        .unwrap();
        let connection = accepted.get_ref().1;
        assert_eq!(connection.negotiated_key_exchange_group().unwrap().name(), rustls::NamedGroup::X25519);
        assert_eq!(connection.handshake_kind(), Some(rustls::HandshakeKind::Full));
    }

    #[test]
    fn certificates_are_valid_from_1970() {
        let pem = Authority::generate("test").unwrap().certificate;
        let der = certificates(pem.as_bytes()).remove(0);
        assert_eq!(X509Certificate::from_der(&der).unwrap().1.validity().not_before.timestamp(), 0);
    }
}
