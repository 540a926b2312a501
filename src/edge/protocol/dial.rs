//! Starts a session with a hub.

use super::{Hello, frame};
use crate::{
    hub::{
        GREETING_DEADLINE, Service,
        dial::{ClientCertificate, HubStream, connect},
    },
    settings::HubUrl,
    util::{dialer::Dialer, error::Error},
};

/// Connects to a hub, verifies it against `authorities`, and sends `hello`.
pub async fn dial(
    dialer: &Dialer,
    url: &HubUrl,
    authorities: &str,
    certificate: Option<ClientCertificate>,
    hello: &Hello,
) -> Result<HubStream, Error> {
    let greet = async {
        let mut stream = connect(dialer, url, authorities, certificate, Service::EdgeSync).await?;
        frame::send(&mut stream, hello).await?;
        Ok(stream)
    };
    tokio::time::timeout(GREETING_DEADLINE, greet).await.map_err(|_| "no answer in time")?
}
