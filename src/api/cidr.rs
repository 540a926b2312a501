use std::{borrow::Cow, fmt, str::FromStr};

use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// An IPv4 or IPv6 range such as `10.80.0.0/16`. Any host bits are cleared when it is parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Cidr(IpNet);

impl Cidr {
    /// The range, with no host bits set.
    pub fn net(self) -> IpNet {
        self.0
    }
}

impl From<IpNet> for Cidr {
    fn from(net: IpNet) -> Self {
        Self(net.trunc())
    }
}

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim()
            .parse::<IpNet>()
            .map(Self::from)
            .map_err(|_| format!("{text:?} is not a range; write it like 10.80.0.0/16 or fd00:80::/48"))
    }
}

impl TryFrom<String> for Cidr {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl JsonSchema for Cidr {
    fn schema_name() -> Cow<'static, str> {
        "Cidr".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 49,
            "x-kubernetes-validations": [{
                "rule": "isCIDR(self)",
                "message": "must be a range such as 10.80.0.0/16 or fd00:80::/48",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_bits_case_and_spaces_do_not_matter() {
        for (text, range) in [("10.80.17.1/24", "10.80.17.0/24"), (" FD00:80:0::1/48\n", "fd00:80::/48")] {
            assert_eq!(text.parse::<Cidr>().unwrap().to_string(), range);
        }
    }

    #[test]
    fn a_bare_address_is_refused_with_an_example() {
        assert!("10.80.0.0".parse::<Cidr>().unwrap_err().contains("10.80.0.0/16"));
    }
}
