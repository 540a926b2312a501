//! Authenticates a bearer token with a TokenReview.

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
    /// The user that a token belongs to. This retries for as long as the API server answers 429. A TokenReview
    /// stores nothing, so any replica may create one.
    pub async fn user_of(&self, cluster: &Cluster, token: &str) -> Result<Option<UserInfo>, ApiError> {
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
        Ok(response.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user))
    }

    /// Returns when the token is no longer known to be the node's.
    pub async fn until_invalid(&self, cluster: &Cluster, token: &str, node: &str) {
        loop {
            tokio::time::sleep(jittered(REVIEW_INTERVAL)).await;
            let user = Box::pin(self.user_of(cluster, token)).await.ok().flatten();
            if user.as_ref().and_then(tls::node_of).as_deref() != Some(node) {
                return;
            }
        }
    }
}
