//! The address at which edge nodes reach the hub.

use std::{fmt, str::FromStr};

use http::Uri;

use crate::wellknown::hub;

/// Without a port, `https://host` means port 443, and a bare `host` means the hub's default port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubUrl {
    /// A name or an address, with no brackets.
    pub host: String,
    pub port: u16,
}

impl FromStr for HubUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let uri: Uri = text.trim().trim_end_matches('/').to_lowercase().parse().ok()?;
            let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
            let port = match (authority.strip_prefix(host)?, uri.scheme_str()) {
                (_, Some(scheme)) if scheme != "https" => return None,
                ("", Some(_)) => 443,
                ("", None) => hub::PORT,
                (port, _) => port.strip_prefix(':')?.parse().ok().filter(|port| *port != 0)?,
            };
            let has_only_host_and_port = matches!(uri.path(), "" | "/") && uri.query().is_none() && !host.is_empty();
            has_only_host_and_port.then(|| Self { host: host.trim_matches(['[', ']']).into(), port })
        };
        parse().ok_or_else(|| format!("{text:?} is not a hub's address; write it like https://hub.example.com:10443"))
    }
}

impl fmt::Display for HubUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "https://[{host}]:{port}") } else { write!(f, "https://{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_spellings_are_normalized() {
        for (text, normalized) in [
            ("HTTPS://Hub.example.com/\n", "https://hub.example.com:443"),
            ("hub.example.com", "https://hub.example.com:10443"),
            ("192.0.2.1:30443", "https://192.0.2.1:30443"),
            ("https://[2001:db8::1]:10443", "https://[2001:db8::1]:10443"),
        ] {
            assert_eq!(text.parse::<HubUrl>().unwrap().to_string(), normalized);
        }
    }

    #[test]
    fn unusable_urls_are_rejected() {
        for text in ["", "http://hub", "https://hub/path", "hub:0", "hub:70000", "https://me@hub", "a b"] {
            assert!(text.parse::<HubUrl>().is_err(), "{text:?}");
        }
    }
}
