use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::Meta;

/// One of Moorline's resources. It decodes even if its spec does not, so that its status can say what is wrong.
#[derive(Clone, Debug, PartialEq)]
pub struct Custom<Spec, Status> {
    pub meta: Meta,
    /// The error is a message for the `Ready` condition.
    pub spec: Result<Spec, String>,
    /// The default if the status is absent or unreadable.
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
            format!("The spec cannot be read: {error}. Fix it, or upgrade Moorline if a later release wrote it.")
        });
        let status = status.and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default();
        // Cloning drops the spare capacity that the vectors got while they were decoded.
        Ok(Self { meta: metadata, spec, status }.clone())
    }
}
