//! Signs requests with AWS credentials, which come from a Secret or from the SDK's default credential chain.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_config::{Region, default_provider::credentials::DefaultCredentialsChain, provider_config::ProviderConfig};
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
    result::ConnectorError,
};
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;

use super::config::Config;
use crate::{
    api::reasons::dns::DnsReason,
    dns::providers::{Error, http::HttpClient},
    util::error::root_cause,
};

/// Temporary credentials are refreshed this long before they expire.
const REFRESH_MARGIN: Duration = Duration::from_secs(300);
const CHAIN_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Signer {
    /// `None` if the credentials come from a Secret.
    chain: Option<Arc<DefaultCredentialsChain>>,
    current: Option<Credentials>,
}

impl Signer {
    pub async fn new(config: &Config, http: &HttpClient) -> Self {
        if let Some(credentials) = &config.credentials {
            return Self { chain: None, current: Some(credentials.clone()) };
        }
        let region = Region::new(config.region.clone());
        let connector = SharedHttpConnector::new(http.clone());
        let config = ProviderConfig::without_region().with_http_client(http_client_fn(move |_, _| connector.clone()));
        let chain = DefaultCredentialsChain::builder().configure(config).region(region).build().await;
        Self { chain: Some(Arc::new(chain)), current: None }
    }

    async fn credentials(&mut self) -> Result<Credentials, Error> {
        if let Some(chain) = &self.chain
            && self.current.as_ref().is_none_or(|current| expires_within(current, REFRESH_MARGIN))
        {
            match fetch(chain).await {
                Ok(credentials) => self.current = Some(credentials),
                Err(cause) => {
                    // The cause may differ on each try, so it goes to the log and not to the status.
                    tracing::warn!(%cause, "the default credential chain gave no AWS credentials");
                    self.current.take_if(|current| expires_within(current, Duration::ZERO));
                }
            }
        }
        self.current.clone().ok_or_else(|| {
            let message = "The default credential chain gave no AWS credentials. Set route53.credentialsSecretRef, or \
                           give the operator's service account a role. The operator's log has the cause.";
            Error::down(DnsReason::Unauthorized, message)
        })
    }

    /// Makes the next request fetch new credentials, if they come from the chain.
    pub fn invalidate(&mut self) {
        if self.chain.is_some() {
            self.current = None;
        }
    }

    pub async fn sign(&mut self, request: &mut http::Request<Bytes>, region: &str) -> Result<(), Error> {
        let identity = self.credentials().await?.into();
        let unusable = || Error::down(DnsReason::Invalid, "The AWS credentials contain invalid characters. Fix them.");
        let params = SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name("route53")
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()
            .map_err(|_| unusable())?;
        let (method, uri, body) = (request.method().as_str(), request.uri().to_string(), request.body());
        let signed = SignableRequest::new(method, uri, std::iter::empty(), SignableBody::Bytes(body))
            .and_then(|signable| sign(signable, &params.into()))
            .map_err(|_| unusable())?;
        for (name, value) in signed.output().headers() {
            let name = http::HeaderName::try_from(name).map_err(|_| unusable())?;
            request.headers_mut().insert(name, value.try_into().map_err(|_| unusable())?);
        }
        Ok(())
    }
}

fn expires_within(credentials: &Credentials, margin: Duration) -> bool {
    credentials.expiry().is_some_and(|expiry| expiry < SystemTime::now() + margin)
}

async fn fetch(chain: &DefaultCredentialsChain) -> Result<Credentials, String> {
    match tokio::time::timeout(CHAIN_DEADLINE, chain.provide_credentials()).await {
        Ok(fetched) => fetched.map_err(|error| root_cause(&error)),
        Err(_) => Err("no answer in time".into()),
    }
}

/// Lets the credential chain call STS and the metadata services with our client.
impl HttpConnector for HttpClient {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.clone();
        HttpConnectorFuture::new(async move {
            let request = request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?;
            let request = request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
            let answer =
                client.send(request).await.map_err(|error| ConnectorError::io(error.into_fault().message.into()))?;
            answer.map(SdkBody::from).try_into().map_err(|error| ConnectorError::other(Box::new(error), None))
        })
    }
}
