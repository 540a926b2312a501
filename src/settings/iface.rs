//! The entries of `agent.ifaces`, and how they match a node's interfaces.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Linux's limit on the length of an interface name.
const MAX_NAME_BYTES: usize = 15;
const EXAMPLES: &str = "write a name such as eth0, a pattern such as \"en*\", or a range such as 192.168.0.0/16";

/// One entry of `agent.ifaces`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum IfacePattern {
    /// An interface's name, in which `*` stands for any text and `?` for one character.
    Name(String),
    /// The interface that has an address in this range. A single address is a range too.
    Range(IpNet),
}

impl IfacePattern {
    pub fn matches(&self, name: &str, addresses: &[IpAddr]) -> bool {
        match self {
            Self::Name(pattern) => WildMatch::new(pattern).matches(name),
            Self::Range(range) => addresses.iter().any(|address| range.contains(address)),
        }
    }
}

impl FromStr for IfacePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(range) = text.parse::<IpNet>() {
            return Ok(Self::Range(range.trunc()));
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::Range(address.into()));
        }
        let is_mistyped_ipv4 = text.matches('.').count() >= 2 && text.chars().all(|c| "0123456789.*?".contains(c));
        let cause = if text.is_empty() {
            "is empty"
        } else if text.contains(['/', ':']) || is_mistyped_ipv4 {
            "is not a valid address or range"
        } else if text.contains(|c: char| c.is_whitespace() || c == ',') {
            "holds several names, and each needs an entry of its own"
        } else if text.contains(['^', '$', '[', ']', '(', ')', '{', '}', '|', '\\']) {
            "looks like a regular expression, but only * and ? are special"
        } else if text.bytes().filter(|byte| *byte != b'*').count() > MAX_NAME_BYTES {
            "is longer than the 15 characters of an interface's name"
        } else {
            return Ok(Self::Name(text.into()));
        };
        Err(format!("the entry {text:?} of agent.ifaces {cause}; {EXAMPLES}"))
    }
}

impl fmt::Display for IfacePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(pattern) => f.write_str(pattern),
            Self::Range(range) => range.fmt(f),
        }
    }
}

impl TryFrom<String> for IfacePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<IfacePattern> for String {
    fn from(pattern: IfacePattern) -> Self {
        pattern.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_patterns_and_ranges_match() {
        let addresses = ["192.168.1.7", "fd00::7"].map(|address| address.parse().unwrap());
        for (entry, expected) in [
            (" enp3s0.100\n", true),
            ("enp3s0", false),
            ("en*", true),
            ("enp?s0.*", true),
            ("eth*", false),
            ("192.168.1.7", true),
            ("192.168.9.9/16", true),
            ("FD00::/8", true),
            ("10.0.0.0/8", false),
        ] {
            assert_eq!(entry.parse::<IfacePattern>().unwrap().matches("enp3s0.100", &addresses), expected, "{entry}");
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_cause() {
        for (entry, cause) in [
            (" ", "is empty"),
            ("10.0.0.0/33", "not a valid address or range"),
            ("192.168.*.*", "not a valid address or range"),
            ("eth0,eth1", "several names"),
            ("^eth[0-9]$", "regular expression"),
            ("a-very-long-interface", "15 characters"),
        ] {
            assert!(entry.parse::<IfacePattern>().unwrap_err().contains(cause), "{entry}");
        }
    }
}
