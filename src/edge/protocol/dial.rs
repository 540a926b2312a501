//! Connects to a hub.

use std::sync::Arc;

use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{GREETING_DEADLINE, HUB_NAME, Hello, frame};
use crate::{
    edge::tls,
    settings::HubUrl,
    util::{
        dialer::{Dialer, Socket},
        error::Error,
        tls::{client_identity, provider},
    },
};

pub type ClientCertificate = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);
pub type HubStream = TlsStream<Socket>;

/// Connects to a hub, verifies it against `authorities`, and sends `hello`.
pub async fn dial(
    dialer: &Dialer,
    url: &HubUrl,
    authorities: &str,
    certificate: Option<ClientCertificate>,
    hello: &Hello,
) -> Result<HubStream, Error> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(tls::roots(authorities));
    let config = match certificate {
        Some((chain, key)) => config.with_client_cert_resolver(client_identity(chain, key)?),
        None => config.with_no_client_auth(),
    };
    let (name, destination) = (ServerName::try_from(HUB_NAME)?, url.to_string().parse()?);
    let greet = async {
        let stream = dialer.clone().connect(destination).await?;
        let mut stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
        frame::send(&mut stream, hello).await?;
        Ok(stream)
    };
    tokio::time::timeout(GREETING_DEADLINE, greet).await.map_err(|_| "no answer in time")?
}
