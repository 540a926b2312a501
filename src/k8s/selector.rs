//! Labels, and the selectors that match them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;
use litemap::LiteMap;

/// A sorted list. Every cached object has labels, and a `BTreeMap` takes half a kilobyte for its first entry.
pub type Labels = LiteMap<String, String>;
pub type Annotations = Labels;

/// A label selector that is known to be valid. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Box<[Expression]>);

impl Selector {
    /// An absent selector selects everything.
    pub fn new(selector: Option<&LabelSelector>) -> Result<Self, String> {
        let selector = kube::core::Selector::try_from(selector.cloned().unwrap_or_default());
        let selector = selector.map_err(|error| format!("a label selector is invalid ({error}); fix it"))?;
        Ok(Self(selector.into_iter().collect()))
    }

    /// The keys of the labels that the selector looks at.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|expression| match expression {
            Expression::Equal(key, _) | Expression::NotEqual(key, _) | Expression::In(key, _) => key,
            Expression::NotIn(key, _) | Expression::Exists(key) | Expression::DoesNotExist(key) => key,
        })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|expression| match expression {
            Expression::Equal(key, value) => labels.get(key) == Some(value),
            Expression::NotEqual(key, value) => labels.get(key) != Some(value),
            Expression::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Expression::NotIn(key, values) => labels.get(key).is_none_or(|value| !values.contains(value)),
            Expression::Exists(key) => labels.contains_key(key),
            Expression::DoesNotExist(key) => !labels.contains_key(key),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_means_what_it_does_to_the_api_server() {
        let labels: Labels = serde_json::from_str(r#"{"site": "shop", "os": "linux"}"#).unwrap();
        for (expression, expected) in [
            ("{key: site, operator: In, values: [bank, shop]}", true),
            ("{key: zone, operator: In, values: [shop]}", false),
            ("{key: site, operator: NotIn, values: [shop]}", false),
            ("{key: zone, operator: NotIn, values: [shop]}", true),
            ("{key: site, operator: Exists}", true),
            ("{key: site, operator: DoesNotExist}", false),
        ] {
            for (os, expected) in [("linux", expected), ("windows", false)] {
                let text = format!("{{matchLabels: {{os: {os}}}, matchExpressions: [{expression}]}}");
                let selector = Selector::new(Some(&serde_yaml::from_str(&text).unwrap())).unwrap();
                assert_eq!(selector.matches(&labels), expected, "{text}");
            }
        }
    }
}
