//! Authenticates a node's bearer token with a TokenReview.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use tokio::sync::Semaphore;

use crate::{
    hub::tls,
    k8s::{cluster::Cluster, error::ApiError, kind::Kind, request::ApiRequest},
    util::jitter::jittered,
};

static TOKEN_REVIEW: Kind = Kind::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const CONCURRENCY: usize = 16;
/// In addition to `Retry-After`, which the client has already waited for.
const THROTTLED_DELAY: Duration = Duration::from_millis(200);
/// A token can be revoked, so a session's token is reviewed again this often.
const REVIEW_INTERVAL: Duration = Duration::from_secs(3600);

pub struct TokenReviewer {
    permits: Semaphore,
}

impl Default for TokenReviewer {
    fn default() -> Self {
        Self { permits: Semaphore::new(CONCURRENCY) }
    }
}

impl TokenReviewer {
    /// The node that a token belongs to. This retries for as long as the API server answers 429. A TokenReview
    /// stores nothing, so any replica may create one.
    pub async fn node_of(&self, cluster: &Cluster, token: &str) -> Result<Option<String>, ApiError> {
        let _permit = self.permits.acquire().await;
        let spec = TokenReviewSpec { token: token.to_owned().into(), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let response: TokenReview = loop {
            let request = ApiRequest::create(&TOKEN_REVIEW, None, &review)?;
            match cluster.call(request).await {
                Ok(json) => break serde_json::from_str(&json)?,
                Err(ApiError::Throttled { .. }) => tokio::time::sleep(jittered(THROTTLED_DELAY)).await,
                Err(error) => return Err(error),
            }
        };
        let user = response.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let Some(UserInfo { username: Some(name), groups: Some(groups), .. }) = user else { return Ok(None) };
        Ok(tls::node_of(&name, groups.iter().map(String::as_str)))
    }

    /// Returns when the token is no longer known to be the node's.
    pub async fn until_invalid(&self, cluster: &Cluster, token: &str, node: &str) {
        loop {
            tokio::time::sleep(jittered(REVIEW_INTERVAL)).await;
            if !Box::pin(self.node_of(cluster, token)).await.is_ok_and(|owner| owner.as_deref() == Some(node)) {
                return;
            }
        }
    }
}
