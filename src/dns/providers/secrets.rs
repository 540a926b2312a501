//! The Secrets that a provider names. No message here holds a value.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::ByteString;
use serde::Deserialize;

use crate::{
    api::{DnsProviderSpec, SecretKeyRef, reasons::dns::DnsReason},
    dns::records::ProviderError,
};

#[derive(PartialEq, Deserialize)]
pub struct Secret {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

pub struct Secrets {
    pub namespace: Arc<str>,
    /// By name. Those that do not exist are left out.
    pub found: BTreeMap<String, Arc<Secret>>,
}

pub fn secret_names(spec: &DnsProviderSpec) -> Vec<&String> {
    let consul = spec.consul.as_ref();
    let names = [
        spec.rfc2136.as_ref().and_then(|server| Some(&server.tsig.as_ref()?.secret_ref.name)),
        consul.and_then(|consul| Some(&consul.token_secret_ref.as_ref()?.name)),
        consul.and_then(|consul| Some(&consul.tls_secret_ref.as_ref()?.name)),
        spec.route53.as_ref().and_then(|route53| Some(&route53.credentials_secret_ref.as_ref()?.name)),
    ];
    names.into_iter().flatten().collect()
}

impl Secrets {
    /// Without the white space around it, such as the newline that `echo` adds.
    pub fn optional(&self, name: &str, key: &str) -> Result<Option<&[u8]>, ProviderError> {
        let secret = self.found.get(name).ok_or_else(|| {
            ProviderError::new(
                DnsReason::SecretNotFound,
                format!("The Secret {}/{name} does not exist. Make it there.", self.namespace),
            )
        })?;
        Ok(secret.data.get(key).map(|value| value.0.trim_ascii()).filter(|value| !value.is_empty()))
    }

    pub fn required(&self, name: &str, key: &str) -> Result<&[u8], ProviderError> {
        self.optional(name, key)?.ok_or_else(|| {
            ProviderError::new(
                DnsReason::SecretNotFound,
                format!("The Secret {}/{name} has no value for {key}. Add it.", self.namespace),
            )
        })
    }

    pub fn value(&self, reference: &SecretKeyRef) -> Result<&[u8], ProviderError> {
        self.required(&reference.name, &reference.key)
    }
}
