//! Opens a TLS connection to a hub.

use std::sync::Arc;

use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Service, tls};
use crate::{
    settings::HubUrl,
    util::{
        dialer::{Dialer, Socket},
        error::Error,
        tls::{client_identity, provider},
    },
    wellknown::hub::HUB_NAME,
};

pub type ClientCertificate = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);
pub type HubStream = TlsStream<Socket>;

/// Verifies the hub against `authorities`. The caller sets the deadline.
pub async fn connect(
    dialer: &Dialer,
    url: &HubUrl,
    authorities: &str,
    certificate: Option<ClientCertificate>,
    service: Service,
) -> Result<HubStream, Error> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(tls::roots(authorities));
    let mut config = match certificate {
        Some((chain, key)) => config.with_client_cert_resolver(client_identity(chain, key)?),
        None => config.with_no_client_auth(),
    };
    config.alpn_protocols.extend(service.alpn().map(Vec::from));
    let stream = dialer.clone().connect(url.to_string().parse()?).await?;
    Ok(TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(HUB_NAME)?, stream).await?)
}
