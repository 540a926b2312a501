//! Parses one page of a list as it arrives, and passes on each object as soon as it is complete.
//! A page of large objects therefore needs only the memory of a few of them.

use serde::{Deserialize, de::Error};
use serde_json::value::RawValue;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Position {
    #[default]
    Start,
    InObject,
    InItems,
    End,
}

#[derive(Default)]
pub struct Page {
    unread: Vec<u8>,
    /// Parsing waits until `unread` is this long. The length doubles while a value is incomplete, so that a large
    /// value is not scanned again for each chunk.
    parse_at_length: usize,
    position: Position,
    metadata: PageMetadata,
}

impl Page {
    pub fn push(
        &mut self,
        chunk: &[u8],
        each: &mut impl FnMut(&str) -> serde_json::Result<()>,
    ) -> serde_json::Result<()> {
        self.unread.extend_from_slice(chunk);
        if self.unread.len() < self.parse_at_length { Ok(()) } else { self.read(each) }
    }

    pub fn finish(mut self, each: &mut impl FnMut(&str) -> serde_json::Result<()>) -> serde_json::Result<PageMetadata> {
        self.read(each)?;
        if self.position == Position::End { Ok(self.metadata) } else { Err(Error::custom("it is not a whole list")) }
    }

    fn read(&mut self, each: &mut impl FnMut(&str) -> serde_json::Result<()>) -> serde_json::Result<()> {
        let mut rest = &self.unread[..];
        loop {
            rest = skip(b',', rest).unwrap_or(rest);
            (self.position, rest) = match self.position {
                Position::Start if let Some(after) = skip(b'{', rest) => (Position::InObject, after),
                Position::InObject if let Some(after) = skip(b'}', rest) => (Position::End, after),
                Position::InItems if let Some(after) = skip(b']', rest) => (Position::InObject, after),
                Position::InItems if let Some((item, after)) = value(rest) => {
                    each(item)?;
                    (Position::InItems, after)
                }
                Position::InObject if let Some((name, after)) = field_name(rest) => match (name, skip(b'[', after)) {
                    (r#""items""#, Some(after)) => (Position::InItems, after),
                    _ => {
                        let Some((json, after)) = value(after) else { break };
                        if name == r#""metadata""# {
                            self.metadata = serde_json::from_str(json)?;
                        }
                        (Position::InObject, after)
                    }
                },
                _ => break,
            };
        }
        self.unread.drain(..self.unread.len() - rest.len());
        self.parse_at_length = 2 * self.unread.len();
        Ok(())
    }
}

/// What follows `byte`, if the text starts with it.
fn skip(byte: u8, text: &[u8]) -> Option<&[u8]> {
    text.trim_ascii_start().strip_prefix(&[byte])
}

/// The first JSON value and what follows it. `None` if nothing follows, since a number might have more digits.
fn value(text: &[u8]) -> Option<(&str, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>();
    let value = values.next()?.ok()?;
    Some((value.get(), text.get(values.byte_offset()..).filter(|rest| !rest.is_empty())?))
}

/// The name of the first field, in its quotes, and what follows its colon.
fn field_name(text: &[u8]) -> Option<(&str, &[u8])> {
    let (name, after) = value(text)?;
    Some((name, skip(b':', after)?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(chunks: &mut dyn Iterator<Item = &[u8]>) -> serde_json::Result<(Vec<Value>, String)> {
        let (mut page, mut items) = (Page::default(), Vec::new());
        let mut each = |item: &str| serde_json::from_str(item).map(|item| items.push(item));
        for chunk in chunks {
            page.push(chunk, &mut each)?;
        }
        page.finish(&mut each).map(|metadata| (items, metadata.r#continue))
    }

    #[test]
    fn only_a_complete_list_parses_whatever_the_chunk_size() {
        let items = [json!({"items": [1], "metadata": {"continue": "no"}}), json!({"a": "é]},\"\u{1}", "b": -1.5e30})];
        let sorted = json!({"count": 12345, "items": items, "metadata": {"continue": "next"}});
        let metadata_first = format!(r#"{{"metadata":{{"continue":"next"}},"items":{}}}"#, json!(items));
        for list in [sorted.to_string(), format!("{sorted:#}"), metadata_first] {
            let bytes = list.as_bytes();
            for size in 1..bytes.len() {
                assert_eq!(read(&mut bytes.chunks(size)).unwrap(), (items.to_vec(), "next".into()), "{size} of {list}");
                assert!(read(&mut bytes[..size].chunks(7)).is_err(), "{size} of {list}");
            }
        }
    }

    #[test]
    fn items_may_be_null() {
        assert_eq!(
            read(&mut [&br#"{"items":null,"metadata":{}}"#[..]].into_iter()).unwrap().0,
            [(); 0].map(Value::from)
        );
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "<html>", "[]", r#"{"items":[{"a":}]}"#] {
            assert!(read(&mut [text.as_bytes()].into_iter()).is_err(), "{text}");
        }
    }
}
