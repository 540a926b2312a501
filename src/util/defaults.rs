//! Builds a value from only some of its fields.

use serde::{Serialize, de::DeserializeOwned};

/// Every field that `given` lacks gets its serde default, which for a spec is the default in its CRD.
pub fn with_defaults<T: DeserializeOwned>(given: impl Serialize) -> serde_json::Result<T> {
    serde_json::from_value(serde_json::to_value(given)?)
}
