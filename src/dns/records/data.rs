//! The values of TXT, MX, CAA, NS, HTTPS and PTR records.
//!
//! hickory's parser is not used. It reads zone files, in which `;`, `(` and `$` have a meaning, and a user's value is
//! plain text.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{
    Type,
    text::{self, Escapes},
};
use crate::dns::name::Name;

const MAX_VALUE_BYTES: usize = 4096;
const MAX_STRING_BYTES: usize = 255;
/// The parameters of an HTTPS record (RFC 9460). The position of each is its number.
const HTTPS_KEYS: [&str; 7] = ["mandatory", "alpn", "no-default-alpn", "port", "ipv4hint", "ech", "ipv6hint"];

/// One value, in both of its canonical forms.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Data {
    pub type_: Type,
    /// As in a DNS message, without compression.
    pub wire: Box<[u8]>,
    /// As in a zone file.
    pub text: Box<str>,
}

impl Data {
    pub(super) fn parse(type_: Type, text: &str) -> Result<Self, String> {
        let mut wire = Vec::new();
        let text = match type_ {
            Type::Txt => {
                let strings = strings_of(text);
                let too_long = strings.iter().map(Vec::len).sum::<usize>() > MAX_VALUE_BYTES;
                return if too_long { Err(too_long_error()) } else { Ok(Self::txt(&strings)) };
            }
            Type::Mx => {
                let [preference, host] = text::fields(text, "10 mail.example.com")?;
                let preference = text::number(preference)?;
                wire.extend(preference.to_be_bytes());
                format!("{preference} {}", host_or_root(host, &mut wire)?)
            }
            Type::Caa => caa(text, &mut wire)?,
            Type::Https => https(text, &mut wire)?,
            _ => host(text, &mut wire)?.to_string(),
        };
        if wire.len() > MAX_VALUE_BYTES {
            return Err(too_long_error());
        }
        Ok(Self { type_, wire: wire.into(), text: text.into() })
    }

    /// A TXT value. A string that is too long for DNS becomes several.
    pub fn txt(strings: &[impl AsRef<[u8]>]) -> Self {
        let mut pieces: Vec<&[u8]> = Vec::new();
        for string in strings.iter().map(AsRef::as_ref) {
            pieces.extend(string.chunks(MAX_STRING_BYTES).chain(string.is_empty().then_some(string)));
        }
        let wire = pieces.iter().flat_map(|piece| [piece.len() as u8].into_iter().chain(piece.iter().copied()));
        Self { type_: Type::Txt, wire: wire.collect(), text: text::quoted(pieces, Escapes::Decimal).into() }
    }

    /// The strings of a TXT value.
    pub fn strings(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &*self.wire;
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first()?;
            let (string, after) = after.split_at_checked((*length).into())?;
            rest = after;
            Some(string)
        })
    }

    /// The flags, the tag and the value of a CAA value.
    pub fn caa_fields(&self) -> Option<(u8, &[u8], &[u8])> {
        let [flags, length, rest @ ..] = &*self.wire else { return None };
        let (tag, value) = rest.split_at_checked((*length).into())?;
        Some((*flags, tag, value))
    }
}

fn too_long_error() -> String {
    format!("it is longer than {MAX_VALUE_BYTES} bytes")
}

/// Text in quotes is read as in a zone file, and any other text is taken as it is.
fn strings_of(text: &str) -> Vec<Vec<u8>> {
    text::unquoted(text, Escapes::Decimal).unwrap_or_else(|| vec![text.trim().into()])
}

fn host(text: &str, wire: &mut Vec<u8>) -> Result<Name, String> {
    let name = Name::host(text)?;
    for label in name.split('.').chain([""]) {
        wire.push(label.len() as u8);
        wire.extend(label.bytes());
    }
    Ok(name)
}

/// The root means "no mail" in an MX record, and "this name" in an HTTPS record.
fn host_or_root(text: &str, wire: &mut Vec<u8>) -> Result<String, String> {
    if text == "." {
        wire.push(0);
        return Ok(".".into());
    }
    host(text, wire).map(|name| name.to_string())
}

fn caa(text: &str, wire: &mut Vec<u8>) -> Result<String, String> {
    fn first_word(text: &str) -> Result<(&str, &str), &'static str> {
        text.trim().split_once(char::is_whitespace).ok_or("it must be written like 0 issue letsencrypt.org")
    }
    let (flags, rest) = first_word(text)?;
    let (tag, value) = first_word(rest)?;
    let flags: u8 = flags.parse().map_err(|_| format!("the flags {flags:?} are not a number from 0 to 255"))?;
    if tag.len() > 15 || !tag.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(format!("the tag {tag:?} is not a word of up to 15 letters and digits"));
    }
    let (tag, value) = (tag.to_ascii_lowercase(), strings_of(value).concat());
    wire.extend([flags, tag.len() as u8].iter().chain(tag.as_bytes()).chain(&value));
    Ok(format!("{flags} {tag} {}", text::quoted([&*value], Escapes::Decimal)))
}

fn https_key(name: &str) -> Result<usize, String> {
    let key = HTTPS_KEYS.iter().position(|known| known.eq_ignore_ascii_case(name));
    key.ok_or_else(|| format!("the parameter {name:?} is none of {}", HTTPS_KEYS.join(", ")))
}

fn https(text: &str, wire: &mut Vec<u8>) -> Result<String, String> {
    let mut words = text.split_whitespace();
    let (Some(priority), Some(target)) = (words.next(), words.next()) else {
        return Err("it must be written like 1 . alpn=h2".into());
    };
    let priority = text::number(priority)?;
    wire.extend(priority.to_be_bytes());
    let mut canonical = format!("{priority} {}.", host_or_root(target, wire)?.trim_end_matches('.'));

    let mut parameters = BTreeMap::new();
    for word in words {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        if parameters.insert(https_key(name)?, value.trim_matches('"')).is_some() {
            return Err(format!("it has the parameter {name} twice"));
        }
    }
    let has = |name: &str| https_key(name).is_ok_and(|key| parameters.contains_key(&key));
    if priority == 0 && !parameters.is_empty() {
        return Err("the priority 0 takes no parameters".into());
    }
    if has("no-default-alpn") && !has("alpn") {
        return Err("no-default-alpn needs alpn".into());
    }
    for (&key, value) in &parameters {
        let name = HTTPS_KEYS[key];
        let (bytes, value) = https_parameter(name, value, has).ok_or(format!("{value:?} is no value for {name}"))?;
        wire.extend([key as u16, bytes.len() as u16].into_iter().flat_map(u16::to_be_bytes).chain(bytes));
        canonical += &if value.is_empty() { format!(" {name}") } else { format!(" {name}=\"{value}\"") };
    }
    Ok(canonical)
}

/// A parameter's value on the wire and as text. `has` says whether the record has another parameter.
fn https_parameter(name: &str, value: &str, has: impl Fn(&str) -> bool) -> Option<(Vec<u8>, String)> {
    let mut items = Vec::<(Vec<u8>, String)>::new();
    for item in value.split(',') {
        items.push(match name {
            "mandatory" if has(item) => {
                let key = https_key(item).ok().filter(|key| *key > 0)?;
                ((key as u16).to_be_bytes().into(), HTTPS_KEYS[key].into())
            }
            "alpn" if item.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./-".contains(&byte)) => {
                let length = u8::try_from(item.len()).ok().filter(|length| *length > 0)?;
                ([&[length], item.as_bytes()].concat(), item.into())
            }
            "no-default-alpn" if value.is_empty() => Default::default(),
            "port" => value.parse().ok().map(|port: u16| (port.to_be_bytes().into(), port.to_string()))?,
            "ipv4hint" => item.parse().ok().map(|ip: Ipv4Addr| (ip.octets().into(), ip.to_string()))?,
            "ipv6hint" => item.parse().ok().map(|ip: Ipv6Addr| (ip.octets().into(), ip.to_string()))?,
            "ech" if !value.is_empty() => (STANDARD.decode(value).ok()?, value.into()),
            _ => return None,
        });
    }
    if name == "mandatory" {
        items.sort();
        items.dedup();
    }
    let (bytes, texts): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    Some((bytes.concat(), texts.join(",")))
}
