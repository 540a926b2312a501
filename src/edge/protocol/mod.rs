//! The stream between a node and the hub. docs/edge-formats.md describes it.
//!
//! ```text
//! node                                hub
//!  Hello ────────────────────────────▶
//!        ◀──────────────────────────── welcome, or a refusal at any time
//!  digest ───────────────────────────▶
//!        ◀──────────────────────────── the buckets that differ
//!  inventory of those buckets ───────▶
//!        ◀──────────────────────────── changes … commit   ┐ one transaction
//!  stored ───────────────────────────▶                    ┘ at a time
//! ```
//!
//! An empty message is a heartbeat. Unknown fields are skipped, so fields may be added within a version.

mod delta;
pub mod digest;
pub mod frame;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use prost::{Enumeration, Message};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::tls;
use crate::runtime::{error::Error, settings::HubUrl, tls::provider};
pub use delta::Delta;

pub const VERSION: u32 = 1;
/// The name in the hub's certificate, whatever address it is reached at.
pub const HUB_NAME: &str = "hub.moorline.internal";
pub const HEARTBEAT: Duration = Duration::from_secs(8);
/// For dialling, TLS and the Hello together.
pub const GREETING_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Message)]
pub struct Hello {
    /// Every version that the caller speaks.
    #[prost(uint32, repeated, tag = "1")]
    pub versions: Vec<u32>,
    /// Only to catch a mix-up: the credential decides who the caller is.
    #[prost(string, tag = "2")]
    pub node: String,
    /// For a node with no client certificate.
    #[prost(string, tag = "3")]
    pub token: String,
    /// From another replica, which has come to report its sessions.
    #[prost(bytes = "vec", tag = "4")]
    pub replica_key: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToHub {
    #[prost(fixed64, repeated, tag = "1")]
    pub digest: Vec<u64>,
    #[prost(message, optional, tag = "2")]
    pub inventory: Option<Inventory>,
    /// The last transaction is on disk.
    #[prost(bool, tag = "3")]
    pub stored: bool,
    /// It is not, and the node keeps trying.
    #[prost(bool, tag = "4")]
    pub store_failed: bool,
    #[prost(message, optional, tag = "5")]
    pub report: Option<Report>,
}

/// Hashes by id.
#[derive(Clone, PartialEq, Message)]
pub struct Inventory {
    #[prost(btree_map = "string, fixed64", tag = "1")]
    pub held: BTreeMap<String, u64>,
}

/// All sessions of one replica, by node.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(btree_map = "string, enumeration(Standing)", tag = "1")]
    pub sessions: BTreeMap<String, i32>,
}

/// How a session is doing, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
pub enum Standing {
    Syncing = 0,
    StoreFailed = 1,
    Behind = 2,
    InSync = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToNode {
    #[prost(message, optional, tag = "1")]
    pub welcome: Option<Welcome>,
    #[prost(message, optional, tag = "2")]
    pub refusal: Option<Refusal>,
    #[prost(message, optional, tag = "3")]
    pub trust: Option<Trust>,
    #[prost(uint32, repeated, tag = "4")]
    pub differing: Vec<u32>,
    #[prost(message, repeated, tag = "5")]
    pub changes: Vec<Change>,
    /// The changes since the last commit are to be stored, all or none.
    #[prost(bool, tag = "6")]
    pub commit: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Welcome {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The hub's clock, in microseconds since 1970.
    #[prost(uint64, tag = "2")]
    pub time: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Refusal {
    #[prost(string, tag = "1")]
    pub message: String,
    /// The hub is sure that no EdgeSync selects the node, which is to drop its copy.
    #[prost(bool, tag = "2")]
    pub not_selected: bool,
}

impl Refusal {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), not_selected: false }
    }
}

/// A deletion if it has neither `json` nor `delta`.
#[derive(Clone, PartialEq, Message)]
pub struct Change {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "vec", tag = "2")]
    pub json: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    pub delta: Option<Delta>,
}

/// Where the hub is, and how to know it.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct Trust {
    /// In PEM.
    #[prost(string, tag = "1")]
    pub authorities: String,
    #[prost(string, repeated, tag = "2")]
    pub urls: Vec<String>,
}

impl Trust {
    pub fn to_data(&self) -> BTreeMap<String, String> {
        [("ca.crt".into(), self.authorities.clone()), ("hubURLs".into(), self.urls.join("\n"))].into()
    }

    pub fn from_data(data: &BTreeMap<String, String>) -> Option<Self> {
        let urls = data.get("hubURLs").into_iter().flat_map(|urls| urls.split_whitespace()).map(String::from).collect();
        Some(Self { authorities: data.get("ca.crt")?.clone(), urls })
    }
}

pub type ClientCertificate = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// Dials a hub and says `hello`.
pub async fn dial(
    url: &HubUrl,
    authorities: &str,
    certificate: Option<ClientCertificate>,
    hello: &Hello,
) -> Result<TlsStream<TcpStream>, Error> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(tls::roots(authorities));
    let config = match certificate {
        Some((chain, key)) => config.with_client_auth_cert(chain, key)?,
        None => config.with_no_client_auth(),
    };
    let name = ServerName::try_from(HUB_NAME)?;
    let greet = async {
        let stream = TcpStream::connect((url.host.as_str(), url.port)).await?;
        stream.set_nodelay(true)?;
        let mut stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
        frame::send(&mut stream, hello).await?;
        io::Result::Ok(stream)
    };
    Ok(tokio::time::timeout(GREETING_DEADLINE, greet).await.map_err(|_| "no answer in time")??)
}
