//! The HTTP client of the Consul and Route 53 providers. It follows no redirect.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{Error, invalid};
use crate::{
    api::reasons::dns::DnsReason,
    dns::records::ProviderError,
    util::{
        dialer::Dialer,
        error::root_cause,
        text::clipped,
        tls::{client_identity, provider},
    },
};

const DEADLINE: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 128 << 20;

#[derive(Clone, Debug)]
pub struct Http {
    client: Client<HttpsConnector<Dialer>, Full<Bytes>>,
    dialer: Dialer,
}

/// In PEM.
#[derive(Default)]
pub struct Tls<'a> {
    /// Absent: the system's authorities.
    pub authority: Option<&'a [u8]>,
    pub certificate_and_key: Option<(&'a [u8], &'a [u8])>,
}

impl Http {
    pub fn new(tls: &Tls) -> Result<Self, ProviderError> {
        let unusable = |what: &str| invalid(format!("{what} in the TLS Secret cannot be used. It must be PEM."));
        let certificates = |pem, what| {
            let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            all.ok().filter(|all| !all.is_empty()).ok_or_else(|| unusable(what))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match tls.authority {
            Some(pem) => certificates(pem, "ca.crt")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| invalid(error.to_string()))?;
        let builder = builder.with_root_certificates(roots);
        let config = match tls.certificate_and_key {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| unusable("tls.key"))?;
                let chain = certificates(certificate, "tls.crt")?;
                let identity = client_identity(chain, key).map_err(|_| unusable("The pair of tls.crt and tls.key"))?;
                builder.with_client_cert_resolver(identity)
            }
        };
        let dialer = Dialer::from_environment();
        let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http().enable_http1();
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector.wrap_connector(dialer.clone())),
            dialer,
        })
    }

    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let exchange = async {
            let request = self.dialer.authorized(request.map(Full::new));
            let answer = self.client.request(request).await.map_err(|error| root_cause(&error))?;
            let (head, body) = answer.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| root_cause(&*error))?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let outcome = tokio::time::timeout(DEADLINE, exchange).await.unwrap_or(Err("no answer in time".to_owned()));
        outcome.map_err(|cause| {
            let cure = "Check its address, that it is up, and for https its certificates.";
            Error::down(DnsReason::Unreachable, format!("{server} cannot be reached ({cause}). {cure}"))
        })
    }
}

/// With a scheme and no final slash.
pub fn base_url(text: &str, default_scheme: &str, default_port: Option<u16>) -> Result<String, ProviderError> {
    let text = text.trim().trim_end_matches('/');
    let uri = if text.contains("://") { text.parse() } else { format!("{default_scheme}://{text}").parse::<Uri>() };
    let parts = uri.as_ref().ok().and_then(|uri| Some((uri.scheme_str()?, uri.authority()?, uri)));
    match parts {
        Some((scheme @ ("http" | "https"), host, uri)) if uri.query().is_none() && !host.as_str().contains('@') => {
            // With a scheme it is a URL, whose port is that of the scheme.
            let port = default_port.filter(|_| host.port().is_none() && !text.contains("://"));
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            Ok(format!("{scheme}://{host}{port}{}", uri.path().trim_end_matches('/')))
        }
        // It is not quoted, since it may hold a password.
        _ => {
            Err(invalid("The server's address cannot be used. Write it like https://host:port, with no user or query."))
        }
    }
}

/// The start of a server's message, on one line.
pub fn excerpt(body: &[u8]) -> String {
    clipped(&String::from_utf8_lossy(body).split_whitespace().collect::<Vec<_>>().join(" "), 400)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_no_scheme() {
        for (text, meant) in [
            ("consul", Some("http://consul:8500")),
            (" consul:1234/\n", Some("http://consul:1234")),
            ("[::1]", Some("http://[::1]:8500")),
            ("HTTPS://consul.example.com/api/", Some("https://consul.example.com/api")),
            ("ftp://consul", None),
            ("http://user:password@consul", None),
            ("two words", None),
        ] {
            assert_eq!(base_url(text, "http", Some(8500)).ok().as_deref(), meant, "{text}");
        }
    }
}
