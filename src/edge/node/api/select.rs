//! Decides which objects a list or a watch selects.

use serde_json::Value;

use super::{
    request::{Query, Target},
    response::StatusError,
    selector_syntax::{Requirement, labels_match, parse_fields, parse_labels},
};
use crate::edge::{
    object::{Id, Object},
    resource::{self, Resource},
};

/// The value that an absent field has in a field selector. `None` if the API server cannot select by the field either.
/// For a kind that is copied through `extra`, the selectable fields are not known, so all are allowed.
fn field_default(resource: &str, field: &str) -> Option<&'static str> {
    match (resource, field) {
        (_, "metadata.name" | "metadata.namespace")
        | ("v1/pods", "spec.nodeName" | "spec.restartPolicy" | "spec.schedulerName" | "spec.serviceAccountName")
        | ("v1/pods", "status.phase" | "status.podIP" | "status.nominatedNodeName")
        | ("v1/services", "spec.clusterIP" | "spec.type")
        | ("v1/secrets", "type")
        | ("v1/namespaces", "status.phase") => Some(""),
        ("v1/pods", "spec.hostNetwork") | ("v1/nodes", "spec.unschedulable") => Some("false"),
        _ => resource::built_in_kind(resource).is_none().then_some(""),
    }
}

pub struct Filter {
    pub namespace: Option<String>,
    labels: Vec<Requirement>,
    fields: Vec<Requirement>,
}

impl Filter {
    pub fn new(resource: &Resource, target: &Target, query: &Query) -> Result<Self, StatusError> {
        let invalid = |text: &str| StatusError::bad_request(format!("{text:?} is not a selector"));
        let labels = parse_labels(&query.labels).ok_or_else(|| invalid(&query.labels))?;
        let fields = parse_fields(&query.fields).ok_or_else(|| invalid(&query.fields))?;
        if let Some(field) = fields.iter().find(|field| field_default(&resource.name(), &field.key).is_none()) {
            return Err(StatusError::bad_request(format!("field label not supported: {}", field.key)));
        }
        let mut filter = Self { namespace: target.namespace.clone(), labels, fields };
        if let Some(name) = &target.name {
            filter.require_name(name);
        }
        Ok(filter)
    }

    pub fn require_name(&mut self, name: &str) {
        self.fields.insert(0, Requirement::equality("metadata.name", name, false));
    }

    /// The name, if the request selects a single object, as the kubelet's lists and watches of Secrets do.
    pub fn required_name(&self) -> Option<&str> {
        self.required_field("metadata.name")
    }

    pub fn required_field(&self, path: &str) -> Option<&str> {
        self.fields.iter().filter(|field| field.key == path).find_map(Requirement::required_value)
    }

    /// Decodes the object only if its id is not enough to decide.
    pub fn matches(&self, id: &Id, object: &Object) -> bool {
        let mut decoded = None;
        let mut field_matches = |field: &Requirement| match field.key.as_str() {
            "metadata.name" => field.matches(Some(id.name())),
            "metadata.namespace" => field.matches(Some(id.namespace())),
            path => {
                let root: &Value = decoded.get_or_insert_with(|| object.read::<Value>());
                match path.split('.').fold(root, |parent, name| &parent[name]) {
                    Value::Null => field.matches(field_default(id.resource(), path)),
                    Value::String(value) => field.matches(Some(value)),
                    value => field.matches(Some(&value.to_string())),
                }
            }
        };
        self.namespace.as_deref().is_none_or(|namespace| namespace == id.namespace())
            && self.fields.iter().all(&mut field_matches)
            && (self.labels.is_empty() || labels_match(&self.labels, &object.labels()))
    }
}
