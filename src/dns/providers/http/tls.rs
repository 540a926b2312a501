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
    /// The name to expect in the server's certificate, if that is not the host of its address.
    pub server_name: Option<&'a str>,
}

#[derive(Clone, Default)]
pub struct Tls {
    /// Replaces the system's CAs.
    private_ca: Option<Arc<RootCertStore>>,
    identity: Option<Arc<dyn ResolvesClientCert>>,
    server_name: Option<ServerName<'static>>,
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
        if let Some(name) = files.server_name {
            let unusable = |_| invalid(format!("The TLS server name {name:?} is not a host name. Fix it."));
            tls.server_name = Some(name.to_owned().try_into().map_err(unusable)?);
        }
        Ok(tls)
    }

    /// reqwest uses one configuration for both the destination and an https proxy.
    pub fn client_config(&self, destination: &Uri, proxy: Option<&Uri>) -> Result<ClientConfig, Error> {
        let proxy_host = proxy.filter(|proxy| proxy.scheme_str() == Some("https")).and_then(Uri::host);
        let only_proxy_has_tls = proxy_host.is_some() && destination.scheme_str() == Some("http");
        let tls = if only_proxy_has_tls { &Self::default() } else { self };

        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let roots = tls.private_ca.clone().unwrap_or_else(system_roots);
        let proxy_host = proxy_host.filter(|proxy| !destination.host().is_some_and(|h| h.eq_ignore_ascii_case(proxy)));
        let builder = if tls.server_name.is_some() || (tls.private_ca.is_some() && proxy_host.is_some()) {
            let verifier =
                VerifierByHost::new(roots, tls.server_name.clone(), proxy_host.map(|h| (h, system_roots())))?;
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        } else {
            builder.with_root_certificates(roots)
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
    /// Replaces the host of the destination's address.
    destination_name: Option<ServerName<'static>>,
    proxy: Option<(ServerName<'static>, Arc<WebPkiServerVerifier>)>,
}

impl VerifierByHost {
    fn new(
        roots: Arc<RootCertStore>,
        destination_name: Option<ServerName<'static>>,
        proxy: Option<(&str, Arc<RootCertStore>)>,
    ) -> Result<Self, Error> {
        let verifier = |roots| WebPkiServerVerifier::builder_with_provider(roots, provider()).build();
        let proxy = match proxy {
            Some((host, roots)) => Some((host.trim_matches(['[', ']']).to_owned().try_into()?, verifier(roots)?)),
            None => None,
        };
        Ok(Self { destination: verifier(roots)?, destination_name, proxy })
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
        let (verifier, name) = match &self.proxy {
            Some((proxy_name, proxy)) if name == proxy_name => (proxy, name),
            _ => (&self.destination, self.destination_name.as_ref().unwrap_or(name)),
        };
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
        let verifier = VerifierByHost::new(roots, None, Some(("Proxy.test", proxy_roots))).unwrap();
        let accepted_for = |leaf| {
            hosts.map(|host| {
                verifier.verify_server_cert(leaf, &[], &host.try_into().unwrap(), &[], UnixTime::now()).is_ok()
            })
        };
        assert_eq!(accepted_for(&private), [true, false]);
        assert_eq!(accepted_for(&public), [false, true]);
    }
}
