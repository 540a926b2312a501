use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::Meta;

/// One of our resources. It always decodes, so that a bad one can be told what is wrong with it.
#[derive(Clone, Debug, PartialEq)]
pub struct Custom<Spec, Status> {
    pub meta: Meta,
    /// The error is a message for the `Ready` condition.
    pub spec: Result<Spec, String>,
    /// The default if it is absent or unreadable.
    pub status: Status,
}

impl<'de, Spec, Status> Deserialize<'de> for Custom<Spec, Status>
where
    Spec: DeserializeOwned + Clone,
    Status: DeserializeOwned + Clone + Default,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Parts {
            metadata: Meta,
            spec: Option<Box<RawValue>>,
            status: Option<Box<RawValue>>,
        }
        let Parts { metadata, spec, status } = Parts::deserialize(deserializer)?;
        let spec = serde_json::from_str(spec.as_deref().map_or("{}", RawValue::get)).map_err(|error| {
            format!("The spec cannot be read: {error}. Mend it, or upgrade Moorline if a later release wrote it.")
        });
        let status = status.and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default();
        // A copy has none of the spare room that its lists got while they were read.
        Ok(Self { meta: metadata, spec, status }.clone())
    }
}
