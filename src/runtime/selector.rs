use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;

pub type Labels = BTreeMap<String, String>;

/// A label selector that is known to be valid. The default selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(kube::core::Selector);

impl Selector {
    /// An absent selector selects everything.
    pub fn new(selector: Option<&LabelSelector>) -> Result<Self, String> {
        let selector = selector.cloned().unwrap_or_default().try_into();
        selector.map(Self).map_err(|error| format!("a label selector is invalid ({error}); mend it"))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.matches(labels)
    }
}
