//! external-dns's markers: reads them for adoption, and writes them for `deletionPolicy: HandBack`.

use super::{NameRecords, RecordData, RecordSet, marker::field};
use crate::{
    api::Adoption,
    dns::{name, records::Type},
};

pub fn owner(text: &str) -> Option<&str> {
    field(text, "external-dns/owner").filter(|_| field(text, "heritage") == Some("external-dns"))
}

/// external-dns deletes a marker by the text that it would write itself, so this must be exactly that text.
pub fn marker_for(owner: &str) -> RecordData {
    RecordData::txt(&format!("heritage=external-dns,external-dns/owner={owner}"))
}

pub fn owner_of(data: &RecordData) -> Option<String> {
    owner(&data.txt_content()?).map(String::from)
}

/// The DNS names at which external-dns may have put its marker for one record set, today's format first.
pub fn places(adoption: &Adoption, name: &str, type_: Type, is_alias: bool) -> Vec<String> {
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
    // external-dns has also marked Route 53 aliases as CNAMEs.
    if is_alias {
        places.push(place("cname"));
    }
    // Its older format has no type in the name. That was never used for AAAA, and must not be taken to cover a
    // stranger's MX or TXT records at the same name.
    if type_.is_whole_set() && type_ != Type::Aaaa {
        places.push(place(""));
    }
    let is_label = |label: &str| matches!(label.len(), 1..=63);
    places.retain(|place| place.len() <= name::MAX_BYTES && place.split('.').all(is_label));
    places
}

pub fn places_of(adoption: &Adoption, set: &RecordSet) -> Vec<String> {
    places(adoption, &set.name, set.type_, set.alias().is_some())
}

/// Each of external-dns's markers for a set: its DNS name, its value and its owner ID.
pub fn markers_of(adoption: &Adoption, set: &RecordSet, held: &NameRecords) -> Vec<(String, RecordData, String)> {
    let mut found = Vec::new();
    for place in places_of(adoption, set) {
        for data in held.set(&place, Type::Txt).into_iter().flat_map(|txt| &txt.data) {
            found.extend(owner_of(data).map(|owner| (place.clone(), data.clone(), owner)));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(places(&adoption, name, Type::A, false), expected);
        }
        assert_eq!(owner("\"heritage=external-dns,external-dns/owner=old,x=y\""), Some("old"));
        assert_eq!(owner("heritage=other,external-dns/owner=old"), None);
    }
}
