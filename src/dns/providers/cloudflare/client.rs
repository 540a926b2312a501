//! Calls Cloudflare's API within its rate limit, and explains its errors.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, StatusCode, header};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::config::Config;
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        endpoint::or_empty,
        providers::{
            Error,
            http::{HttpClient, TlsFiles, excerpt},
            rate_limit::RateLimit,
        },
        records::ProviderError,
    },
};

/// Cloudflare blocks a user who exceeds the limit for this long.
const LONGEST_BLOCK: Duration = Duration::from_secs(300);
const USUAL_BLOCK: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    pub config: Config,
    http: HttpClient,
    requests: RateLimit,
    /// No request is sent before this time, which a response with the status 429 has set.
    blocked_until: Arc<Mutex<Instant>>,
}

#[derive(Deserialize)]
pub struct Envelope<T> {
    pub result: T,
    pub result_info: Option<PageInfo>,
}

#[derive(Deserialize)]
pub struct PageInfo {
    pub total_pages: u32,
}

#[derive(Default, Deserialize)]
struct Failure {
    #[serde(default, deserialize_with = "or_empty")]
    errors: Vec<Message>,
}

#[derive(Deserialize)]
struct Message {
    message: String,
}

fn throttled() -> Error {
    let message = "Cloudflare is throttling this user. Changes resume when other clients send fewer requests.";
    Error::down(DnsReason::Throttled, message)
}

impl Client {
    pub fn new(config: Config) -> Result<Self, ProviderError> {
        Ok(Self {
            config,
            http: HttpClient::new(&TlsFiles::default())?,
            // That is at most 1,100 requests in five minutes, of the 1,200 that a user has.
            requests: RateLimit::new(3, 200),
            blocked_until: Arc::new(Mutex::new(Instant::now())),
        })
    }

    /// `path` follows the zone's URL.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Envelope<T>, Error> {
        if Instant::now() < *self.blocked_until.lock() {
            return Err(throttled());
        }
        self.requests.take(1).await;
        let is_write = method != Method::GET;
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.config.url))
            .header(header::AUTHORIZATION, &self.config.authorization)
            .header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.into()).map_err(|error| Error::rejected(error.to_string()))?;
        let (head, body) = self.http.send(request).await?.into_parts();
        if head.status.is_success() {
            let message = "The answer is not Cloudflare's. Check cloudflare.endpoint.";
            return serde_json::from_slice(&body).map_err(|_| Error::down(DnsReason::Unreachable, message));
        }
        let failure: Failure = serde_json::from_slice(&body).unwrap_or_default();
        let cause = excerpt(failure.errors.first().map_or("no cause given", |error| &error.message).as_bytes());
        Err(match head.status {
            StatusCode::TOO_MANY_REQUESTS => {
                let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                *self.blocked_until.lock() =
                    Instant::now() + seconds.map_or(USUAL_BLOCK, Duration::from_secs).min(LONGEST_BLOCK);
                throttled()
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let remedy = "It needs the permissions Zone Read and DNS Edit for this zone.";
                Error::down(DnsReason::Unauthorized, format!("Cloudflare refuses the API token ({cause}). {remedy}"))
            }
            status if status.is_client_error() && is_write => {
                Error::rejected(format!("Cloudflare refuses the change: {cause}"))
            }
            status if status.is_client_error() => {
                let zone_id = &self.config.zone_id;
                let message =
                    format!("Cloudflare does not give the zone {zone_id} ({cause}). Check zoneID and the token.");
                Error::down(DnsReason::ZoneRefused, message)
            }
            status => Error::down(
                DnsReason::Unreachable,
                format!("Cloudflare answers {status}. Wait, or check cloudflare.endpoint."),
            ),
        })
    }
}
