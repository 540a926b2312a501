//! The certificate by which a node's neighbours know it. They learn its fingerprint from the cloud.
//!
//! It is not the kubelet's certificate, so it works when that has expired, and for a node that has only a token.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{
    ClientConfig, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::NoServerSessionStorage,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{
    edge::node::{auth::AnyCertificate, state_dir::StateDir},
    hub::tls::{Authority, user_in},
    util::{
        error::Error,
        tls::{provider, server_provider},
    },
};

const FILE: &str = "site.pem";

pub struct Identity {
    pub fingerprint: String,
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

pub fn fingerprint(certificate: &CertificateDer) -> String {
    BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, certificate))
}

impl Identity {
    /// Makes a new certificate if the saved one is missing or unusable.
    pub fn load(state_dir: &StateDir, node: &str) -> Result<Self, Error> {
        if let Some(Ok(saved)) = state_dir.read(FILE).map(|pem| Self::from_pem(&pem, node)) {
            return Ok(saved);
        }
        let Authority { certificate, key } = Authority::generate(node)?;
        let pem = certificate + &key;
        state_dir.write(FILE, &pem)?;
        Self::from_pem(&pem, node)
    }

    fn from_pem(pem: &str, node: &str) -> Result<Self, Error> {
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
        // Machines that were cloned from one disk image must not share a key.
        if user_in(&certificate).and_then(|(user, _)| user.username).as_deref() != Some(node) {
            return Err("the certificate is that of another node".into());
        }
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
        let mut server = ServerConfig::builder_with_provider(server_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(AnyCertificate))
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        (server.session_storage, server.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_client_auth_cert(vec![certificate.clone()], key)?;
        let (acceptor, connector) = (Arc::new(server).into(), Arc::new(client).into());
        Ok(Self { fingerprint: fingerprint(&certificate), acceptor, connector })
    }
}
