//! What the hub, the nodes and the manifests must agree on.

use std::collections::BTreeMap;

use prost::Message;
use serde::{Deserialize, Serialize};

pub const PORT: u16 = 10443;
/// The name in the hub's certificate, whatever address it is reached at.
pub const HUB_NAME: &str = "hub.moorline.internal";
/// The ConfigMap with the hub's CA certificate and addresses. Nodes may read it.
pub const TRUST_CONFIG_MAP: &str = "moorline-hub";
/// The Secret with the hub's CA certificate and private key.
pub const CA_SECRET: &str = "moorline-hub-ca";

/// The hub's addresses, and the CAs by which a node verifies the hub.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct Trust {
    /// In PEM.
    #[prost(string, tag = "1")]
    pub authorities: String,
    #[prost(string, repeated, tag = "2")]
    pub urls: Vec<String>,
}

impl Trust {
    /// The data of the ConfigMap that publishes this.
    pub fn to_data(&self) -> BTreeMap<String, String> {
        [("ca.crt".into(), self.authorities.clone()), ("hubURLs".into(), self.urls.join("\n"))].into()
    }

    pub fn from_data(data: &BTreeMap<String, String>) -> Option<Self> {
        let urls = data.get("hubURLs").into_iter().flat_map(|urls| urls.split_whitespace()).map(String::from).collect();
        Some(Self { authorities: data.get("ca.crt")?.clone(), urls })
    }
}
