//! Turns the derived schemas into the definitions that are installed.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;

use super::{DnsBinding, DnsProvider, EdgeSync, MoorlineConfig, SubnetLease, SubnetPool};

pub fn definitions() -> [CustomResourceDefinition; 6] {
    let mut definitions = [
        DnsBinding::crd(),
        DnsProvider::crd(),
        EdgeSync::crd(),
        MoorlineConfig::crd(),
        SubnetLease::crd(),
        SubnetPool::crd(),
    ];
    let versions = definitions.iter_mut().flat_map(|definition| &mut definition.spec.versions);
    for root in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()) {
        normalize(root);
        allow_missing_spec(root);
        default_observed_generation(root);
    }
    definitions
}

fn normalize(schema: &mut JSONSchemaProps) {
    // Without `nullable`, the API server treats a YAML key with no value as absent, and applies the default.
    schema.nullable = None;
    if let Some(choices) = &mut schema.enum_ {
        choices.retain(|choice| !choice.0.is_null());
    }
    // The API server warns about any integer format other than int32 and int64.
    if schema.type_.as_deref() == Some("integer") && schema.format.as_deref() != Some("int32") {
        schema.format = Some("int64".into());
    }
    if let Some(description) = &mut schema.description {
        *description = description.split_whitespace().collect::<Vec<_>>().join(" ");
    }
    schema.properties.iter_mut().flat_map(|properties| properties.values_mut()).for_each(normalize);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        normalize(item);
    }
}

/// A spec with no required field may be left out.
fn allow_missing_spec(root: &mut JSONSchemaProps) {
    if let Some(spec) = root.properties.as_mut().and_then(|properties| properties.get_mut("spec"))
        && spec.required.is_none()
    {
        spec.default = Some(JSON(serde_json::Map::new().into()));
        root.required = None;
    }
}

/// A resource that the operator has not seen yet must not look finished. Flux, Argo CD and other users of kstatus
/// wait while `status.observedGeneration` is behind the generation, but not while it is absent.
fn default_observed_generation(root: &mut JSONSchemaProps) {
    if let Some(status) = root.properties.as_mut().and_then(|properties| properties.get_mut("status")) {
        status.default = Some(JSON(serde_json::json!({"observedGeneration": -1})));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_problems(path: &str, schema: &JSONSchemaProps, found: &mut Vec<String>) {
        let bounded = match schema.type_.as_deref() {
            Some("string") => schema.max_length.is_some() || schema.enum_.is_some(),
            Some("array") => schema.max_items.is_some(),
            _ => schema.additional_properties.is_none() || schema.max_properties.is_some(),
        };
        if !bounded {
            found.push(format!("{path} has no bound"));
        }
        for (name, field) in schema.properties.iter().flatten().filter(|(name, _)| *name != "metadata") {
            if field.description.is_none() {
                found.push(format!("{path}.{name} has no description"));
            }
            find_problems(&format!("{path}.{name}"), field, found);
        }
        if let Some(JSONSchemaPropsOrArray::Schema(item)) = &schema.items {
            find_problems(&format!("{path}[]"), item, found);
        }
    }

    #[test]
    fn every_field_is_documented_and_bounded() {
        let mut found = Vec::new();
        for definition in definitions() {
            let schema = definition.spec.versions[0].schema.clone().unwrap().open_api_v3_schema.unwrap();
            find_problems(&definition.spec.names.kind, &schema, &mut found);
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
