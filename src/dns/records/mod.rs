//! The records that Moorline publishes, and the error that explains why a name is not published.

mod data;
pub mod text;

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

pub use data::Data;

use super::name::Name;
pub use crate::api::RecordType as Type;
use crate::api::reasons::dns::DnsReason;

impl Type {
    /// The types of which Moorline owns the whole set at a name, and that a provider allows by default. Sets of the
    /// other types are often shared with strangers, so Moorline owns single values in them.
    pub(crate) const WHOLE_SET: [Self; 4] = [Self::A, Self::Aaaa, Self::Cname, Self::Srv];

    pub(crate) fn is_whole_set(self) -> bool {
        Self::WHOLE_SET.contains(&self)
    }

    pub(crate) fn is_address(self) -> bool {
        matches!(self, Self::A | Self::Aaaa)
    }
}

/// The data of one record. Values of one type sort next to each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Address(IpAddr),
    /// A CNAME.
    Host(Name),
    Srv {
        priority: u16,
        weight: u16,
        port: u16,
        target: Name,
    },
    /// Any other type.
    Data(Arc<Data>),
}

impl Value {
    /// The SRV record of a NodePort Service.
    pub fn node_port(port: u16, target: &Name) -> Self {
        Self::Srv { priority: 0, weight: 50, port, target: target.clone() }
    }

    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    pub fn type_(&self) -> Type {
        match self {
            Self::Address(IpAddr::V4(_)) => Type::A,
            Self::Address(IpAddr::V6(_)) => Type::Aaaa,
            Self::Host(_) => Type::Cname,
            Self::Srv { .. } => Type::Srv,
            Self::Data(data) => data.type_,
        }
    }

    /// Parses an IP address or a host name.
    pub fn target(text: &str) -> Result<Self, String> {
        match text.trim().parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => Name::host(text).map(Self::Host),
        }
    }

    /// Parses a value as a user, a provider or `Display` writes it. The error is a clause such as "it is too long".
    pub fn parse(type_: Type, text: &str) -> Result<Self, String> {
        let trimmed = text.trim();
        match type_ {
            Type::A => trimmed.parse().map(|v4| Self::Address(IpAddr::V4(v4))).or(Err("it is no IPv4 address".into())),
            Type::Aaaa => {
                trimmed.parse().map(|v6| Self::Address(IpAddr::V6(v6))).or(Err("it is no IPv6 address".into()))
            }
            Type::Cname => Name::host(text).map(Self::Host),
            Type::Srv => {
                let [priority, weight, port, target] = text::fields(text, "0 50 5060 sip.example.com")?;
                let (priority, weight, port) = (text::number(priority)?, text::number(weight)?, text::number(port)?);
                Ok(Self::Srv { priority, weight, port, target: Name::host(target)? })
            }
            _ => Data::parse(type_, text).map(Self::from),
        }
    }

    /// About how many bytes the value takes in a DNS message.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Address(_) => 16,
            Self::Host(target) | Self::Srv { target, .. } => target.len() + 8,
            Self::Data(data) => data.wire.len(),
        }
    }
}

impl From<Data> for Value {
    fn from(data: Data) -> Self {
        Self::Data(Arc::new(data))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Host(host) => host.fmt(f),
            Self::Srv { priority, weight, port, target } => write!(f, "{priority} {weight} {port} {target}"),
            Self::Data(data) => f.write_str(&data.text),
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
    pub options: Arc<Options>,
}

/// The settings of a binding that only some providers use. All names of the binding share them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub consul_tags: Vec<String>,
    pub consul_meta: BTreeMap<String, String>,
    pub route53_alias: Option<bool>,
    pub cloudflare_proxied: Option<bool>,
    pub shared_across_clusters: bool,
}

impl Options {
    /// The default, with no allocation.
    pub fn none() -> Arc<Self> {
        static NONE: std::sync::LazyLock<Arc<Options>> = std::sync::LazyLock::new(Arc::default);
        NONE.clone()
    }
}

impl Records {
    pub fn new(ttl: u32, mut values: Vec<Value>) -> Self {
        values.sort_unstable();
        values.dedup();
        values.shrink_to_fit();
        Self { ttl, values, port: None, options: Options::none() }
    }

    /// Whether the name is delegated to other servers.
    pub fn is_delegation(&self) -> bool {
        self.values.last().is_some_and(|value| value.type_() == Type::Ns)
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
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    #[test]
    fn values_are_taken_as_people_write_them() {
        for (type_, text, canonical) in [
            (Type::A, " 192.0.2.1\n", "192.0.2.1"),
            (Type::Aaaa, "2001:DB8:0::1", "2001:db8::1"),
            (Type::Cname, "LB.example.com.", "lb.example.com"),
            (Type::Srv, "10  5 5060 SIP.example.com.", "10 5 5060 sip.example.com"),
            (Type::Mx, "10\tMail.example.com.", "10 mail.example.com"),
            (Type::Mx, "0 .", "0 ."),
            (Type::Ns, "NS1.example.net.", "ns1.example.net"),
            (Type::Ptr, "web.example.com", "web.example.com"),
            (Type::Caa, "0 Issue letsencrypt.org", r#"0 issue "letsencrypt.org""#),
            (Type::Caa, r#"128 issue "ca.test; account=1""#, r#"128 issue "ca.test; account=1""#),
            (Type::Https, r#"1 . port=8443 ALPN="h2,h3""#, r#"1 . alpn="h2,h3" port="8443""#),
            (Type::Https, "0 CDN.example.net.", "0 cdn.example.net."),
            (Type::Https, "1 . ipv4hint=192.0.2.1 ech=AAEC", r#"1 . ipv4hint="192.0.2.1" ech="AAEC""#),
            (Type::Txt, "v=spf1 -all\n", r#""v=spf1 -all""#),
            (Type::Txt, r#""v=spf1" " -all""#, r#""v=spf1" " -all""#),
            (Type::Txt, r#"say "hi"; a\b é"#, r#""say \"hi\"; a\\b \195\169""#),
        ] {
            let value = Value::parse(type_, text).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!((value.type_(), &*value.to_string()), (type_, canonical));
            assert_eq!(Value::parse(type_, canonical), Ok(value));
        }
    }

    #[test]
    fn the_error_says_what_is_wrong_with_a_value() {
        for (type_, text, cause) in [
            (Type::A, "2001:db8::1", "no IPv4"),
            (Type::Mx, "mail.example.com", "like 10 mail.example.com"),
            (Type::Mx, "70000 mail.example.com", "not a number"),
            (Type::Mx, "10 192.0.2.1", "last label is a number"),
            (Type::Caa, "0 is-sue ca.test", "tag"),
            (Type::Https, "1 . colour=red", "colour"),
            (Type::Https, "1 . port=1 port=2", "twice"),
            (Type::Https, "1 . mandatory=port", "mandatory"),
            (Type::Https, "1 . no-default-alpn", "needs alpn"),
            (Type::Https, "0 . port=1", "priority 0"),
            (Type::Txt, &"x".repeat(4100), "4096 bytes"),
        ] {
            let outcome = Value::parse(type_, text);
            assert!(outcome.as_ref().is_err_and(|error| error.contains(cause)), "{text}: {outcome:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn text_stays_text(text in "[a-z]([ -~\n\té]{0,300}[a-z])?") {
            let Ok(Value::Data(data)) = Value::parse(Type::Txt, &text) else { panic!("{text:?} is refused") };
            prop_assert_eq!(data.strings().collect::<Vec<_>>().concat(), text.as_bytes());
            prop_assert_eq!(Value::parse(Type::Txt, &data.text), Ok(Value::Data(data)));
        }

        #[test]
        fn any_value_is_refused_or_reads_back(
            type_ in prop::sample::select(&Type::ALL[..]),
            text in r#"(([01] )?(\. |issue |a\.b )?((alpn|port|ech|mandatory|ipv6hint)=)?[a-c0-9"\\;(,=:é ]{0,4}){1,3}"#,
        ) {
            if let Ok(value) = Value::parse(type_, &text) {
                prop_assert_eq!(Value::parse(type_, &value.to_string()), Ok(value));
            }
        }
    }
}
