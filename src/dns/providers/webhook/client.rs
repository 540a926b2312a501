//! The calls of external-dns's webhook protocol.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        endpoint::{Endpoint, or_empty},
        name::{self, Name},
        providers::{
            Error,
            http::{HttpClient, TlsFiles, base_url, excerpt},
        },
        records::ProviderError,
    },
};

const MEDIA_TYPE: &str = "application/external.dns.webhook+json;version=1";

#[derive(Clone)]
pub struct Client {
    url: String,
    http: HttpClient,
}

/// The domains that the server manages. It may also have regular expressions, which are not read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DomainFilter {
    #[serde(deserialize_with = "or_empty")]
    include: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    exclude: Vec<String>,
}

impl DomainFilter {
    /// Whether the server manages any name in the zone.
    pub fn overlaps(&self, zone: &Name) -> bool {
        let domains = |list: &[String]| -> Vec<_> {
            list.iter().filter_map(|domain| name::normalized(domain).ok()).filter(|domain| !domain.is_empty()).collect()
        };
        let included = domains(&self.include);
        let overlaps = |domain: &String| zone.is_in(domain.trim_start_matches('.')) || name::is_in(domain, zone);
        (included.is_empty() || included.iter().any(overlaps)) && !domains(&self.exclude).iter().any(|d| zone.is_in(d))
    }
}

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub create: Vec<Endpoint>,
    /// Each entry is replaced by the entry of `update_new` at the same position.
    pub update_old: Vec<Endpoint>,
    pub update_new: Vec<Endpoint>,
    pub delete: Vec<Endpoint>,
}

impl Client {
    pub fn new(url: &str) -> Result<Self, ProviderError> {
        Ok(Self { url: base_url(url, "http", Some(8888))?, http: HttpClient::new(&TlsFiles::default())? })
    }

    async fn send(&self, method: Method, path: &str, body: Option<&impl Serialize>) -> Result<Response<Bytes>, Error> {
        let unsendable = |error: &dyn std::error::Error| Error::rejected(error.to_string());
        let mut request =
            Request::builder().method(method).uri(format!("{}{path}", self.url)).header(header::ACCEPT, MEDIA_TYPE);
        if body.is_some() {
            request = request.header(header::CONTENT_TYPE, MEDIA_TYPE);
        }
        let body = body.map(serde_json::to_vec).transpose().map_err(|error| unsendable(&error))?;
        self.http.send(request.body(body.unwrap_or_default().into()).map_err(|error| unsendable(&error))?).await
    }

    fn failure(&self, call: &str, response: &Response<Bytes>) -> String {
        let cause = Some(excerpt(response.body())).filter(|cause| !cause.is_empty());
        let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        format!("The webhook at {} answers {} when asked to {call}{cause}. See its log.", self.url, response.status())
    }

    fn decode<T: DeserializeOwned + Default>(&self, response: &Response<Bytes>) -> Result<T, Error> {
        serde_json::from_slice::<Option<T>>(response.body())
            .map(Option::unwrap_or_default)
            .map_err(|_| self.not_a_webhook())
    }

    fn not_a_webhook(&self) -> Error {
        let message =
            format!("{} does not speak version 1 of external-dns's webhook protocol. Check webhook.url.", self.url);
        Error::down(DnsReason::Unreachable, message)
    }

    pub async fn negotiate(&self) -> Result<DomainFilter, Error> {
        let response = self.send(Method::GET, "/", None::<&()>).await?;
        if response.status().is_server_error() {
            return Err(Error::down(DnsReason::Unreachable, self.failure("name its domains", &response)));
        }
        if response.headers().get(header::CONTENT_TYPE).is_none_or(|media_type| media_type != MEDIA_TYPE) {
            return Err(self.not_a_webhook());
        }
        self.decode(&response)
    }

    pub async fn records(&self) -> Result<Vec<Endpoint>, Error> {
        let response = self.send(Method::GET, "/records", None::<&()>).await?;
        let reason = match response.status() {
            StatusCode::OK => return self.decode(&response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => DnsReason::Unauthorized,
            StatusCode::TOO_MANY_REQUESTS => DnsReason::Throttled,
            _ => DnsReason::Unreachable,
        };
        Err(Error::down(reason, self.failure("list its records", &response)))
    }

    /// The endpoints as the server would store them.
    pub async fn adjust(&self, endpoints: &Vec<Endpoint>) -> Result<Vec<Endpoint>, Error> {
        let response = self.send(Method::POST, "/adjustendpoints", Some(endpoints)).await?;
        if response.status() == StatusCode::OK {
            return self.decode(&response);
        }
        Err(Error::rejected(self.failure("check the records", &response)))
    }

    /// A server answers 500 both to one bad record and when its DNS service is down. So a failure counts as a
    /// rejection, and the listing that follows shows whether the service is down.
    pub async fn apply(&self, changes: &Changes) -> Result<(), Error> {
        let response = self.send(Method::POST, "/records", Some(changes)).await?;
        match response.status() {
            status if status.is_success() => Ok(()),
            StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::down(DnsReason::Throttled, self.failure("make a change", &response)))
            }
            _ => Err(Error::rejected(self.failure("make this change", &response))),
        }
    }
}
