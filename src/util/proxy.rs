//! Decides which proxy a connection uses, by the rules that kubectl follows.

use std::net::{IpAddr, SocketAddr};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;

/// A proxy's URL as it was written, and the setting that gave it.
#[derive(Clone)]
struct Setting {
    name: &'static str,
    url: String,
}

#[derive(Clone)]
pub struct ProxyRules(Rules);

#[derive(Clone)]
enum Rules {
    Fixed(Option<Setting>),
    Environment { http: Option<Setting>, https: Option<Setting>, no_proxy: String },
}

impl ProxyRules {
    pub fn direct() -> Self {
        Self(Rules::Fixed(None))
    }

    pub fn fixed(name: &'static str, url: &str) -> Self {
        Self(Rules::Fixed(Some(Setting { name, url: url.into() })))
    }

    /// A kubeconfig's `proxy-url` applies to every destination. Without one, the environment decides.
    pub fn new(proxy_url: Option<&Uri>) -> Self {
        match proxy_url {
            Some(url) => Self::fixed("proxy-url", &url.to_string()),
            None => Self::from_variables(|name| std::env::var(name).ok()),
        }
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &'static str| {
            let values = [variable(name), variable(&name.to_lowercase())];
            let url = values.into_iter().flatten().find(|value| !value.trim().is_empty())?;
            Some(Setting { name, url: url.trim().into() })
        };
        let no_proxy = read("NO_PROXY").map(|setting| setting.url.to_lowercase()).unwrap_or_default();
        Self(Rules::Environment { http: read("HTTP_PROXY"), https: read("HTTPS_PROXY"), no_proxy })
    }

    /// `None` means a direct connection. A malformed setting is an error only for a destination that would use it.
    pub fn proxy_for(&self, destination: &Uri) -> Result<Option<Intercept>, String> {
        let setting = match &self.0 {
            Rules::Fixed(setting) => setting,
            Rules::Environment { no_proxy, .. } if is_exempt(destination, no_proxy) => &None,
            Rules::Environment { http, .. } if destination.scheme_str() == Some("http") => http,
            Rules::Environment { https, .. } => https,
        };
        let Some(Setting { name, url }) = setting else { return Ok(None) };
        match Matcher::builder().all(url).build().intercept(destination) {
            Some(proxy) if matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")) => {
                Ok(Some(proxy))
            }
            // The URL is not quoted, since it may hold a password.
            _ => Err(format!("{name} is not a proxy's URL; write it like http://proxy:3128, https:// or socks5://")),
        }
    }
}

/// Loopback is always exempt. The library's own matcher is not used, since it differs from kubectl's on
/// ports, on `*` and on a leading dot.
fn is_exempt(destination: &Uri, no_proxy: &str) -> bool {
    let host = destination.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = destination.port_u16().unwrap_or(if destination.scheme_str() == Some("http") { 80 } else { 443 });
    let address = host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
    if host == "localhost" || address.is_some_and(|address| address.is_loopback()) {
        return true;
    }
    no_proxy.split(',').map(str::trim).any(|entry| match address {
        _ if entry == "*" => true,
        Some(address) => covers_address(entry, address, port),
        None => covers_name(entry, &host, port),
    })
}

fn covers_address(entry: &str, address: IpAddr, port: u16) -> bool {
    entry.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
        || entry.parse() == Ok(address)
        || entry.parse() == Ok(SocketAddr::new(address, port))
}

/// `example.com` covers itself and the names below it; `.example.com` and `*.example.com` only those below.
fn covers_name(entry: &str, host: &str, port: u16) -> bool {
    let domain = match entry.rsplit_once(':') {
        Some((domain, only_port)) if only_port.parse() == Ok(port) => domain,
        Some(_) => return false,
        None => entry,
    };
    match domain.strip_prefix("*.").or_else(|| domain.strip_prefix('.')) {
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(variables: &[(&str, &str)], destination: &str) -> Result<Option<String>, String> {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
        let proxy = ProxyRules::from_variables(variable).proxy_for(&destination.parse().unwrap())?;
        Ok(proxy.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_exempts_what_it_does_for_kubectl() {
        for (no_proxy, destination, is_direct) in [
            ("", "https://api.example.com", false),
            ("", "https://localhost:6443", true),
            ("", "https://127.0.0.2:6443", true),
            ("", "https://[::1]:6443", true),
            ("*", "https://192.0.2.1:6443", true),
            ("a, 192.0.2.0/24", "https://192.0.2.1:6443", true),
            ("192.0.3.0/24", "https://192.0.2.1:6443", false),
            ("192.0.2.1:6443", "https://192.0.2.1:6443", true),
            ("192.0.2.1:443", "https://192.0.2.1:6443", false),
            ("2001:DB8::1", "https://[2001:db8::1]", true),
            ("Example.com", "https://API.example.com", true),
            ("example.com", "https://example.com", true),
            ("example.com", "https://badexample.com", false),
            (".example.com", "https://example.com", false),
            ("*.example.com", "https://api.example.com", true),
            ("example.com:443", "https://api.example.com", true),
            ("example.com:443", "https://api.example.com:6443", false),
        ] {
            let chosen = proxy(&[("HTTPS_PROXY", "proxy:3128"), ("no_proxy", no_proxy)], destination).unwrap();
            assert_eq!(chosen.is_none(), is_direct, "NO_PROXY={no_proxy} {destination}");
        }
    }

    #[test]
    fn the_scheme_chooses_the_variable() {
        let variables = [("HTTPS_PROXY", ""), ("https_proxy", "socks5://a:1080\n"), ("HTTP_PROXY", "b:3128")];
        assert_eq!(proxy(&variables, "https://example.com"), Ok(Some("socks5://a:1080/".into())));
        assert_eq!(proxy(&variables, "http://example.com"), Ok(Some("http://b:3128/".into())));
    }

    #[test]
    fn a_malformed_proxy_matters_only_where_it_would_be_used() {
        let variables = [("HTTPS_PROXY", "ftp://user:hunter2@proxy")];
        assert_eq!(proxy(&variables, "https://localhost"), Ok(None));
        let error = proxy(&variables, "https://example.com").unwrap_err();
        assert!(error.contains("HTTPS_PROXY") && !error.contains("hunter2"), "{error}");
    }
}
