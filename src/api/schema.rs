//! Bounded schemas for the Kubernetes types that the resources embed.

use schemars::{Schema, SchemaGenerator, json_schema};

pub const LABEL_KEY: &str = "^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
const LABEL_VALUE: &str = "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";

fn text(max_length: u32, description: &str) -> Schema {
    json_schema!({"type": "string", "maxLength": max_length, "description": description})
}

pub fn selector(_: &mut SchemaGenerator) -> Schema {
    let value = json_schema!({"type": "string", "maxLength": 63, "pattern": LABEL_VALUE});
    json_schema!({
        "type": "object",
        "x-kubernetes-map-type": "atomic",
        "properties": {
            "matchLabels": {
                "description": "Labels that must all be present with these values.",
                "type": "object",
                "maxProperties": 64,
                "additionalProperties": value,
            },
            "matchExpressions": {
                "description": "Requirements that must all be met.",
                "type": "array",
                "maxItems": 64,
                "items": {
                    "type": "object",
                    "required": ["key", "operator"],
                    "properties": {
                        "key": {"description": "The label's key.", "type": "string", "maxLength": 317, "pattern": LABEL_KEY},
                        "operator": {
                            "description": "How the label relates to the values.",
                            "type": "string",
                            "enum": ["In", "NotIn", "Exists", "DoesNotExist"],
                        },
                        "values": {
                            "description": "The values for In and NotIn.",
                            "type": "array",
                            "maxItems": 1024,
                            "items": value,
                        },
                    },
                    "x-kubernetes-validations": [{
                        "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                        "message": "In and NotIn need values; Exists and DoesNotExist take none",
                    }],
                },
            },
        },
    })
}

pub fn conditions(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 16,
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
        "items": {
            "type": "object",
            "required": ["type", "status", "reason", "message", "lastTransitionTime"],
            "properties": {
                "type": text(316, "The condition's type, such as Ready."),
                "status": {"description": "The condition's status.", "type": "string", "enum": ["True", "False", "Unknown"]},
                "reason": text(1024, "The cause, as a machine-readable CamelCase word."),
                "message": text(32768, "A human-readable description of the cause and the remedy."),
                "observedGeneration": {
                    "description": "The generation of the object that this describes.",
                    "type": "integer",
                    "format": "int64",
                    "minimum": 0,
                },
                "lastTransitionTime": {
                    "description": "When the status last changed.",
                    "type": "string",
                    "format": "date-time",
                    "maxLength": 64,
                },
            },
        },
    })
}

pub fn time(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "date-time", "maxLength": 64})
}

pub fn tolerations(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 64,
        "items": {
            "type": "object",
            "properties": {
                "key": text(317, "The taint's key; empty matches every key."),
                "operator": {"description": "How the value is compared.", "type": "string", "enum": ["Exists", "Equal"]},
                "value": text(63, "The taint's value, for Equal."),
                "effect": {
                    "description": "The taint's effect; empty matches every effect.",
                    "type": "string",
                    "enum": ["", "NoSchedule", "PreferNoSchedule", "NoExecute"],
                },
                "tolerationSeconds": {
                    "description": "How long a NoExecute taint is tolerated. By default, for ever.",
                    "type": "integer",
                    "format": "int64",
                },
            },
        },
    })
}

pub fn resources(_: &mut SchemaGenerator) -> Schema {
    let amounts = |description: &str| {
        json_schema!({
            "description": description,
            "type": "object",
            "maxProperties": 16,
            "additionalProperties": {
                "x-kubernetes-int-or-string": true,
                "maxLength": 32,
                "pattern": r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
            },
        })
    };
    json_schema!({
        "type": "object",
        "properties": {
            "requests": amounts("The resources reserved for the container."),
            "limits": amounts("The maximum resources that the container may use."),
        },
    })
}

pub fn secret_names(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 16,
        "items": {"type": "object", "required": ["name"], "properties": {"name": text(253, "The Secret's name.")}},
    })
}

pub fn consul_meta(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "maxProperties": 48, "additionalProperties": {"type": "string", "maxLength": 512}})
}

/// For `#[serde(default = ...)]`, which takes a function.
pub fn yes() -> bool {
    true
}
