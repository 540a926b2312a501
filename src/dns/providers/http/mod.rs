//! The HTTP client that providers share: reqwest, with deadlines, a limit on the size of a response, no redirects,
//! and the same proxy rules as every other connection of Moorline's.

mod tls;

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::proxy::matcher::Intercept;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Proxy, redirect};
use tls::Tls;
pub use tls::TlsFiles;

use super::{Error, invalid};
use crate::{
    api::reasons::dns::DnsReason,
    dns::records::ProviderError,
    util::{
        error::{Error as BoxError, causes, root_cause},
        proxy::ProxyRules,
        text::clipped,
    },
};

/// This includes name resolution, which takes over 5 s when the first name server does not answer.
const CONNECT_DEADLINE: Duration = Duration::from_secs(15);
/// For a whole request, from connecting to the last byte of the response.
const REQUEST_DEADLINE: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 128 << 20;
const MAX_EXCERPT_BYTES: usize = 400;
const TIMED_OUT: &str = "no answer in time";

/// Clones share their connections.
#[derive(Clone)]
pub struct HttpClient {
    tls: Tls,
    proxy_rules: ProxyRules,
    clients: Arc<Mutex<HashMap<Route, Client>>>,
}

/// Each route has its own reqwest client, because reqwest's own choice of a proxy differs from kubectl's and
/// silently connects directly if the setting is malformed.
#[derive(PartialEq, Eq, Hash)]
enum Route {
    Direct,
    HttpViaProxy,
    HttpsViaProxy,
}

/// Shows no fields, because a proxy's URL may contain a password.
impl fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpClient").finish_non_exhaustive()
    }
}

impl HttpClient {
    pub fn new(files: &TlsFiles) -> Result<Self, ProviderError> {
        Ok(Self { tls: Tls::parse(files)?, proxy_rules: ProxyRules::new(None), clients: Arc::default() })
    }

    /// Returns the response whatever its status. Fails only if no complete response arrives.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let cause = match tokio::time::timeout(REQUEST_DEADLINE, self.exchange(request)).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => root_cause(&*error),
            Err(_) => TIMED_OUT.into(),
        };
        let remedy = "Check its address, that it is up, and for https its certificates.";
        Err(Error::down(DnsReason::Unreachable, format!("{server} cannot be reached ({cause}). {remedy}")))
    }

    async fn exchange(&self, request: Request<Bytes>) -> Result<Response<Bytes>, BoxError> {
        let proxy = self.proxy_rules.proxy_for(request.uri())?;
        let client = self.client_for(request.uri(), proxy.as_ref())?;
        let response = client.execute(request.try_into()?).await.map_err(|error| explain(error, proxy.as_ref()))?;
        let (head, body) = Response::from(response).into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn client_for(&self, destination: &Uri, proxy: Option<&Intercept>) -> Result<Client, BoxError> {
        let route = match proxy {
            None => Route::Direct,
            Some(_) if destination.scheme_str() == Some("http") => Route::HttpViaProxy,
            Some(_) => Route::HttpsViaProxy,
        };
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&route) {
            return Ok(client.clone());
        }
        let mut builder = Client::builder()
            .tls_backend_preconfigured(self.tls.client_config(destination, proxy.map(Intercept::uri))?)
            .connect_timeout(CONNECT_DEADLINE)
            // A redirect could carry a token to another server.
            .redirect(redirect::Policy::none())
            .no_proxy();
        if let Some(proxy) = proxy {
            builder = builder.proxy(reqwest_proxy(proxy)?);
        }
        let client = builder.build()?;
        clients.insert(route, client.clone());
        Ok(client)
    }
}

fn reqwest_proxy(proxy: &Intercept) -> reqwest::Result<Proxy> {
    let uri = proxy.uri();
    if matches!(uri.scheme_str(), Some("http" | "https")) {
        let plain = Proxy::all(uri.to_string())?;
        return Ok(match proxy.basic_auth() {
            Some(header) => plain.custom_http_auth(header.clone()),
            None => plain,
        });
    }
    let login = proxy.raw_auth().map(|(user, password)| format!("{}:{}@", url_encoded(user), url_encoded(password)));
    let address = uri.authority().map_or("", |authority| authority.as_str());
    // kubectl lets a SOCKS proxy resolve the destination's name. reqwest does so only for socks5h.
    Proxy::all(format!("socks5h://{}{address}", login.unwrap_or_default()))
}

/// Names the cause of a failed request, and the proxy if the proxy may be at fault.
fn explain(error: reqwest::Error, proxy: Option<&Intercept>) -> String {
    let error = error.without_url();
    let cause = if error.is_timeout() { TIMED_OUT.into() } else { root_cause(&error) };
    match proxy.map(Intercept::uri) {
        // If the proxy itself speaks no TLS, a TLS error comes from the destination.
        Some(proxy) if error.is_connect() && (proxy.scheme_str() == Some("https") || !is_tls_error(&error)) => {
            let remedy = "check the proxy, or list this destination in NO_PROXY";
            format!("the proxy {} made no connection: {cause}; {remedy}", proxy.to_string().trim_end_matches('/'))
        }
        _ => cause,
    }
}

fn is_tls_error(error: &(dyn std::error::Error + 'static)) -> bool {
    causes(error).any(|cause| cause.is::<rustls::Error>())
}

/// Turns an address as a user wrote it into a URL with a scheme and no final slash.
pub fn base_url(text: &str, default_scheme: &str, default_port: Option<u16>) -> Result<String, ProviderError> {
    // The address is not quoted, because it may contain a password.
    let unusable =
        || invalid("The server's address cannot be used. Write it like https://host:port, with no user or query.");
    let text = text.trim().trim_end_matches('/');
    let has_scheme = text.contains("://");
    let url = if has_scheme { text.into() } else { format!("{default_scheme}://{text}") };
    let uri: Uri = url.parse().map_err(|_| unusable())?;
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err(unusable());
    };
    if uri.query().is_some() || authority.as_str().contains('@') {
        return Err(unusable());
    }
    // An address with a scheme is a URL, so its default port is that of the scheme.
    let port = match default_port {
        Some(port) if !has_scheme && authority.port().is_none() => format!(":{port}"),
        _ => String::new(),
    };
    // reqwest sends the host in lower case, and a signature must cover what is sent.
    let host = authority.as_str().to_ascii_lowercase();
    Ok(format!("{scheme}://{host}{port}{}", uri.path().trim_end_matches('/')))
}

/// Makes text safe in any part of a URL.
pub fn url_encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The start of a server's message, on one line.
pub fn excerpt(body: &[u8]) -> String {
    clipped(&String::from_utf8_lossy(body).split_whitespace().collect::<Vec<_>>().join(" "), MAX_EXCERPT_BYTES)
}

#[cfg(test)]
mod tests;
