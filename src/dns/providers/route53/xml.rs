//! Route 53's XML documents, its spelling of names, and its limits on one request.

use serde::{Deserialize, Serialize};

use crate::dns::{
    providers::{
        Change,
        registry::{AliasTarget, NameRecords, RecordData, RecordSet, ZoneData},
    },
    records::{Type, Value},
};

const XMLNS: &str = "https://route53.amazonaws.com/doc/2013-04-01/";
const MAX_VALUES_PER_REQUEST: f64 = 1000.0;
const MAX_CHARACTERS_PER_REQUEST: f64 = 32_000.0;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct GetHostedZoneResponse {
    pub hosted_zone: HostedZone,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostedZone {
    pub name: String,
}

/// The response to ListResourceRecordSets.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Page {
    resource_record_sets: ResourceRecordSets,
    pub is_truncated: bool,
    pub next_record_name: Option<String>,
    pub next_record_type: Option<String>,
    pub next_record_identifier: Option<String>,
}

#[derive(Deserialize)]
struct ResourceRecordSets {
    #[serde(default, rename = "ResourceRecordSet")]
    items: Vec<ResourceRecordSet>,
}

/// The fields are in the order that Route 53's schema requires.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ResourceRecordSet {
    name: String,
    r#type: String,
    /// Only a set with a routing policy has this.
    #[serde(skip_serializing)]
    set_identifier: Option<String>,
    #[serde(rename = "TTL", skip_serializing_if = "Option::is_none")]
    ttl: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_records: Option<ResourceRecords>,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias_target: Option<Box<AliasTarget>>,
}

#[derive(Serialize, Deserialize)]
struct ResourceRecords {
    #[serde(default, rename = "ResourceRecord")]
    items: Vec<ResourceRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ResourceRecord {
    value: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ChangeResourceRecordSetsRequest {
    #[serde(rename = "@xmlns")]
    xmlns: &'static str,
    change_batch: ChangeBatch,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ChangeBatch {
    changes: Changes,
}

#[derive(Serialize)]
struct Changes {
    #[serde(rename = "Change")]
    items: Vec<SetChange>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct SetChange {
    action: &'static str,
    resource_record_set: ResourceRecordSet,
}

/// Covers both error documents: an ErrorResponse has `error`, and an InvalidChangeBatch has `messages`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ErrorResponse {
    pub error: ErrorDetail,
    pub messages: Messages,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ErrorDetail {
    pub code: String,
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Messages {
    pub message: Vec<String>,
}

/// Route 53 writes special characters in octal. Of those, only `*` can occur in a name that Moorline publishes.
pub fn plain_name(name: &str) -> String {
    name.trim_end_matches('.').replace("\\052", "*").to_ascii_lowercase()
}

pub fn escaped_name(name: &str) -> String {
    name.replace('*', "\\052")
}

/// A deletion must repeat each value exactly, so a value that Moorline would spell differently is kept as raw text.
fn parse_value(type_: Type, text: &str) -> RecordData {
    let inner = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    let parsed = match type_ {
        Type::Txt => {
            inner.filter(|inner| !inner.contains('"')).map(|inner| RecordData::Txt([inner.as_bytes().into()].into()))
        }
        _ => Value::parse(text).filter(|value| value.to_string() == text).map(RecordData::Value),
    };
    parsed.unwrap_or_else(|| RecordData::Raw(text.into()))
}

impl Page {
    /// Adds the sets at the name `only` to `zone_data`, or all sets if `only` is `None`.
    pub fn read(&self, only: Option<&str>, zone_data: &mut ZoneData) {
        for set in &self.resource_record_sets.items {
            let name = plain_name(&set.name);
            if only.is_some_and(|only| only != name) {
                continue;
            }
            match (Type::parse(&set.r#type), &set.alias_target) {
                _ if set.set_identifier.is_some() => zone_data.at(&name).has_routing_policy = true,
                (None, _) => zone_data.at(&name).has_other_types = true,
                (Some(type_), Some(target)) => zone_data.add(&name, type_, 0, RecordData::Alias(target.clone())),
                (Some(type_), None) => {
                    for record in set.resource_records.iter().flat_map(|records| &records.items) {
                        zone_data.add(&name, type_, set.ttl.unwrap_or(0), parse_value(type_, &record.value));
                    }
                }
            }
        }
    }
}

impl SetChange {
    fn new(action: &'static str, set: &RecordSet) -> Self {
        let (name, r#type) = (escaped_name(&set.name), set.type_.as_str().into());
        let mut element = ResourceRecordSet { name, r#type, ..ResourceRecordSet::default() };
        if let [RecordData::Alias(target)] = &set.data[..] {
            element.alias_target = Some(target.clone());
        } else {
            let items = set.data.iter().map(|data| ResourceRecord { value: data.text() }).collect();
            element.ttl = Some(set.ttl);
            element.resource_records = Some(ResourceRecords { items });
        }
        Self { action, resource_record_set: element }
    }
}

/// Each set is deleted by its exact values and created again. Unlike an UPSERT, that fails if someone else has changed
/// the set since it was read.
pub fn change_request(changes: &[Change<NameRecords>]) -> Result<String, quick_xml::SeError> {
    let mut items = Vec::new();
    for change in changes {
        items.extend(change.removed().map(|set| SetChange::new("DELETE", set)));
        items.extend(change.added().map(|set| SetChange::new("CREATE", set)));
    }
    let change_batch = ChangeBatch { changes: Changes { items } };
    quick_xml::se::to_string(&ChangeResourceRecordSetsRequest { xmlns: XMLNS, change_batch })
}

pub fn request_share(change: &Change<NameRecords>) -> f64 {
    let data = || change.removed().chain(change.added()).flat_map(|set| &set.data);
    let characters: usize = data().map(|value| value.text().len()).sum();
    (data().count() as f64 / MAX_VALUES_PER_REQUEST).max(characters as f64 / MAX_CHARACTERS_PER_REQUEST)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dns::{name::Name, providers::Verb};

    #[test]
    fn a_change_deletes_what_was_read_and_creates_the_new_sets() {
        let alias = "<Name>\\052.test</Name><Type>A</Type><AliasTarget><HostedZoneId>Z1</HostedZoneId>\
                     <DNSName>lb.test.</DNSName><EvaluateTargetHealth>true</EvaluateTargetHealth></AliasTarget>";
        let text = "<Name>\\052.test</Name><Type>TXT</Type><TTL>60</TTL><ResourceRecords>\
                    <ResourceRecord><Value>\"a &amp; &lt;b\"</Value></ResourceRecord>\
                    <ResourceRecord><Value>\"c\"</Value></ResourceRecord></ResourceRecords>";
        let read = |set: &str| {
            let sets = format!("<ResourceRecordSets><ResourceRecordSet>{set}</ResourceRecordSet></ResourceRecordSets>");
            let page: Page =
                quick_xml::de::from_str(&format!("<R>{sets}<IsTruncated>false</IsTruncated></R>")).unwrap();
            let mut zone_data = ZoneData::default();
            page.read(None, &mut zone_data);
            zone_data.get("*.test").unwrap().clone()
        };
        let change =
            Change { name: Name::parse("*.test").unwrap(), verb: Verb::Adopt, old: read(alias), new: read(text) };
        let expected = format!(
            "<ChangeResourceRecordSetsRequest xmlns=\"{XMLNS}\"><ChangeBatch><Changes>\
             <Change><Action>DELETE</Action><ResourceRecordSet>{alias}</ResourceRecordSet></Change>\
             <Change><Action>CREATE</Action><ResourceRecordSet>{text}</ResourceRecordSet></Change>\
             </Changes></ChangeBatch></ChangeResourceRecordSetsRequest>"
        );
        assert_eq!(change_request(&[change]).unwrap(), expected);
    }

    #[test]
    fn a_value_is_given_back_as_it_was_stored() {
        for (type_, text) in [
            (Type::Cname, "LB.example.com."),
            (Type::Aaaa, "2001:0db8:0:0:0:0:0:1"),
            (Type::Srv, "10 5 80 web.example.com"),
            (Type::Txt, "\"one\" \"two\""),
            (Type::Txt, "\"a\\052b\""),
        ] {
            assert_eq!(parse_value(type_, text).text(), text);
        }
    }
}
