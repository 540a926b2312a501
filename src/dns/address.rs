//! Parses the address of a DNS server.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use super::name::Name;

const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerAddress {
    pub host: String,
    pub port: u16,
}

impl ServerAddress {
    /// Accepts `host`, `host:port`, an IPv6 address with or without brackets, or `[address]:port`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self { host: address.ip().to_string(), port: address.port() });
        }
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self { host: address.to_string(), port: DNS_PORT });
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, port.parse()),
            None => (text, Ok(DNS_PORT)),
        };
        match (Name::host(host), port) {
            (Ok(host), Ok(port)) => Ok(Self { host: host.to_string(), port }),
            _ => Err(format!("{text:?} is not a server's address; write it like ns1.example.com or 192.0.2.53:53")),
        }
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_may_be_left_out() {
        for (text, meant) in [
            ("192.0.2.53", "192.0.2.53:53"),
            ("NS1.Example.com.:5353\n", "ns1.example.com:5353"),
            ("2001:db8::53", "[2001:db8::53]:53"),
            ("[2001:db8::53]", "[2001:db8::53]:53"),
            ("[::1]:54", "[::1]:54"),
        ] {
            assert_eq!(ServerAddress::parse(text).unwrap().to_string(), meant);
        }
        for text in ["", "ns1:dns", "ns1:65536", "udp://ns1:53", "192.0.2.300"] {
            assert!(ServerAddress::parse(text).is_err(), "{text}");
        }
    }
}
