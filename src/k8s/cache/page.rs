//! Takes one page of a list as it arrives, and hands on each object when that is whole.
//! So a page of bulky objects needs the memory of a few of them.

use serde::{Deserialize, de::Error};
use serde_json::value::RawValue;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Start,
    AmongFields,
    AmongItems,
    End,
}

#[derive(Default)]
pub struct Page {
    unread: Vec<u8>,
    /// Doubles while a value is incomplete, so that a large one is not scanned again for each piece.
    worth_reading: usize,
    place: Place,
    metadata: PageMetadata,
}

type Outcome<T> = serde_json::Result<T>;

impl Page {
    pub fn push(&mut self, piece: &[u8], each: &mut impl FnMut(&str) -> Outcome<()>) -> Outcome<()> {
        self.unread.extend_from_slice(piece);
        if self.unread.len() < self.worth_reading { Ok(()) } else { self.read(each) }
    }

    pub fn finish(mut self, each: &mut impl FnMut(&str) -> Outcome<()>) -> Outcome<PageMetadata> {
        self.read(each)?;
        if self.place == Place::End { Ok(self.metadata) } else { Err(Error::custom("it is not a whole list")) }
    }

    fn read(&mut self, each: &mut impl FnMut(&str) -> Outcome<()>) -> Outcome<()> {
        let mut rest = &self.unread[..];
        loop {
            rest = past(b',', rest).unwrap_or(rest);
            (self.place, rest) = match self.place {
                Place::Start if let Some(after) = past(b'{', rest) => (Place::AmongFields, after),
                Place::AmongFields if let Some(after) = past(b'}', rest) => (Place::End, after),
                Place::AmongItems if let Some(after) = past(b']', rest) => (Place::AmongFields, after),
                Place::AmongItems if let Some((item, after)) = value(rest) => {
                    each(item)?;
                    (Place::AmongItems, after)
                }
                Place::AmongFields if let Some((name, after)) = field_name(rest) => match (name, past(b'[', after)) {
                    (r#""items""#, Some(after)) => (Place::AmongItems, after),
                    _ => {
                        let Some((json, after)) = value(after) else { break };
                        if name == r#""metadata""# {
                            self.metadata = serde_json::from_str(json)?;
                        }
                        (Place::AmongFields, after)
                    }
                },
                _ => break,
            };
        }
        self.unread.drain(..self.unread.len() - rest.len());
        self.worth_reading = 2 * self.unread.len();
        Ok(())
    }
}

fn past(mark: u8, text: &[u8]) -> Option<&[u8]> {
    text.trim_ascii_start().strip_prefix(&[mark])
}

/// The first value and what follows it. `None` unless something does, since a number might go on.
fn value(text: &[u8]) -> Option<(&str, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<&RawValue>();
    let value = values.next()?.ok()?;
    Some((value.get(), text.get(values.byte_offset()..).filter(|rest| !rest.is_empty())?))
}

/// The name is in its quotes.
fn field_name(text: &[u8]) -> Option<(&str, &[u8])> {
    let (name, after) = value(text)?;
    Some((name, past(b':', after)?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(pieces: &mut dyn Iterator<Item = &[u8]>) -> Outcome<(Vec<Value>, String)> {
        let (mut page, mut items) = (Page::default(), Vec::new());
        let mut each = |item: &str| serde_json::from_str(item).map(|item| items.push(item));
        for piece in pieces {
            page.push(piece, &mut each)?;
        }
        page.finish(&mut each).map(|metadata| (items, metadata.r#continue))
    }

    #[test]
    fn a_list_reads_the_same_in_pieces_of_any_size_and_never_when_it_is_cut_short() {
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
    fn no_items_may_be_null_and_what_is_no_list_is_refused() {
        assert_eq!(
            read(&mut [&br#"{"items":null,"metadata":{}}"#[..]].into_iter()).unwrap().0,
            [(); 0].map(Value::from)
        );
        for text in ["", "<html>", "[]", r#"{"items":[{"a":}]}"#] {
            assert!(read(&mut [text.as_bytes()].into_iter()).is_err(), "{text}");
        }
    }
}
