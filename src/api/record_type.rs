//! The DNS record types that a resource can name.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A DNS record type. It is read in any letter case, and written in upper case. Each value is the type's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum RecordType {
    /// An IPv4 address.
    A = 1,
    /// A delegation to a name server.
    Ns = 2,
    /// Another name for a host.
    Cname = 5,
    /// The host name of an address.
    Ptr = 12,
    /// A mail server.
    Mx = 15,
    /// Text.
    Txt = 16,
    /// An IPv6 address.
    Aaaa = 28,
    /// The host and port of a service.
    Srv = 33,
    /// How to reach an HTTPS server.
    Https = 65,
    /// A certificate authority that may issue certificates.
    Caa = 257,
}

impl RecordType {
    pub(crate) const ALL: [Self; 10] =
        [Self::A, Self::Aaaa, Self::Cname, Self::Srv, Self::Txt, Self::Mx, Self::Caa, Self::Ns, Self::Https, Self::Ptr];

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.as_str().eq_ignore_ascii_case(text))
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::A => "A",
            Self::Aaaa => "AAAA",
            Self::Cname => "CNAME",
            Self::Srv => "SRV",
            Self::Txt => "TXT",
            Self::Mx => "MX",
            Self::Caa => "CAA",
            Self::Ns => "NS",
            Self::Https => "HTTPS",
            Self::Ptr => "PTR",
        }
    }
}

impl TryFrom<String> for RecordType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:?} is not a supported record type"))
    }
}

impl JsonSchema for RecordType {
    fn schema_name() -> Cow<'static, str> {
        "RecordType".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let names = Self::ALL.map(Self::as_str);
        json_schema!({
            "type": "string",
            "maxLength": 16,
            "x-kubernetes-validations": [{
                "rule": format!("self.upperAscii() in ['{}']", names.join("', '")),
                "message": format!("must be one of {}", names.join(", ")),
            }],
        })
    }
}
