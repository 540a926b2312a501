//! Moorline's markers: the TXT records that say who owns what at a name. They are a stored format.
//!
//! Version 1 is one TXT value, and lists whole record sets. Version 2 is written only where that is not enough: it
//! also lists single values, and lets several owners' markers stand in one set. It takes as many TXT values as it
//! needs, because some providers mangle a value of over 255 bytes.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::RecordData;
use crate::dns::{
    hash::stable_hash,
    name::Name,
    records::{Type, Value},
};

/// Markers live under this label, so no binding may use a label that starts with it.
pub const MARKER_LABEL: &str = "_moorline";
const WILDCARD: &str = "-wildcard";
const DELEGATION_LABEL: &str = "_moorline-ns";
/// A longer DnsProvider name is hashed, so that the marker fits into one TXT string.
const MAX_PROVIDER_BYTES: usize = 100;
const MAX_TEXT_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marker {
    pub owner: String,
    pub provider: String,
    /// The record types of which the owner has published the whole set.
    pub types: Vec<Type>,
    /// The digests of the owner's values in the other sets.
    pub values: BTreeSet<String>,
    /// For a name that is shared across clusters: the digests of the owner IDs that may add to it.
    pub shared_with: Option<BTreeSet<String>>,
}

/// The DNS name of the marker for `name`. It is a subdomain, which works for an apex, for a CNAME and for a label of
/// any length.
pub fn place(name: &str) -> String {
    match name.strip_prefix("*.") {
        Some(parent) => format!("{MARKER_LABEL}{WILDCARD}.{parent}"),
        None => format!("{MARKER_LABEL}.{name}"),
    }
}

/// The DNS name of the marker for NS records at `name`. A subdomain would be hidden by the delegation.
pub fn delegation_place(name: &str) -> String {
    let (label, parent) = name.split_once('.').unwrap_or((name, ""));
    format!("{label}.{DELEGATION_LABEL}.{parent}")
}

pub fn places(name: &str) -> [String; 2] {
    [place(name), delegation_place(name)]
}

/// The name that a marker at `place` describes.
pub fn subject(place: &str) -> Option<Name> {
    let (label, rest) = place.split_once('.')?;
    let name = match (label.strip_prefix(MARKER_LABEL), rest.split_once('.')) {
        (Some(""), _) => rest.into(),
        (Some(WILDCARD), _) => format!("*.{rest}"),
        (_, Some((DELEGATION_LABEL, parent))) => format!("{label}.{parent}"),
        _ => return None,
    };
    Name::parse(&name).ok()
}

/// Whether Moorline or external-dns could take the value for a marker.
pub fn looks_like_marker(value: &Value) -> bool {
    let text = RecordData::Value(value.clone()).txt_content().unwrap_or_default();
    text.contains("heritage=moorline") || text.contains("heritage=external-dns")
}

/// The hash is cryptographic, so that no tenant can craft a value that passes for a stranger's.
pub fn digest(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..9])
}

pub fn value_digest(value: &Value) -> String {
    digest(&format!("{} {value}", value.type_().as_str()))
}

pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.trim_matches('"').split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

impl Marker {
    pub fn new(owner: &str, provider: &str) -> Self {
        let provider = match provider.len() {
            ..=MAX_PROVIDER_BYTES => provider.into(),
            _ => format!("{:016x}", stable_hash(provider)),
        };
        Self { owner: owner.into(), provider, ..Self::default() }
    }

    /// Parses one TXT value. `None` unless it is a marker of a known version.
    pub fn parse(text: &str) -> Option<Self> {
        let list = |key| Some(field(text, key)?.split('+').filter(|item| !item.is_empty()));
        let digests = |key| Some(list(key)?.map(String::from).collect());
        let (types, values, shared_with) = match (field(text, "heritage")?, field(text, "v")?) {
            ("moorline", "1") => (Some(list("types")?), None, None),
            ("moorline", "2") => (list("types"), digests("values"), digests("with")),
            _ => return None,
        };
        let types = types.into_iter().flatten().filter_map(Type::parse).filter(|type_| type_.is_whole_set());
        let (owner, provider) = (field(text, "owner")?.into(), field(text, "provider")?.into());
        Some(Self { owner, provider, types: types.collect(), values: values.unwrap_or_default(), shared_with })
    }

    pub fn has_same_writer(&self, other: &Self) -> bool {
        (&self.owner, &self.provider) == (&other.owner, &other.provider)
    }

    /// Adds what another TXT value of the same writer lists.
    pub fn merge(&mut self, other: Self) {
        self.types.extend(other.types);
        self.values.extend(other.values);
        if let Some(owners) = other.shared_with {
            self.shared_with.get_or_insert_default().extend(owners);
        }
    }

    pub fn owns(&self, type_: Type, data: &RecordData) -> bool {
        self.types.contains(&type_)
            || (!self.values.is_empty() && data.meaning(type_).is_some_and(|value| self.owns_value(&value)))
    }

    pub fn owns_value(&self, value: &Value) -> bool {
        self.values.contains(&value_digest(value))
    }

    /// The TXT values to write.
    pub fn texts(&self) -> Vec<String> {
        let types: Vec<_> = self.types.iter().map(|type_| type_.as_str()).collect();
        if !types.is_empty() && self.values.is_empty() && self.shared_with.is_none() {
            return self.list(1, "types", types);
        }
        let mut texts = self.list(2, "values", &self.values);
        if !types.is_empty() {
            texts.extend(self.list(2, "types", types));
        }
        texts.extend(self.shared_with.iter().flat_map(|owners| self.list(2, "with", owners)));
        texts
    }

    /// As few TXT values as hold the items, but at least one.
    fn list(&self, version: u8, key: &str, items: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        let start = format!("heritage=moorline,v={version},owner={},provider={},{key}=", self.owner, self.provider);
        let (mut texts, mut text) = (Vec::new(), start.clone());
        for item in items {
            if text.len() > start.len() && text.len() + 1 + item.as_ref().len() > MAX_TEXT_BYTES {
                texts.push(std::mem::replace(&mut text, start.clone()));
            }
            if text.len() > start.len() {
                text.push('+');
            }
            text += item.as_ref();
        }
        texts.push(text);
        texts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    fn read(texts: &[String]) -> Option<Marker> {
        let mut marker = Marker::parse(&texts[0])?;
        texts[1..].iter().try_for_each(|text| Marker::parse(text).map(|more| marker.merge(more)))?;
        Some(marker)
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        let text = "heritage=moorline,v=1,owner=east,provider=corp,types=A+AAAA";
        let marker = Marker { types: vec![Type::A, Type::Aaaa], ..Marker::new("east", "corp") };
        assert_eq!((marker.texts(), Marker::parse(text)), (vec![text.into()], Some(marker)));
        assert_eq!(Marker::parse(&text.replace("v=1", "v=3")), None);
        assert_eq!(place("example.com"), "_moorline.example.com");
        assert_eq!(place("*.example.com"), "_moorline-wildcard.example.com");
    }

    #[test]
    fn version_2_never_changes() {
        let marker = Marker {
            types: vec![Type::A],
            values: [value_digest(&Value::parse(Type::Txt, "v=spf1 -all").unwrap())].into(),
            shared_with: Some([digest("west")].into()),
            ..Marker::new("east", "corp")
        };
        let texts = ["values=P_D74Y0n26sc", "types=A", "with=dqeWIItxd5wD"]
            .map(|list| format!("heritage=moorline,v=2,owner=east,provider=corp,{list}"));
        assert_eq!((marker.texts(), read(&texts)), (texts.into(), Some(marker)));
        assert_eq!(delegation_place("lab.example.com"), "lab._moorline-ns.example.com");
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn markers_and_their_places_read_back(
            owner in "[A-Za-z0-9._-]{1,63}",
            provider in "[a-z.-]{1,253}",
            value_count in 0..30_u8,
            name in "(\\*\\.)?[a-z_-]{1,63}\\.test",
            noise in "((heritage|v|owner|types)?=?(moorline|1|\\PC)?,?){0,6}",
        ) {
            let values = (0..value_count).map(|number| digest(&number.to_string())).collect();
            let marker = Marker { types: Type::WHOLE_SET.into(), values, ..Marker::new(&owner, &provider) };
            prop_assert!(marker.texts().iter().all(|text| text.len() <= 255));
            prop_assert_eq!(read(&marker.texts()), Some(marker));
            for place in places(&name) {
                prop_assert_eq!(subject(&place), Name::parse(&name).ok());
            }
            prop_assert_eq!(Marker::parse(&noise), None);
        }
    }
}
