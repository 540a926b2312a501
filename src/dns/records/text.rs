//! The pieces of a record's value as a zone file writes it (RFC 1035, section 5.1).

use std::fmt::Write;

/// How the three digits of an escape such as `\042` are read.
#[derive(Clone, Copy, PartialEq)]
pub enum Escapes {
    Decimal = 10,
    /// Route 53's way.
    Octal = 8,
}

/// Splits a value at white space. The error shows the `example`.
pub fn fields<'a, const N: usize>(text: &'a str, example: &str) -> Result<[&'a str; N], String> {
    let fields: Vec<_> = text.split_whitespace().collect();
    fields.try_into().map_err(|_| format!("it must be written like {example}"))
}

pub fn number(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("{text:?} is not a number from 0 to 65535"))
}

/// Writes each string in quotes, so that no byte of it can end the string or the record.
pub fn quoted<'a>(strings: impl IntoIterator<Item = &'a [u8]>, escapes: Escapes) -> String {
    let quote = |string: &[u8]| {
        let mut text = String::from('"');
        for &byte in string {
            let _ = match byte {
                b'"' | b'\\' => write!(text, "\\{}", char::from(byte)),
                b' '..=b'~' => text.write_char(byte.into()),
                _ if escapes == Escapes::Octal => write!(text, "\\{byte:03o}"),
                _ => write!(text, "\\{byte:03}"),
            };
        }
        text + "\""
    };
    strings.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// The inverse of [`quoted`]. `None` unless the text consists of one or more quoted strings.
pub fn unquoted(text: &str, escapes: Escapes) -> Option<Vec<Vec<u8>>> {
    let (mut strings, mut rest) = (Vec::new(), text.as_bytes().trim_ascii());
    loop {
        let mut string = Vec::new();
        rest = rest.strip_prefix(b"\"")?;
        loop {
            let (byte, after) = match rest {
                [b'"', after @ ..] => break rest = after.trim_ascii_start(),
                [b'\\', b'0'..=b'9', ..] => {
                    let digits = std::str::from_utf8(rest.get(1..4)?).ok()?;
                    (u8::from_str_radix(digits, escapes as u32).ok()?, &rest[4..])
                }
                [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
                [] => return None,
            };
            string.push(byte);
            rest = after;
        }
        strings.push(string);
        if rest.is_empty() {
            return Some(strings);
        }
    }
}
