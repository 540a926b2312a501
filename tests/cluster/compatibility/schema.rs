//! Finds where a schema refuses, drops or reads differently what a released schema accepted.

use serde_json::{Value, json};
use support::{
    cluster::{items, text},
    recording::compare::{self, Facts},
};

/// New or reworded CEL rules on released fields, for which a test shows that they refuse nothing that was valid.
/// `released_resources_apply_under_the_present_crds` applies every released type of source and of provider.
const LOOSENED_RULES: &[&str] = &[
    "[has(self.nodes), has(self.service), has(self.alias), has(self.targets), has(self.ingress), \
     has(self.gateway), has(self.records)].exists_one(set, set)",
    "[has(self.builtin), has(self.rfc2136), has(self.consul), has(self.route53), has(self.dnsEndpoint), \
     has(self.cloudflare), has(self.webhook)].exists_one(set, set)",
    "self.deletionPolicy != 'HandBack' || (has(self.adopt) && has(self.adopt.owners) && \
     size(self.adopt.owners) > 0 && !has(self.builtin) && !has(self.consul) && !has(self.dnsEndpoint))",
];

const UPPER_BOUNDS: [&str; 4] = ["maximum", "maxLength", "maxItems", "maxProperties"];
const LOWER_BOUNDS: [&str; 4] = ["minimum", "minLength", "minItems", "minProperties"];
/// These may be removed, but not added or changed.
const RESTRICTIONS: [&str; 11] = [
    "pattern",
    "format",
    "multipleOf",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "uniqueItems",
    "const",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
];
/// These may be added, but not removed.
const PERMISSIONS: [&str; 3] = ["nullable", "x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string"];
/// These decide how server-side apply merges, so they stay as they are.
const MERGE_KEYS: [&str; 3] = ["x-kubernetes-list-type", "x-kubernetes-list-map-keys", "x-kubernetes-map-type"];

pub fn crd_breaks(released: &Value, present: &Value) -> Vec<String> {
    let mut breaks = compare::missing(&crd_facts(released), &crd_facts(present));
    for version in items(&released["spec"]["versions"]) {
        if let Some(same) = items(&present["spec"]["versions"]).find(|same| same["name"] == version["name"]) {
            let [old, new] = [version, same].map(|version| &version["schema"]["openAPIV3Schema"]);
            breaks.extend(schema_breaks(text(&released["spec"]["names"]["kind"]), old, new));
        }
    }
    breaks
}

fn crd_facts(crd: &Value) -> Facts {
    let (spec, names) = (&crd["spec"], &crd["spec"]["names"]);
    let mut facts = vec![format!("is {}", text(&spec["scope"]))];
    facts.extend(["kind", "singular"].map(|name| format!("has the {name} {}", names[name])));
    facts.extend(items(&names["shortNames"]).map(|name| format!("has the short name {name}")));
    facts.extend(items(&names["categories"]).map(|name| format!("is in the category {name}")));
    for version in items(&spec["versions"]).filter(|version| version["served"] == true) {
        let name = text(&version["name"]);
        facts.push(format!("serves {name}"));
        let subresources = version["subresources"].as_object().into_iter().flat_map(|all| all.keys());
        facts.extend(subresources.map(|subresource| format!("{name} has the subresource {subresource}")));
        facts.extend(
            items(&version["selectableFields"]).map(|field| format!("{name} selects by {}", field["jsonPath"])),
        );
        let columns = items(&version["additionalPrinterColumns"]);
        facts.extend(columns.map(|column| format!("{name} prints {} from {}", column["name"], column["jsonPath"])));
    }
    facts.iter().map(|fact| format!("{} {fact}", text(&crd["metadata"]["name"]))).collect()
}

pub fn schema_breaks(path: &str, old: &Value, new: &Value) -> Vec<String> {
    if new.is_null() {
        return vec![format!("{path} is gone")];
    }
    let mut breaks: Vec<_> = tightenings(old, new).iter().map(|what| format!("{path}: {what}")).collect();
    let is_status = path.split('.').nth(1) == Some("status");
    if old["default"].is_null() && !new["default"].is_null() && !is_status {
        breaks.push(format!("{path} has a new default"));
    }
    breaks.extend(compare::lost(&format!("the default of {path}"), &old["default"], &new["default"]));

    for (name, field) in old["properties"].as_object().into_iter().flatten() {
        breaks.extend(schema_breaks(&format!("{path}.{name}"), field, &new["properties"][name]));
    }
    let anything = json!({});
    for (key, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if old[key].is_object() || (new[key].is_object() && old[key] != false) {
            let old = if old[key].is_object() { &old[key] } else { &anything };
            breaks.extend(schema_breaks(&format!("{path}{suffix}"), old, &new[key]));
        }
    }
    breaks
}

/// A keyword that holds one value or a list of them.
fn choices(keyword: &Value) -> Vec<&Value> {
    keyword.as_array().map_or(vec![keyword], |list| list.iter().collect())
}

/// The ways in which one field's own constraints became stricter. Its children are not looked at.
fn tightenings(old: &Value, new: &Value) -> Vec<String> {
    let mut keys = Vec::new();
    let narrows =
        |key: &&str| !new[*key].is_null() && choices(&old[*key]).iter().any(|one| !choices(&new[*key]).contains(one));
    keys.extend(["type", "enum"].into_iter().filter(narrows));
    let bound = |schema: &Value, key: &str, absent: f64| schema[key].as_f64().unwrap_or(absent);
    keys.extend(UPPER_BOUNDS.into_iter().filter(|key| bound(new, key, f64::MAX) < bound(old, key, f64::MAX)));
    keys.extend(LOWER_BOUNDS.into_iter().filter(|key| bound(new, key, f64::MIN) > bound(old, key, f64::MIN)));
    keys.extend(RESTRICTIONS.into_iter().filter(|key| !new[key].is_null() && new[key] != old[key]));
    keys.extend(PERMISSIONS.into_iter().filter(|key| old[key] == true && new[key] != true));
    keys.extend(MERGE_KEYS.into_iter().filter(|key| old[key] != new[key]));
    if new["additionalProperties"] == false && old["additionalProperties"] != false {
        keys.push("additionalProperties");
    }
    let mut found: Vec<_> = keys.iter().map(|key| format!("{key} was {}, and is {}", old[key], new[key])).collect();

    for name in items(&new["required"]).filter(|name| !items(&old["required"]).any(|known| known == *name)) {
        found.push(format!("{name} is now required"));
    }
    let released_rules: Vec<_> = rules(old).collect();
    for rule in rules(new).filter(|rule| !released_rules.contains(rule) && !LOOSENED_RULES.contains(rule)) {
        if !is_about_a_new_field(rule, old, new) {
            found.push(format!("the rule `{rule}` is new"));
        }
    }
    found
}

fn rules(schema: &Value) -> impl Iterator<Item = &str> {
    items(&schema["x-kubernetes-validations"]).map(|validation| text(&validation["rule"]))
}

/// `!has(self.field) || ...` holds for every released object, if the field is new and has no default.
fn is_about_a_new_field(rule: &str, old: &Value, new: &Value) -> bool {
    let Some((field, rest)) = rule.strip_prefix("!has(self.").and_then(|rest| rest.split_once(") || ")) else {
        return false;
    };
    let is_new = old["properties"][field].is_null() && new["properties"][field].is_object();
    // Only `?:` binds more loosely than `||`.
    is_new && new["properties"][field]["default"].is_null() && !rest.contains('?')
}

/// Puts each definition of a JSON schema in the place of the references to it.
pub fn inlined(schema: &Value, root: &Value) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return inlined(root.pointer(reference.trim_start_matches('#')).unwrap(), root);
    }
    match schema {
        Value::Object(fields) => fields.iter().map(|(key, value)| (key, inlined(value, root))).collect(),
        other => other.clone(),
    }
}
