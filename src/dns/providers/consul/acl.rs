//! Tells "nothing is there" from "the token may not see it". Consul's catalog answers both in the same way.

use bytes::Bytes;
use http::{Method, Response, StatusCode};

use super::{
    Consul,
    catalog::{Node, NodeServices},
};
use crate::{
    api::reasons::dns::DnsReason,
    dns::providers::{Error, http::url_encoded},
};

/// Only newer releases of Consul send this header, and only to a client that has a token.
pub fn is_filtered(response: &Response<Bytes>) -> bool {
    response.headers().get("x-consul-results-filtered-by-acls").is_some_and(|value| value == "true")
}

impl Consul {
    /// A service's configuration entry needs the same right as its instances, and a denied read of it gets 403.
    pub(super) async fn may_read(&self, service: &str) -> Result<bool, Error> {
        let path = format!("config/service-defaults/{}", url_encoded(service));
        let response = self.send(Method::GET, &path, Vec::new()).await?;
        match response.status() {
            StatusCode::OK | StatusCode::NOT_FOUND => Ok(true),
            StatusCode::FORBIDDEN => Ok(false),
            status => Err(self.error_for(status, response.body())),
        }
    }

    /// Whether a node that looks empty is empty. A token that may read a made-up name has a rule for all services.
    pub(super) async fn sees_all_services(&self, found: &NodeServices) -> Result<bool, Error> {
        Ok(!found.is_filtered && self.may_read(&format!("{:016x}", fastrand::u64(..))).await?)
    }

    /// No read of a node is ever denied, so this tries a write that cannot succeed, and looks at why it fails.
    pub(super) async fn check_node_is_visible(&self) -> Result<(), Error> {
        let impossible = Node { modify_index: i64::MAX as u64, ..self.node.clone() };
        let body = serde_json::to_vec(&[self.node_operation("cas", &impossible)]).unwrap_or_default();
        let response = self.send(Method::PUT, "txn", body).await?;
        let is_denied = response.status() == StatusCode::FORBIDDEN
            || String::from_utf8_lossy(response.body()).contains("Permission denied");
        if !is_denied {
            return Ok(());
        }
        let message = format!(
            "The ACL token has no access to the node {}. Set consul.tokenSecretRef to a token that may write it.",
            self.node.node
        );
        Err(Error::down(DnsReason::Unauthorized, message))
    }
}
