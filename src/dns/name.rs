//! DNS names in canonical form: ASCII, lower case, and no final dot.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

pub const MAX_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A valid name in canonical form. Labels contain only letters, digits, `-` and `_`, but the first label may be `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// Accepts any case, a final dot and international names. The error is a clause such as "it has an empty label".
    pub fn parse(text: &str) -> Result<Self, String> {
        let name = normalized(text)?;
        if name.len() > MAX_BYTES {
            return Err(format!("it is longer than {MAX_BYTES} bytes"));
        }
        for label in name.strip_prefix("*.").unwrap_or(&name).split('.') {
            if label.is_empty() {
                return Err("it has an empty label".into());
            }
            if label.len() > MAX_LABEL_BYTES {
                return Err(format!("a label is longer than {MAX_LABEL_BYTES} bytes"));
            }
            if let Some(invalid) = label.chars().find(|c| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_')) {
                return Err(format!("it contains the character {invalid:?}"));
            }
        }
        Ok(Self(name.into()))
    }

    /// Parses a host name, which can be neither a wildcard nor a mistyped IP address.
    pub fn host(text: &str) -> Result<Self, String> {
        let name = Self::parse(text)?;
        if name.is_wildcard() {
            return Err("it is a wildcard".into());
        }
        if name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit())) {
            return Err("its last label is a number".into());
        }
        Ok(name)
    }

    pub fn is_wildcard(&self) -> bool {
        self.starts_with("*.")
    }

    /// Whether the name is `zone` or a subdomain of it.
    pub fn is_in(&self, zone: &str) -> bool {
        is_in(self, zone)
    }

    /// The longest of `zones` that contains the name.
    pub fn zone_among<'a>(&self, zones: &'a [Name]) -> Option<&'a Name> {
        zones.iter().filter(|zone| self.is_in(zone)).max_by_key(|zone| zone.len())
    }
}

pub fn is_in(name: &str, zone: &str) -> bool {
    name.strip_suffix(zone).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The name itself, then its parent, and so on, like `Path::ancestors`.
pub fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| name.split_once('.').map(|(_, parent)| parent))
}

/// The canonical form of a name, a template or a pattern. Unlike [`Name::parse`], it does not validate the labels.
pub fn normalized(text: &str) -> Result<String, String> {
    let text = text.trim();
    let mut ascii = if text.is_ascii() {
        text.to_ascii_lowercase()
    } else {
        idna::domain_to_ascii(text).map_err(|_| "it is not a valid international name")?
    };
    if ascii.ends_with('.') {
        ascii.pop();
    }
    Ok(ascii)
}

/// What a template has in place of a member's name. A member is a node, or an endpoint of a headless Service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placeholder {
    Node,
    /// An endpoint's host name, or else its pod's name.
    Pod,
    /// Only for the endpoints that have a host name.
    Hostname,
}

impl Placeholder {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Node => "{node}",
            Self::Pod => "{pod}",
            Self::Hostname => "{hostname}",
        }
    }

    /// Finds a placeholder in any letter case. `None` for a plain name.
    pub fn of(template: &str) -> Option<Self> {
        let from_brace = &template.as_bytes()[template.find('{')?..];
        [Self::Node, Self::Pod, Self::Hostname].into_iter().find(|placeholder| {
            let text = placeholder.as_str().as_bytes();
            from_brace.windows(text.len()).any(|window| window.eq_ignore_ascii_case(text))
        })
    }
}

pub fn is_template(spec_name: &str) -> bool {
    Placeholder::of(spec_name).is_some()
}

/// Fills a member's name into a template. A plain name stays as it is.
pub fn for_member(template: &str, member: &str) -> String {
    match Placeholder::of(template) {
        Some(placeholder) => template.to_ascii_lowercase().replace(placeholder.as_str(), member),
        None => template.into(),
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    #[test]
    fn names_are_taken_as_people_write_them() {
        for (text, meant) in [
            (" Web.Example.COM.\n", "web.example.com"),
            ("*.Bücher.example", "*.xn--bcher-kva.example"),
            ("_sip._tcp.example.com", "_sip._tcp.example.com"),
            ("例え。テスト。", "xn--r8jz45g.xn--zckzah"),
        ] {
            assert_eq!(Name::parse(text).as_deref(), Ok(meant));
        }
    }

    #[test]
    fn the_error_says_what_is_wrong_with_a_name() {
        let (long_label, long_name) = ("a".repeat(64), "a.".repeat(127) + "a");
        for (text, problem) in [
            ("a..b", "empty label"),
            ("a.b..", "empty label"),
            (".", "empty label"),
            ("a.*.b", "'*'"),
            ("a\"b", "'\"'"),
            (&long_label, "63 bytes"),
            (&long_name, "253 bytes"),
        ] {
            assert!(Name::parse(text).unwrap_err().contains(problem), "{text}");
        }
        assert!(Name::host("192.0.2.256").is_err());
    }

    #[test]
    fn a_zone_contains_only_whole_labels() {
        let name = Name::parse("web.badexample.com").unwrap();
        assert_eq!(["example.com", "com", "web.badexample.com"].map(|zone| name.is_in(zone)), [false, true, true]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_name_reads_back_as_itself(text in "[a-cA-Cßé。*_.{}-]{0,12}|\\PC{0,12}") {
            if let Ok(name) = Name::parse(&for_member(&text, "n1")) {
                prop_assert_eq!(Name::parse(&format!("{}.", name.to_uppercase())), Ok(name));
            }
        }
    }
}
