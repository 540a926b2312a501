//! Which certificates the HTTP client trusts and presents.

use std::sync::Arc;

use http::Uri;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        ResolvesClientCert, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

use crate::{
    dns::{providers::invalid, records::ProviderError},
    util::{
        error::Error,
        tls::{client_identity, provider},
    },
};

/// The PEM contents of a TLS Secret.
#[derive(Default)]
pub struct TlsFiles<'a> {
    /// `None` trusts the system's CAs.
    pub ca: Option<&'a [u8]>,
    pub certificate_and_key: Option<(&'a [u8], &'a [u8])>,
}

#[derive(Clone, Default)]
pub struct Tls {
    /// Replaces the system's CAs.
    private_ca: Option<Arc<RootCertStore>>,
    identity: Option<Arc<dyn ResolvesClientCert>>,
}

impl Tls {
    pub fn parse(files: &TlsFiles) -> Result<Self, ProviderError> {
        let mut tls = Self::default();
        if let Some(pem) = files.ca {
            tls.private_ca = Some(root_store(certificates(pem, "ca.crt")?));
        }
        if let Some((certificate, key)) = files.certificate_and_key {
            let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| unusable("tls.key"))?;
            let chain = certificates(certificate, "tls.crt")?;
            tls.identity = Some(client_identity(chain, key).map_err(|_| unusable("The pair of tls.crt and tls.key"))?);
        }
        Ok(tls)
    }

    /// reqwest uses one configuration for both the destination and an https proxy.
    pub fn client_config(&self, destination: &Uri, proxy: Option<&Uri>) -> Result<ClientConfig, Error> {
        let proxy_host = proxy.filter(|proxy| proxy.scheme_str() == Some("https")).and_then(Uri::host);
        let only_proxy_has_tls = proxy_host.is_some() && destination.scheme_str() == Some("http");
        let tls = if only_proxy_has_tls { &Self::default() } else { self };

        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let builder = match (&tls.private_ca, proxy_host) {
            (None, _) => builder.with_root_certificates(system_roots()),
            (Some(ca), Some(proxy_host)) if !destination.host().is_some_and(|h| h.eq_ignore_ascii_case(proxy_host)) => {
                let verifier = VerifierByHost::new(ca.clone(), proxy_host, system_roots())?;
                builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
            (Some(ca), _) => builder.with_root_certificates(ca.clone()),
        };
        Ok(match &tls.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.clone()),
            None => builder.with_no_client_auth(),
        })
    }
}

fn unusable(what: &str) -> ProviderError {
    invalid(format!("{what} in the TLS Secret cannot be used. It must be PEM."))
}

fn certificates(pem: &[u8], key_in_secret: &str) -> Result<Vec<CertificateDer<'static>>, ProviderError> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(unusable(key_in_secret)),
    }
}

fn root_store(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Arc::new(roots)
}

fn system_roots() -> Arc<RootCertStore> {
    root_store(rustls_native_certs::load_native_certs().certs)
}

/// Checks the proxy and the destination each against its own CAs, so that neither set can vouch for the other host.
#[derive(Debug)]
struct VerifierByHost {
    destination: Arc<WebPkiServerVerifier>,
    proxy_name: ServerName<'static>,
    proxy: Arc<WebPkiServerVerifier>,
}

impl VerifierByHost {
    fn new(roots: Arc<RootCertStore>, proxy_host: &str, proxy_roots: Arc<RootCertStore>) -> Result<Self, Error> {
        let verifier = |roots| WebPkiServerVerifier::builder_with_provider(roots, provider()).build();
        let proxy_name = proxy_host.trim_matches(['[', ']']).to_owned().try_into()?;
        Ok(Self { destination: verifier(roots)?, proxy_name, proxy: verifier(proxy_roots)? })
    }
}

impl ServerCertVerifier for VerifierByHost {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verifier = if *name == self.proxy_name { &self.proxy } else { &self.destination };
        verifier.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    // Handshake signatures do not depend on the CAs, so either verifier can check them.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.destination.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.destination.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.destination.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxys_ca_cannot_vouch_for_the_destination_nor_the_reverse() {
        let hosts = ["consul.test", "proxy.test"];
        let self_signed = || rcgen::generate_simple_self_signed(hosts.map(String::from)).unwrap().cert.der().clone();
        let (private, public) = (self_signed(), self_signed());
        let [roots, proxy_roots] = [&private, &public].map(|ca| root_store(vec![ca.clone()]));
        let verifier = VerifierByHost::new(roots, "Proxy.test", proxy_roots).unwrap();
        let accepted_for = |leaf| {
            hosts.map(|host| {
                verifier.verify_server_cert(leaf, &[], &host.try_into().unwrap(), &[], UnixTime::now()).is_ok()
            })
        };
        assert_eq!(accepted_for(&private), [true, false]);
        assert_eq!(accepted_for(&public), [false, true]);
    }
}
