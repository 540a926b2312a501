//! Has the API server say whose a token is.

use std::time::Duration;

use http::Method;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use tokio::sync::Semaphore;

use crate::{
    edge::tls,
    k8s::{
        cluster::{Call, Cluster},
        error::ApiError,
        kind::Kind,
    },
    util::jitter::jittered,
};

static TOKEN_REVIEW: Kind = Kind::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const CONCURRENCY: usize = 16;
/// On top of `Retry-After`, which the call has waited out.
const THROTTLED_PAUSE: Duration = Duration::from_millis(200);
/// A token can be revoked, so a session has its token reviewed again this often.
const REVIEW_EVERY: Duration = Duration::from_secs(3600);

pub struct TokenReviews {
    turns: Semaphore,
}

impl Default for TokenReviews {
    fn default() -> Self {
        Self { turns: Semaphore::new(CONCURRENCY) }
    }
}

impl TokenReviews {
    /// The node whose token it is. A review stores nothing, so every replica may ask for one.
    /// It waits for as long as the API server answers 429.
    pub async fn node_of(&self, cluster: &Cluster, token: &str) -> Result<Option<String>, ApiError> {
        let _turn = self.turns.acquire().await;
        let spec = TokenReviewSpec { token: token.to_owned().into(), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer: TokenReview = loop {
            let call = Call::with_body(&TOKEN_REVIEW, Method::POST, TOKEN_REVIEW.collection_path(None), &review)?;
            match cluster.call(call).await {
                Ok(json) => break serde_json::from_str(&json)?,
                Err(ApiError::Throttled { .. }) => tokio::time::sleep(jittered(THROTTLED_PAUSE)).await,
                Err(error) => return Err(error),
            }
        };
        let user = answer.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        Ok(user.and_then(|user| tls::node_of(&user.username?, user.groups?.iter().map(String::as_str))))
    }

    /// Returns when the token is no longer known to be the node's.
    pub async fn until_invalid(&self, cluster: &Cluster, token: &str, node: &str) {
        loop {
            tokio::time::sleep(jittered(REVIEW_EVERY)).await;
            if !Box::pin(self.node_of(cluster, token)).await.is_ok_and(|owner| owner.as_deref() == Some(node)) {
                return;
            }
        }
    }
}
