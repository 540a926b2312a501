//! Sets up the AWS SDK's client, with our HTTP client and with credentials from a Secret or the default chain.

use std::{sync::Arc, time::Duration};

use aws_config::{Region, default_provider::credentials::DefaultCredentialsChain, provider_config::ProviderConfig};
use aws_credential_types::{
    credential_fn::provide_credentials_fn,
    provider::{ProvideCredentials, SharedCredentialsProvider, error::CredentialsError},
};
use aws_sdk_route53::{
    Client,
    config::{
        BehaviorVersion, IdentityCache, SharedHttpClient, SharedIdentityCache, StalledStreamProtectionConfig,
        retry::RetryConfig, timeout::TimeoutConfig,
    },
};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
    result::ConnectorError,
};
use aws_smithy_types::body::SdkBody;
use http_body_util::BodyExt;

use super::config::{Config, is_usable};
use crate::dns::providers::http::HttpClient;

/// How often a request is sent while Route 53 throttles it, or reports an error of its own.
const MAX_ATTEMPTS: u32 = 6;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(400);
const CHAIN_DEADLINE: Duration = Duration::from_secs(30);

pub async fn connect(config: &Config, http: HttpClient) -> Client {
    let connector = SharedHttpConnector::new(http);
    let http = http_client_fn(move |_, _| connector.clone());
    let credentials = match &config.credentials {
        Some(credentials) => SharedCredentialsProvider::new(credentials.clone()),
        None => default_chain(&config.sts_region, http.clone()).await,
    };
    let mut builder = aws_sdk_route53::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new(config.region.clone()))
        .credentials_provider(credentials)
        .identity_cache(credentials_cache())
        .retry_config(RetryConfig::standard().with_max_attempts(MAX_ATTEMPTS).with_initial_backoff(FIRST_RETRY_DELAY))
        .http_client(http)
        // Our HTTP client has its own deadlines.
        .timeout_config(TimeoutConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
    builder.set_endpoint_url(config.endpoint.clone());
    Client::from_conf(builder.build())
}

/// The same client, except that its next request fetches the credentials again.
pub fn without_cached_credentials(client: &Client) -> Client {
    Client::from_conf(client.config().to_builder().identity_cache(credentials_cache()).build())
}

fn credentials_cache() -> SharedIdentityCache {
    // The chain's own deadline must come first, so that its error is reported.
    IdentityCache::lazy().load_timeout(CHAIN_DEADLINE * 2).build()
}

async fn default_chain(region: &str, http: SharedHttpClient) -> SharedCredentialsProvider {
    let config = ProviderConfig::without_region().with_http_client(http);
    let builder = DefaultCredentialsChain::builder().configure(config).region(Region::new(region.to_owned()));
    let chain = Arc::new(builder.build().await);
    SharedCredentialsProvider::new(provide_credentials_fn(move || {
        let chain = chain.clone();
        async move {
            let fetched = tokio::time::timeout(CHAIN_DEADLINE, chain.provide_credentials()).await;
            let credentials = fetched.map_err(|_| CredentialsError::provider_timed_out(CHAIN_DEADLINE))??;
            if !is_usable(&credentials) {
                return Err(CredentialsError::invalid_configuration("the credentials contain invalid characters"));
            }
            Ok(credentials)
        }
    }))
}

/// Our HTTP client got no response. The text is a message for a status.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoResponse(String);

impl HttpConnector for HttpClient {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.clone();
        HttpConnectorFuture::new(async move {
            let request = request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?;
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(ConnectorError::user)?.to_bytes();
            match client.send(http::Request::from_parts(head, body)).await {
                Ok(response) => {
                    response.map(SdkBody::from).try_into().map_err(|error| ConnectorError::other(Box::new(error), None))
                }
                // The SDK does not retry this class of error, so the status reports an outage after the first attempt.
                Err(error) => Err(ConnectorError::other(Box::new(NoResponse(error.into_fault().message)), None)),
            }
        })
    }
}
