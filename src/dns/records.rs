//! The records that Moorline publishes, and the error that explains why a name is not published.

use std::{fmt, net::IpAddr, sync::Arc};

use super::name::Name;
use crate::api::reasons::dns::DnsReason;

/// A record type. Each value is the type's number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Type {
    A = 1,
    Aaaa = 28,
    Cname = 5,
    Srv = 33,
    Txt = 16,
}

impl Type {
    /// The types that bindings publish. TXT is used only for ownership markers.
    pub const PUBLISHED: [Self; 4] = [Self::A, Self::Aaaa, Self::Cname, Self::Srv];

    pub fn parse(text: &str) -> Option<Self> {
        Self::PUBLISHED.into_iter().chain([Self::Txt]).find(|known| known.as_str().eq_ignore_ascii_case(text))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::A => "A",
            Self::Aaaa => "AAAA",
            Self::Cname => "CNAME",
            Self::Srv => "SRV",
            Self::Txt => "TXT",
        }
    }
}

/// The data of one A, AAAA, CNAME or SRV record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Address(IpAddr),
    Host(Name),
    Srv { port: u16, target: Name },
}

/// Every SRV record has priority 0 and this weight.
pub const SRV_WEIGHT: u16 = 50;

impl Value {
    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    pub fn type_(&self) -> Type {
        match self {
            Self::Address(IpAddr::V4(_)) => Type::A,
            Self::Address(IpAddr::V6(_)) => Type::Aaaa,
            Self::Host(_) => Type::Cname,
            Self::Srv { .. } => Type::Srv,
        }
    }

    /// Parses an IP address or a host name.
    pub fn target(text: &str) -> Result<Self, String> {
        match text.trim().parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => Name::host(text).map(Self::Host),
        }
    }

    /// The inverse of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        match text.split(' ').collect::<Vec<_>>()[..] {
            [_, _, port, target] => Some(Self::Srv { port: port.parse().ok()?, target: Name::host(target).ok()? }),
            _ => Self::target(text).ok(),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Host(host) => host.fmt(f),
            Self::Srv { port, target } => write!(f, "0 {SRV_WEIGHT} {port} {target}"),
        }
    }
}

/// All the desired records of one name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records {
    pub ttl: u32,
    /// Sorted, without duplicates.
    pub values: Vec<Value>,
    /// The port of a Consul service. Other providers ignore it.
    pub port: Option<u16>,
    /// The tags of a Consul service. Other providers ignore them.
    pub tags: Arc<[String]>,
}

impl Records {
    pub fn new(ttl: u32, mut values: Vec<Value>) -> Self {
        values.sort_unstable();
        values.dedup();
        values.shrink_to_fit();
        Self { ttl, values, port: None, tags: Arc::default() }
    }

    /// The values, grouped by record type.
    pub fn sets(&self) -> impl Iterator<Item = (Type, &[Value])> {
        self.values.chunk_by(|a, b| a.type_() == b.type_()).map(|values| (values[0].type_(), values))
    }
}

/// Why a name or a provider is not ready. The message gives the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderError {
    pub reason: DnsReason,
    pub message: String,
}

impl ProviderError {
    pub fn new(reason: DnsReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_back_from_their_text() {
        for text in ["192.0.2.1", "2001:db8::1", "lb.example.com", "0 50 30080 web.example.com"] {
            assert_eq!(Value::parse(text).unwrap().to_string(), text);
        }
    }
}
