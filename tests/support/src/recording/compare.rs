//! Comparisons that fail on a removal or a change, and pass an addition.

use std::collections::BTreeSet;

use serde_json::Value;

/// Statements about an interface, such as "moorline status --output accepts json".
pub type Facts = BTreeSet<String>;

pub fn missing(released: &Facts, present: &Facts) -> Vec<String> {
    released.difference(present).map(|fact| format!("no longer true: {fact}")).collect()
}

/// The values of `released` that `present` lacks or has changed. Only maps may grow.
pub fn lost(path: &str, released: &Value, present: &Value) -> Vec<String> {
    match (released, present) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().flat_map(|(key, value)| lost(&format!("{path}.{key}"), value, &present[key])).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..old.len()).flat_map(|index| lost(&format!("{path}[{index}]"), &old[index], &new[index])).collect()
        }
        _ if released == present || released.is_null() => Vec::new(),
        _ => vec![format!("{path} was {released}, and is {present}")],
    }
}

/// The paths of a JSON document, and their types. A null tells only that its field exists.
pub fn shape(path: &str, value: &Value) -> Facts {
    let mut facts = Facts::from([format!("{path} exists")]);
    let type_ = match value {
        Value::Null => return facts,
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(items) => {
            facts.extend(items.iter().flat_map(|item| shape(&format!("{path}[]"), item)));
            "a list"
        }
        Value::Object(fields) => {
            facts.extend(fields.iter().flat_map(|(key, value)| shape(&format!("{path}.{key}"), value)));
            "an object"
        }
    };
    facts.insert(format!("{path} is {type_}"));
    facts
}

/// The types, series, labels and label values of a `/metrics` page.
pub fn metrics(page: &str) -> Facts {
    let mut facts = Facts::new();
    for line in page.lines() {
        if let Some((name, type_)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            facts.insert(format!("{name} is a {type_}"));
        }
        let Some((series, _)) = line.rsplit_once(' ').filter(|_| !line.starts_with('#')) else { continue };
        let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
        facts.insert(format!("{name} has samples"));
        for (label, value) in labels.split(',').filter_map(|pair| pair.split_once('=')) {
            facts.insert(format!("{name} has the label {label}"));
            match (label, value) {
                // Which controllers have run, and what failed or was written, depends on timing.
                ("loop", _) => _ = facts.insert(format!("some series has loop={value}")),
                ("kind", _) => {}
                ("result", _) if value != "\"ok\"" => {}
                _ => _ = facts.insert(format!("{name} has {label}={value}")),
            }
        }
    }
    facts
}
