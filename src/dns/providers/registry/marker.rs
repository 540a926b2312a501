//! The TXT records that say who owns a name: Moorline's markers, which are a stored format, and external-dns's.

use std::fmt;

use crate::{
    api::Adoption,
    dns::{hash::stable_hash, name::Name, records::Type},
};

/// Markers live under this label, so no binding may use a label that starts with it.
pub const MARKER_LABEL: &str = "_moorline";
const WILDCARD: &str = "-wildcard";
/// A longer DnsProvider name is hashed, so that the marker fits into one TXT string of 255 bytes.
const MAX_PROVIDER_BYTES: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub struct Marker {
    pub owner: String,
    pub provider: String,
    /// The record types that the owner has published at the name. Any other type belongs to someone else.
    pub types: Vec<Type>,
}

/// The DNS name of the marker for `name`. It is a subdomain, which works for an apex, for a CNAME and for a label of
/// any length.
pub fn place(name: &str) -> String {
    match name.strip_prefix("*.") {
        Some(parent) => format!("{MARKER_LABEL}{WILDCARD}.{parent}"),
        None => format!("{MARKER_LABEL}.{name}"),
    }
}

/// The inverse of [`place`]: the name that a marker at `place` describes.
pub fn subject(place: &str) -> Option<Name> {
    let name = match place.strip_prefix(MARKER_LABEL)?.split_once('.')? {
        ("", name) => name.into(),
        (WILDCARD, parent) => format!("*.{parent}"),
        _ => return None,
    };
    Name::parse(&name).ok()
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.trim_matches('"').split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

impl Marker {
    pub fn new(owner: &str, provider: &str) -> Self {
        let provider = match provider.len() {
            ..=MAX_PROVIDER_BYTES => provider.into(),
            _ => format!("{:016x}", stable_hash(provider)),
        };
        Self { owner: owner.into(), provider, types: Vec::new() }
    }

    /// `None` unless the text is a marker of version 1.
    pub fn parse(text: &str) -> Option<Self> {
        if (field(text, "heritage")?, field(text, "v")?) != ("moorline", "1") {
            return None;
        }
        let types = field(text, "types")?.split('+').filter_map(Type::parse).filter(|type_| *type_ != Type::Txt);
        Some(Self {
            owner: field(text, "owner")?.into(),
            provider: field(text, "provider")?.into(),
            types: types.collect(),
        })
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = self.types.iter().map(|type_| type_.as_str()).collect::<Vec<_>>().join("+");
        write!(f, "heritage=moorline,v=1,owner={},provider={},types={types}", self.owner, self.provider)
    }
}

pub fn external_dns_owner(text: &str) -> Option<&str> {
    field(text, "external-dns/owner").filter(|_| field(text, "heritage") == Some("external-dns"))
}

/// The DNS names at which external-dns may have put its marker for one record set.
pub fn external_dns_places(adoption: &Adoption, name: &str, type_: Type, is_alias: bool) -> Vec<String> {
    const TEMPLATE: &str = "%{record_type}";
    let (label, rest) = name.split_once('.').map_or((name, String::new()), |(label, rest)| (label, format!(".{rest}")));
    let replacement = adoption.wildcard_replacement.trim();
    let label = if label == "*" && !replacement.is_empty() { replacement } else { label };
    let (prefix, suffix) = (adoption.txt_prefix.trim(), adoption.txt_suffix.trim());
    let is_templated = prefix.contains(TEMPLATE) || suffix.contains(TEMPLATE);
    let place = |type_: &str| {
        let infix = if is_templated || type_.is_empty() { String::new() } else { format!("{type_}-") };
        format!("{prefix}{infix}{label}{suffix}{rest}").replace(TEMPLATE, type_).to_ascii_lowercase()
    };
    let mut places = vec![place(type_.as_str())];
    // external-dns's older format has no type in the name, and was never used for AAAA.
    if type_ != Type::Aaaa {
        places.push(place(""));
    }
    // external-dns has also marked Route 53 aliases as CNAMEs.
    if is_alias {
        places.push(place("cname"));
    }
    places
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        let text = "heritage=moorline,v=1,owner=east,provider=corp,types=A+AAAA";
        let marker = Marker { types: vec![Type::A, Type::Aaaa], ..Marker::new("east", "corp") };
        assert_eq!((Marker::parse(text), marker.to_string()), (Some(marker), text.into()));
        assert_eq!(Marker::parse(&text.replace("v=1", "v=2")), None);
        assert_eq!(place("example.com"), "_moorline.example.com");
        assert_eq!(place("*.example.com"), "_moorline-wildcard.example.com");
    }

    #[test]
    fn external_dns_markers_are_looked_for_in_each_of_its_formats() {
        for (prefix, suffix, wildcard, name, expected) in [
            ("", "", "", "www.ex.com", ["a-www.ex.com", "www.ex.com"]),
            ("TXT-", "", "", "www.ex.com", ["txt-a-www.ex.com", "txt-www.ex.com"]),
            ("", "-own", "", "www.ex.com", ["a-www-own.ex.com", "www-own.ex.com"]),
            ("_%{record_type}.", "", "", "ex.com", ["_a.ex.com", "_.ex.com"]),
            ("", "", "", "*.ex.com", ["a-*.ex.com", "*.ex.com"]),
            ("", "", "any", "*.ex.com", ["a-any.ex.com", "any.ex.com"]),
        ] {
            let [txt_prefix, txt_suffix, wildcard_replacement] = [prefix, suffix, wildcard].map(String::from);
            let adoption = Adoption { owners: vec![], txt_prefix, txt_suffix, wildcard_replacement };
            assert_eq!(external_dns_places(&adoption, name, Type::A, false), expected);
        }
        assert_eq!(external_dns_owner("\"heritage=external-dns,external-dns/owner=old,x=y\""), Some("old"));
        assert_eq!(external_dns_owner("heritage=other,external-dns/owner=old"), None);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn markers_and_their_places_read_back(
            owner in "[A-Za-z0-9._-]{1,63}",
            provider in "[a-z.-]{1,253}",
            name in "(\\*\\.)?[a-z_-]{1,63}\\.test",
            noise in "((heritage|v|owner|types)?=?(moorline|1|\\PC)?,?){0,6}",
        ) {
            let marker = Marker { types: Type::PUBLISHED.into(), ..Marker::new(&owner, &provider) };
            prop_assert!(marker.to_string().len() <= 255);
            prop_assert_eq!(Marker::parse(&marker.to_string()), Some(marker));
            prop_assert_eq!(subject(&place(&name)), Name::parse(&name).ok());
            prop_assert_eq!(Marker::parse(&noise), None);
        }
    }
}
