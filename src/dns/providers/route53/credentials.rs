//! AWS credentials, from a Secret or from the standard chain, and the signature that they make.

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

use crate::{
    api::{Route53Provider, reasons::dns::DnsReason},
    dns::{
        providers::{Error, Secrets, http::HttpClient},
        records::ProviderError,
    },
    util::error::root_cause,
};

/// Temporary credentials are fetched again this long before they end.
const MARGIN: Duration = Duration::from_secs(300);
const CHAIN_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Signer {
    chain: Option<Arc<DefaultCredentialsChain>>,
    current: Option<Credentials>,
}

impl Signer {
    pub async fn new(spec: &Route53Provider, secrets: &Secrets, http: &HttpClient) -> Result<Self, ProviderError> {
        if let Some(secret) = &spec.credentials_secret_ref {
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            let id = text(secrets.required(&secret.name, "AWS_ACCESS_KEY_ID")?);
            let key = text(secrets.required(&secret.name, "AWS_SECRET_ACCESS_KEY")?);
            let token = secrets.optional(&secret.name, "AWS_SESSION_TOKEN")?.map(text);
            return Ok(Self { chain: None, current: Some(Credentials::new(id, key, token, None, "secret")) });
        }
        let connector = SharedHttpConnector::new(http.clone());
        let config = ProviderConfig::without_region().with_http_client(http_client_fn(move |_, _| connector.clone()));
        let region = Region::new(spec.region.trim().to_ascii_lowercase());
        let chain = DefaultCredentialsChain::builder().configure(config).region(region).build().await;
        Ok(Self { chain: Some(Arc::new(chain)), current: None })
    }

    async fn credentials(&mut self) -> Result<Credentials, Error> {
        let ends_soon =
            |credentials: &Credentials| credentials.expiry().is_some_and(|end| end < SystemTime::now() + MARGIN);
        if let Some(chain) = self.chain.as_ref().filter(|_| self.current.as_ref().is_none_or(ends_soon)) {
            let fetched = tokio::time::timeout(CHAIN_DEADLINE, chain.provide_credentials()).await;
            match fetched.map_err(|_| "no answer in time".into()).and_then(|found| found.map_err(|e| root_cause(&e))) {
                Ok(credentials) => self.current = Some(credentials),
                Err(cause) => {
                    // Not for the status, since it may differ at each try.
                    tracing::warn!("the standard chain gave no AWS credentials: {cause}");
                    self.current.take_if(|last| last.expiry().is_some_and(|end| end < SystemTime::now()));
                }
            }
        }
        self.current.clone().ok_or_else(|| {
            let cure = "Set route53.credentialsSecretRef, or give the operator's service account a role; its log has the cause.";
            Error::down(DnsReason::Unauthorized, format!("The standard chain gave no AWS credentials. {cure}"))
        })
    }

    /// Has the chain asked again, as after AWS has refused what it gave.
    pub fn doubt(&mut self) {
        self.current.take_if(|_| self.chain.is_some());
    }

    pub async fn sign(&mut self, request: &mut http::Request<Bytes>, region: &str) -> Result<(), Error> {
        let identity = self.credentials().await?.into();
        let params = SigningParams::builder().identity(&identity).region(region).name("route53");
        let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build().ok();
        let (method, uri, body) = (request.method().as_str(), request.uri().to_string(), request.body());
        let signable = SignableRequest::new(method, uri, std::iter::empty(), SignableBody::Bytes(body)).ok();
        let signed = signable.zip(params).and_then(|(signable, params)| sign(signable, &params.into()).ok());
        let unusable =
            || Error::down(DnsReason::Invalid, "The AWS credentials hold characters that no key has. Mend them.");
        for (name, value) in signed.ok_or_else(unusable)?.output().headers() {
            let name = http::HeaderName::try_from(name).map_err(|_| unusable())?;
            request.headers_mut().insert(name, value.try_into().map_err(|_| unusable())?);
        }
        Ok(())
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
