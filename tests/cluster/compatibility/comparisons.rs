//! Shows that each comparison fails on a break, and passes an addition.

use serde_json::{Value, json};
use support::recording::compare::{self, Facts};

use super::{command_line, schema};

fn patched(value: &Value, patch: &Value) -> Value {
    let mut value = value.clone();
    json_patch::merge(&mut value, patch);
    value
}

/// An empty `expected` means that there is no break.
#[track_caller]
fn assert_finds(breaks: &[String], expected: &str, case: &dyn std::fmt::Display) {
    assert!(breaks.is_empty() == expected.is_empty() && breaks.concat().contains(expected), "{case}: {breaks:?}");
}

/// Each case replaces a piece of `text`.
#[track_caller]
fn assert_edits(text: &str, facts: impl Fn(&str) -> Facts, cases: &[(&str, &str, &str)]) {
    for (old, new, expected) in cases {
        assert!(text.contains(old), "{old}");
        assert_finds(&compare::missing(&facts(text), &facts(&text.replace(old, new))), expected, old);
    }
}

#[test]
fn a_lost_value_is_found() {
    let released = json!({"a": {"b": 1}, "list": [{"c": "x"}]});
    for (patch, expected) in [
        (json!({"new": 1, "a": {"new": 1}, "list": [{"c": "x", "new": 1}]}), ""),
        (json!({"a": {"b": null}}), ".a.b was 1"),
        (json!({"a": {"b": 2}}), ".a.b was 1"),
        (json!({"a": 1}), ".a was"),
        (json!({"list": [{"c": "y"}]}), ".list[0].c was"),
        (json!({"list": [{"c": "x"}, {}]}), ".list was"),
    ] {
        assert_finds(&compare::lost("", &released, &patched(&released, &patch)), expected, &patch);
    }
}

#[test]
fn a_changed_json_output_is_found() {
    let shape = |text: &str| compare::shape("", &serde_json::from_str(text).unwrap());
    let cases = [
        (r#""ready": true"#, r#""ready": false, "since": 1"#, ""),
        ("null", r#""now set""#, ""),
        ("true", r#""True""#, ".rows[].ready is a boolean"),
        ("ready", "isReady", ".rows[].ready exists"),
        ("leader", "head", ".leader exists"),
    ];
    assert_edits(r#"{"leader": null, "rows": [{"ready": true}]}"#, shape, &cases);
}

#[test]
fn a_changed_metric_is_found() {
    let page = "# HELP peers Peers.\n# TYPE peers gauge\npeers{state=\"routed\",loop=\"agent\"} 1\n";
    let cases = [
        ("Peers.", "Other nodes.", ""),
        ("} 1", ",family=\"ipv4\"} 7\nmore 1", ""),
        ("peers", "nodes", "peers has samples"),
        ("gauge", "counter", "peers is a gauge"),
        ("state=", "status=", "peers has the label state"),
        ("routed", "up", "state=\"routed\""),
        ("agent", "node", "loop=\"agent\""),
    ];
    assert_edits(page, compare::metrics, &cases);
}

#[test]
fn a_changed_flag_is_found() {
    let page = "Usage: m [OPTIONS] [NODE]

Arguments:
  [NODE]  A node

Options:
  -o, --output <OUTPUT>  The form [default: text] [possible values: text, json]
      --name <NAME>      A name [default: the one in the certificate] [env: NAME=]
      --elect [<BOOL>]
          Whether to elect [default: \"[yes, no]\"]
";
    let cases = [
        ("The form", "How to print", ""),
        ("the one in", "that of", ""),
        ("text, json", "text, json, yaml", ""),
        ("Options:", "Options:\n      --new  New", ""),
        ("--name", "--node", "--name exists"),
        ("-o, ", "    ", "short form -o"),
        ("default: text", "default: json", "defaults to text"),
        ("[yes, no]", "[yes]", "defaults to \"[yes, no]\""),
        ("text, json", "text", "accepts json"),
        (" [env: NAME=]", "", "is read from NAME"),
        ("[<BOOL>]", "<BOOL>", "--elect needs no value"),
        (" [<BOOL>]", "", "--elect takes a value"),
        ("[OPTIONS]", "[OPTIONS] --name <NAME>", "requires 0 arguments"),
        ("  [NODE]  A node\n", "", "argument 1 exists"),
    ];
    assert_edits(page, |page| command_line::facts("m", page), &cases);
}

#[test]
fn a_tightened_schema_is_found() {
    let rules = |rules: &[&str]| json!(rules.iter().map(|rule| json!({"rule": rule})).collect::<Vec<_>>());
    let spec = json!({
        "type": "object",
        "x-kubernetes-validations": rules(&["has(self.name)"]),
        "properties": {
            "name": {"type": "string", "maxLength": 9, "pattern": "^a"},
            "ttl": {"type": "integer", "minimum": 1, "default": 30},
            "modes": {"type": "array", "items": {"type": "string", "enum": ["A", "B"]}},
            "labels": {"type": "object", "additionalProperties": {"type": ["string", "integer"]}},
        },
    });
    let released = json!({"properties": {"spec": spec, "status": {"type": "object"}}});
    let field = |name: &str, patch: Value| json!({"spec": {"properties": {name: patch}}});
    let with_rule = |rule: &str| json!({"spec": {"properties": {"new": {}}, "x-kubernetes-validations": rules(&["has(self.name)", rule])}});
    for (patch, expected) in [
        (field("new", json!({"type": "object", "required": ["a"], "default": {}})), ""),
        (field("name", json!({"maxLength": 10, "pattern": null, "description": "A name."})), ""),
        (field("modes", json!({"items": {"enum": ["A", "B", "C"]}})), ""),
        (json!({"status": {"default": {"observedGeneration": -1}}}), ""),
        (json!({"spec": {"x-kubernetes-validations": null}}), ""),
        (with_rule("!has(self.new) || self.ttl > 5"), ""),
        (with_rule("!has(self.new) || true ? self.ttl > 5 : true"), "is new"),
        (with_rule("!has(self.ttl) || self.ttl > 5"), "is new"),
        (json!({"spec": {"x-kubernetes-validations": rules(&["has(self.ttl)"])}}), "is new"),
        (json!({"spec": {"required": ["name"]}}), "is now required"),
        (json!({"spec": {"additionalProperties": false}}), "additionalProperties was"),
        (field("name", Value::Null), "K.spec.name is gone"),
        (field("name", json!({"type": "integer"})), "type was"),
        (field("name", json!({"maxLength": 8})), "maxLength was"),
        (field("name", json!({"minLength": 1})), "minLength was"),
        (field("name", json!({"pattern": "^ab"})), "pattern was"),
        (field("name", json!({"enum": ["a"]})), "enum was"),
        (field("name", json!({"default": "a"})), "has a new default"),
        (field("ttl", json!({"minimum": 2})), "minimum was"),
        (field("ttl", json!({"maximum": 99})), "maximum was"),
        (field("ttl", json!({"default": 60})), "the default of K.spec.ttl"),
        (field("ttl", json!({"default": null})), "the default of K.spec.ttl"),
        (field("modes", json!({"items": {"enum": ["A"]}})), "K.spec.modes[]: enum was"),
        (field("modes", json!({"x-kubernetes-list-type": "set"})), "list-type was"),
        (field("labels", json!({"additionalProperties": {"type": "string"}})), "K.spec.labels.*: type was"),
    ] {
        let present = patched(&released, &json!({"properties": patch}));
        assert_finds(&schema::schema_breaks("K", &released, &present), expected, &patch);
    }
}

#[test]
fn a_cut_down_crd_is_found() {
    let version = json!({
        "name": "v1",
        "served": true,
        "schema": {"openAPIV3Schema": {"properties": {"spec": {}}}},
        "subresources": {"status": {}},
        "selectableFields": [{"jsonPath": ".pool"}],
        "additionalPrinterColumns": [{"name": "Pool", "jsonPath": ".pool"}],
    });
    let names = json!({"kind": "K", "shortNames": ["k"], "categories": ["all"]});
    let released = json!({"spec": {"scope": "Cluster", "names": names, "versions": [version]}});
    let in_version = |patch: Value| json!({"versions": [patched(&version, &patch)]});
    for (patch, expected) in [
        (json!({"names": {"shortNames": ["new", "k"]}, "versions": [{"name": "v2"}, version]}), ""),
        (json!({"names": {"shortNames": null}}), "short name"),
        (json!({"names": {"categories": []}}), "category"),
        (json!({"scope": "Namespaced"}), "is Cluster"),
        (in_version(json!({"served": false})), "serves v1"),
        (in_version(json!({"subresources": null})), "subresource status"),
        (in_version(json!({"selectableFields": null})), "selects by"),
        (in_version(json!({"additionalPrinterColumns": [{"name": "Pool", "jsonPath": ".other"}]})), "prints"),
        (in_version(json!({"schema": {"openAPIV3Schema": {"properties": null}}})), "K.spec is gone"),
    ] {
        assert_finds(&schema::crd_breaks(&released, &patched(&released, &json!({"spec": patch}))), expected, &patch);
    }
}

#[test]
fn a_reference_is_compared_by_its_definition() {
    let schema =
        json!({"definitions": {"text": {"type": "string"}}, "properties": {"a": {"$ref": "#/definitions/text"}}});
    assert_eq!(schema::inlined(&schema, &schema)["properties"]["a"], json!({"type": "string"}));
}
