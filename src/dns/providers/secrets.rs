//! Reads values from the Secrets that a DnsProvider refers to. No error message contains a value.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{ByteString, api::core::v1 as corev1};
use serde::Deserialize;

use crate::{
    api::{SecretKeyRef, reasons::dns::DnsReason},
    dns::records::ProviderError,
    k8s::cache::ViewOf,
};

#[derive(PartialEq, Deserialize)]
pub struct Secret {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl ViewOf<corev1::Secret> for Secret {}

pub struct Secrets {
    pub namespace: Arc<str>,
    /// The Secrets that exist, by name.
    pub found: BTreeMap<String, Arc<Secret>>,
}

impl Secrets {
    /// The Secret must exist, but may lack the key. The value is trimmed, since `echo` adds a newline.
    pub fn optional(&self, name: &str, key: &str) -> Result<Option<&[u8]>, ProviderError> {
        let secret = self.found.get(name).ok_or_else(|| self.not_found(name, "does not exist. Create it."))?;
        Ok(secret.data.get(key).map(|value| value.0.trim_ascii()).filter(|value| !value.is_empty()))
    }

    pub fn required(&self, name: &str, key: &str) -> Result<&[u8], ProviderError> {
        self.optional(name, key)?.ok_or_else(|| self.not_found(name, &format!("has no value for {key}. Add it.")))
    }

    pub fn value(&self, reference: &SecretKeyRef) -> Result<&[u8], ProviderError> {
        self.required(&reference.name, &reference.key)
    }

    fn not_found(&self, name: &str, problem: &str) -> ProviderError {
        ProviderError::new(DnsReason::SecretNotFound, format!("The Secret {}/{name} {problem}", self.namespace))
    }
}
