//! Strategic merge patches, for the status of Pods and Nodes.

use serde_json::Value;

use crate::edge::object::elements;

/// The field by which the elements of a list are matched. A list without a merge key is replaced whole.
fn merge_key(field: &str) -> Option<&'static str> {
    match field {
        "conditions" | "addresses" => Some("type"),
        "podIPs" | "hostIPs" => Some("ip"),
        "resourceClaimStatuses" => Some("name"),
        _ => None,
    }
}

pub fn apply(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return target.clone_from(patch) };
    if !target.is_object() || patch["$patch"] == "replace" {
        *target = Value::Object(Default::default());
    }
    let Some(target) = target.as_object_mut() else { return };
    if let Some(kept) = patch["$retainKeys"].as_array() {
        target.retain(|field, _| kept.iter().any(|kept| kept == field));
    }
    for (field, change) in fields.iter().filter(|(field, _)| !field.starts_with('$')) {
        if change.is_null() || change["$patch"] == "delete" {
            target.remove(field);
            continue;
        }
        let value = target.entry(field).or_insert(Value::Null);
        match merge_key(field).zip(change.as_array()) {
            Some((key, changes)) => merge_list(value, changes, key),
            None => apply(value, change),
        }
    }
    for (directive, order) in fields {
        if let Some(field) = directive.strip_prefix("$setElementOrder/")
            && let Some((key, Value::Array(list))) = merge_key(field).zip(target.get_mut(field))
        {
            list.sort_by_key(|element| elements(order).position(|named| named[key] == element[key]));
        }
    }
}

fn merge_list(target: &mut Value, changes: &[Value], key: &str) {
    let replaces = |change: &Value| change["$patch"] == "replace";
    if changes.iter().any(replaces) {
        *target = changes.iter().filter(|change| !replaces(change)).cloned().collect();
        return;
    }
    let mut list: Vec<Value> = elements(target).cloned().collect();
    for change in changes {
        if change["$patch"] == "delete" {
            list.retain(|element| element[key] != change[key]);
        } else if let Some(element) = list.iter_mut().find(|element| element[key] == change[key]) {
            apply(element, change);
        } else {
            let mut added = Value::Null;
            apply(&mut added, change);
            list.push(added);
        }
    }
    *target = list.into();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kubelets_patch_is_merged_by_key() {
        let mut status = json!({
            "conditions": [{"type": "Ready", "status": "False", "reason": "Probe"}, {"type": "Scheduled"}],
            "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}],
            "containerStatuses": [{"name": "a", "ready": false}],
            "addresses": [{"type": "InternalIP"}, {"type": "Hostname"}],
        });
        let patch = json!({
            "$setElementOrder/podIPs": [{"ip": "10.0.0.2"}, {"ip": "fd00::1"}],
            "conditions": [{"type": "Ready", "status": "True", "reason": null}],
            "podIPs": [{"ip": "10.0.0.2"}, {"$patch": "delete", "ip": "10.0.0.1"}],
            "containerStatuses": [{"name": "b"}],
            "addresses": [{"type": "InternalIP"}, {"type": "InternalIP"}, {"$patch": "replace"}],
        });
        apply(&mut status, &patch);
        let expected = json!({
            "conditions": [{"type": "Ready", "status": "True"}, {"type": "Scheduled"}],
            "podIPs": [{"ip": "10.0.0.2"}, {"ip": "fd00::1"}],
            "containerStatuses": [{"name": "b"}],
            "addresses": [{"type": "InternalIP"}, {"type": "InternalIP"}],
        });
        assert_eq!(status, expected);
    }
}
