//! Parses the sources `targets` and `records`. Each error is a message for the status.

use crate::{
    api::FixedRecords,
    dns::{
        providers::registry::marker,
        records::{Records, Type, Value},
    },
    util::text::clipped,
};

/// The most bytes that one binding's `records` may have. They must fit into one change at every provider.
pub const MAX_RECORD_BYTES: usize = 8192;

pub fn parse_targets(targets: &[String]) -> Result<Vec<Value>, String> {
    let parse = |text: &String| match Value::target(text) {
        Ok(Value::Host(_)) if targets.len() > 1 => Err(format!("The host name {text:?} must be the only target.")),
        Ok(value) => Ok(value),
        Err(error) => Err(format!("The target {text:?} is neither an address nor a host name: {error}. Fix it.")),
    };
    targets.iter().map(parse).collect()
}

/// Returns the values sorted, and without duplicates.
pub fn parse_records(entries: &[FixedRecords]) -> Result<Vec<Value>, String> {
    let (mut values, mut bytes) = (Vec::new(), 0);
    for FixedRecords { type_, values: texts } in entries {
        for text in texts {
            let value = Value::parse(*type_, text).map_err(|cause| {
                format!("The {} value {:?} cannot be used: {cause}. Fix it.", type_.as_str(), clipped(text, 100))
            })?;
            // Such a value would let a binding forge the ownership of somebody else's records.
            if marker::looks_like_marker(&value) {
                return Err(format!("The TXT value {:?} is an ownership marker. Remove it.", clipped(text, 100)));
            }
            bytes += value.bytes();
            if bytes > MAX_RECORD_BYTES {
                return Err(format!("The records have over {MAX_RECORD_BYTES} bytes. Remove some."));
            }
            values.push(value);
        }
    }
    let records = Records::new(0, values);
    let has = |type_| records.sets().any(|(other, _)| other == type_);
    if has(Type::Cname) && records.values.len() > 1 {
        return Err("A CNAME must be the only record at its name. Remove the others.".into());
    }
    if has(Type::Ns) && records.sets().count() > 1 {
        return Err("NS records would hide the other records at their name. Remove those.".into());
    }
    Ok(records.values)
}
