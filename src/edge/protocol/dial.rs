//! Starts a session with a hub, or a stream through it.

use super::{Hello, Trust, frame};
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
        let service = if hello.request.is_some() { Service::EdgeStream } else { Service::EdgeSync };
        let mut stream = connect(dialer, url, authorities, certificate, service).await?;
        // A hub of release 0.1 ignores ALPN, and would take a request for the start of a session.
        if service == Service::EdgeStream && stream.get_ref().1.alpn_protocol().is_none() {
            return Err("it is of an earlier release; upgrade the operator".into());
        }
        frame::send(&mut stream, hello).await?;
        Ok(stream)
    };
    tokio::time::timeout(GREETING_DEADLINE, greet).await.map_err(|_| "no answer in time")?
}

/// The URLs from `--hub`, or else those that the hub has published. They come in random order, to spread the load.
pub fn hub_urls(from_flag: &[HubUrl], trust: &Trust) -> Vec<HubUrl> {
    let mut urls = from_flag.to_vec();
    if urls.is_empty() {
        urls.extend(trust.urls.iter().filter_map(|url| url.parse().ok()));
    }
    fastrand::shuffle(&mut urls);
    urls
}
