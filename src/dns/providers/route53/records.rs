//! Converts between Route 53's record sets and ours.

use aws_sdk_route53::{
    error::BuildError,
    types::{self as aws, ChangeAction, ChangeBatch, ResourceRecord, ResourceRecordSet},
};

use crate::dns::{
    providers::{
        Change,
        registry::{AliasTarget, NameRecords, RecordData, RecordSet, ZoneData, plain_name},
    },
    records::{
        Data, Type, Value,
        text::{self, Escapes},
    },
};

const MAX_VALUES_PER_REQUEST: f64 = 1000.0;
const MAX_CHARACTERS_PER_REQUEST: f64 = 32_000.0;
/// Route 53 takes 1,000. But an account may make only 100 a second, and the next request must wait for as long.
const MAX_CHANGES_PER_REQUEST: f64 = 200.0;

pub fn escaped_name(name: &str) -> String {
    name.replace('*', "\\052")
}

/// Route 53 writes the escapes in quoted text in octal.
fn spelling(data: &RecordData) -> String {
    match data {
        RecordData::Value(Value::Data(data)) if data.type_ == Type::Txt => text::quoted(data.strings(), Escapes::Octal),
        _ => data.text(),
    }
}

/// A deletion must repeat each value exactly, so a value that Moorline would spell differently is kept as raw text.
fn parse_value(type_: Type, written: &str) -> RecordData {
    let parsed = match type_ {
        Type::Txt => text::unquoted(written, Escapes::Octal).map(|strings| Data::txt(&strings).into()),
        _ => Value::parse(type_, written).ok(),
    };
    let data = parsed.map(RecordData::Value).filter(|data| spelling(data) == written);
    data.unwrap_or_else(|| RecordData::Raw(written.into()))
}

pub fn add_set(zone_data: &mut ZoneData, set: &ResourceRecordSet) {
    let name = plain_name(set.name());
    match (Type::parse(set.r#type().as_str()), set.alias_target()) {
        _ if set.set_identifier().is_some() => zone_data.at(&name).has_routing_policy = true,
        (None, _) => zone_data.at(&name).has_other_types = true,
        (Some(type_), Some(target)) => {
            let target = AliasTarget {
                hosted_zone_id: target.hosted_zone_id().into(),
                dns_name: target.dns_name().into(),
                evaluate_target_health: target.evaluate_target_health(),
            };
            zone_data.add(&name, type_, 0, RecordData::Alias(target.into()));
        }
        (Some(type_), None) => {
            let ttl = set.ttl().and_then(|ttl| ttl.try_into().ok()).unwrap_or(0);
            for record in set.resource_records() {
                zone_data.add(&name, type_, ttl, parse_value(type_, record.value()));
            }
        }
    }
}

fn to_aws(set: &RecordSet) -> Result<ResourceRecordSet, BuildError> {
    let mut builder = ResourceRecordSet::builder().name(escaped_name(&set.name)).r#type(set.type_.as_str().into());
    if let Some(target) = set.alias() {
        let target = aws::AliasTarget::builder()
            .hosted_zone_id(&target.hosted_zone_id)
            .dns_name(&target.dns_name)
            .evaluate_target_health(target.evaluate_target_health);
        return builder.alias_target(target.build()?).build();
    }
    for data in &set.data {
        builder = builder.resource_records(ResourceRecord::builder().value(spelling(data)).build()?);
    }
    builder.ttl(set.ttl.into()).build()
}

/// Each set is deleted by its exact values and created again. Unlike an UPSERT, that fails if someone else has changed
/// the set since it was read.
pub fn change_batch(changes: &[Change<NameRecords>]) -> Result<ChangeBatch, BuildError> {
    let mut batch = ChangeBatch::builder();
    for change in changes {
        let deletions = change.removed().map(|set| (ChangeAction::Delete, set));
        for (action, set) in deletions.chain(change.added().map(|set| (ChangeAction::Create, set))) {
            batch = batch.changes(aws::Change::builder().action(action).resource_record_set(to_aws(set)?).build()?);
        }
    }
    batch.build()
}

pub fn request_share(change: &Change<NameRecords>) -> f64 {
    let data = || change.removed().chain(change.added()).flat_map(|set| &set.data);
    let characters: usize = data().map(|value| value.text().len()).sum();
    let changes = change.removed().chain(change.added()).count() as f64 / MAX_CHANGES_PER_REQUEST;
    (data().count() as f64 / MAX_VALUES_PER_REQUEST).max(characters as f64 / MAX_CHARACTERS_PER_REQUEST).max(changes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dns::{name::Name, providers::Verb};

    #[test]
    fn a_change_deletes_what_was_read_and_creates_the_new_sets() {
        let set = |type_: &str| ResourceRecordSet::builder().name("\\052.test").r#type(type_.into());
        let target = aws::AliasTarget::builder().hosted_zone_id("Z1").dns_name("lb.test.").evaluate_target_health(true);
        let alias = set("A").alias_target(target.build().unwrap()).build().unwrap();
        let values = ["\"c\"", "\"a & <b\""].map(|value| ResourceRecord::builder().value(value).build().unwrap());
        let text = set("TXT").ttl(60).set_resource_records(Some(values.into())).build().unwrap();
        let read = |set| {
            let mut zone_data = ZoneData::new(&[]);
            add_set(&mut zone_data, set);
            zone_data.get("*.test").unwrap().clone()
        };
        let change =
            Change { name: Name::parse("*.test").unwrap(), verb: Verb::Adopt, old: read(&alias), new: read(&text) };
        let batch = change_batch(&[change]).unwrap().changes;
        let sent: Vec<_> = batch.into_iter().map(|change| (change.action, change.resource_record_set)).collect();
        assert_eq!(sent, [(ChangeAction::Delete, Some(alias)), (ChangeAction::Create, Some(text))]);
    }

    #[test]
    fn a_value_is_given_back_as_it_was_stored() {
        for (type_, text) in [
            (Type::Cname, "LB.example.com."),
            (Type::Aaaa, "2001:0db8:0:0:0:0:0:1"),
            (Type::Srv, "10 5 80 web.example.com"),
            (Type::Txt, "\"one\" \"two\""),
            (Type::Txt, "\"a\\052b\""),
            (Type::Txt, "\"caf\\303\\251\""),
        ] {
            assert_eq!(spelling(&parse_value(type_, text)), text);
        }
    }
}
