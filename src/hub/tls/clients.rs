//! Checks client certificates as the API server does. That includes X.509 version 1, which rustls cannot read.

use std::{sync::Arc, time::Duration};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::{
    oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA},
    prelude::{ASN1Time, FromDer, X509Certificate, X509Version},
};

use crate::util::{error::Error, tls::provider};

/// Accepts callers with no certificate, and those whose certificate comes from one of the cluster's client CAs.
///
/// An expired certificate passes too. The hub refuses it after the handshake, and can then report the cause on the Node.
#[derive(Debug)]
pub struct ClusterClients {
    standard: Arc<dyn ClientCertVerifier>,
    authorities: Vec<CertificateDer<'static>>,
}

impl ClusterClients {
    pub fn verifier(authorities: &str) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        let roots = super::roots(authorities);
        if roots.is_empty() {
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        let standard = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
        let authorities = super::certificates(authorities.as_bytes());
        Ok(Arc::new(Self { standard: standard.allow_unauthenticated().build()?, authorities }))
    }

    /// A version 1 certificate has no extensions, so its dates and its signature are all that there is to check.
    fn verify_version_1(&self, certificate: &X509Certificate, now: UnixTime) -> Result<(), CertificateError> {
        let now = i64::try_from(now.as_secs()).ok().and_then(|now| ASN1Time::from_timestamp(now).ok());
        if !now.is_some_and(|now| certificate.validity().is_valid_at(now)) {
            return Err(CertificateError::Expired);
        }
        let uses_sha1 = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&certificate.signature_algorithm.algorithm);
        if uses_sha1 || !certificate.extensions().is_empty() {
            return Err(CertificateError::BadEncoding);
        }
        let mut authorities = self.authorities.iter().filter_map(|authority| parse(authority).ok());
        let is_signed = authorities.any(|authority| {
            authority.subject().as_raw() == certificate.issuer().as_raw()
                && certificate.verify_signature(Some(authority.public_key())).is_ok()
        });
        if is_signed { Ok(()) } else { Err(CertificateError::UnknownIssuer) }
    }
}

fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, CertificateError> {
    X509Certificate::from_der(certificate).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding)
}

/// Checks that a TLS 1.3 caller holds the key of its certificate, whatever the certificate's version.
pub fn verify_possession(
    message: &[u8],
    certificate: &CertificateDer,
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let key = parse(certificate)?.tbs_certificate.subject_pki.raw.into();
    verify_tls13_signature_with_raw_key(message, &key, signature, &provider().signature_verification_algorithms)
}

impl ClientCertVerifier for ClusterClients {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.standard.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let parsed = parse(certificate)?;
        let expiry = Duration::from_secs(parsed.validity().not_after.timestamp().try_into().unwrap_or(0));
        // Checks an expired certificate as of the last moment at which it was valid.
        let now = now.min(UnixTime::since_unix_epoch(expiry));
        if parsed.version() != X509Version::V1 {
            return self.standard.verify_client_cert(certificate, intermediates, now);
        }
        self.verify_version_1(&parsed, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_possession(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
