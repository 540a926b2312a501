//! Route 53's documents, its spelling of names, and its limits on one request.

use std::fmt::Write;

use quick_xml::escape::escape;
use serde::Deserialize;

use crate::dns::{
    providers::{
        Change,
        registry::{Datum, Held, Listing, RecordSet},
    },
    records::{Type, Value},
};

const MAX_VALUES: f64 = 1000.0;
const MAX_CHARACTERS: f64 = 32_000.0;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ZoneAnswer {
    pub hosted_zone: HostedZone,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostedZone {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Page {
    resource_record_sets: Sets,
    pub is_truncated: bool,
    pub next_record_name: Option<String>,
    pub next_record_type: Option<String>,
    pub next_record_identifier: Option<String>,
}

#[derive(Deserialize)]
struct Sets {
    #[serde(default, rename = "ResourceRecordSet")]
    all: Vec<Set>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Set {
    name: String,
    r#type: String,
    set_identifier: Option<String>,
    #[serde(default, rename = "TTL")]
    ttl: u32,
    #[serde(default)]
    resource_records: Values,
    alias_target: Option<Alias>,
}

#[derive(Default, Deserialize)]
struct Values {
    #[serde(default, rename = "ResourceRecord")]
    all: Vec<Text>,
}

#[derive(Deserialize)]
struct Text {
    #[serde(rename = "Value")]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Alias {
    hosted_zone_id: String,
    #[serde(rename = "DNSName")]
    dns_name: String,
    evaluate_target_health: String,
}

/// An ErrorResponse, or an InvalidChangeBatch.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Refusal {
    pub error: Cause,
    pub messages: Messages,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Cause {
    pub code: String,
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Messages {
    pub message: Vec<String>,
}

/// Of the characters that Route 53 writes in octal, only `*` can be in a name that concerns us.
pub fn plain_name(name: &str) -> String {
    name.trim_end_matches('.').replace("\\052", "*").to_ascii_lowercase()
}

pub fn escaped_name(name: &str) -> String {
    name.replace('*', "\\052")
}

/// A deletion must repeat a value letter for letter, so one that we would spell otherwise stays as it is.
fn datum(type_: Type, text: &str) -> Datum {
    let inner = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    let parsed = match type_ {
        Type::Txt => {
            inner.filter(|inner| !inner.contains('"')).map(|inner| Datum::Txt([inner.as_bytes().into()].into()))
        }
        _ => Value::parse(text).filter(|value| value.to_string() == text).map(Datum::Value),
    };
    parsed.unwrap_or_else(|| Datum::Raw(text.into()))
}

fn element(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

impl Page {
    /// Adds the sets at `only`, or all.
    pub fn read(&self, only: Option<&str>, listing: &mut Listing) {
        for set in &self.resource_record_sets.all {
            let name = plain_name(&set.name);
            match (Type::parse(&set.r#type), &set.alias_target) {
                _ if only.is_some_and(|only| only != name) => {}
                _ if set.set_identifier.is_some() => listing.at(&name).is_routed = true,
                (None, _) => listing.at(&name).has_other_types = true,
                (Some(type_), Some(alias)) => {
                    let fields = element("HostedZoneId", &alias.hosted_zone_id)
                        + &element("DNSName", &alias.dns_name)
                        + &element("EvaluateTargetHealth", &alias.evaluate_target_health);
                    listing.add(&name, type_, 0, Datum::Alias(fields.into()));
                }
                (Some(type_), None) => {
                    let data = set.resource_records.all.iter().map(|text| datum(type_, &text.value));
                    data.for_each(|datum| listing.add(&name, type_, set.ttl, datum));
                }
            }
        }
    }
}

/// Each set is deleted by its exact values and made anew, which fails if anyone has changed it meanwhile.
pub fn change_request(changes: &[Change<Held>]) -> String {
    let mut xml = String::from(
        "<ChangeResourceRecordSetsRequest xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\"><ChangeBatch><Changes>",
    );
    for change in changes {
        change.removed().for_each(|set| write_set(&mut xml, "DELETE", set));
        change.added().for_each(|set| write_set(&mut xml, "CREATE", set));
    }
    xml + "</Changes></ChangeBatch></ChangeResourceRecordSetsRequest>"
}

fn write_set(xml: &mut String, action: &str, set: &RecordSet) {
    let body = match &set.data[..] {
        [Datum::Alias(fields)] => format!("<AliasTarget>{fields}</AliasTarget>"),
        data => {
            let value = |datum: &Datum| format!("<ResourceRecord>{}</ResourceRecord>", element("Value", &datum.text()));
            format!(
                "<TTL>{}</TTL><ResourceRecords>{}</ResourceRecords>",
                set.ttl,
                data.iter().map(value).collect::<String>()
            )
        }
    };
    let head = element("Name", &escaped_name(&set.name)) + &element("Type", set.type_.as_str());
    let _ =
        write!(xml, "<Change><Action>{action}</Action><ResourceRecordSet>{head}{body}</ResourceRecordSet></Change>");
}

pub fn load(change: &Change<Held>) -> f64 {
    let data = || change.removed().chain(change.added()).flat_map(|set| &set.data);
    let characters: usize = data().map(|datum| datum.text().len()).sum();
    (data().count() as f64 / MAX_VALUES).max(characters as f64 / MAX_CHARACTERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_given_back_as_it_was_stored() {
        for (type_, text) in [
            (Type::Cname, "LB.example.com."),
            (Type::Aaaa, "2001:0db8:0:0:0:0:0:1"),
            (Type::Srv, "10 5 80 web.example.com"),
            (Type::Txt, "\"one\" \"two\""),
            (Type::Txt, "\"a\\052b\""),
        ] {
            assert_eq!(datum(type_, text).text(), text);
        }
    }
}
