//! Parses `spec.cloudflare` and its Secret.

use http::HeaderValue;

use crate::{
    api::CloudflareProvider,
    dns::{
        providers::{Secrets, Settings, http::base_url, invalid},
        records::ProviderError,
    },
};

const DEFAULT_ENDPOINT: &str = "https://api.cloudflare.com/client/v4";

impl Settings for CloudflareProvider {
    fn type_name(&self) -> &'static str {
        "cloudflare"
    }

    fn secret_names(&self) -> Vec<&String> {
        vec![&self.token_secret_ref.name]
    }

    /// Cloudflare flattens a CNAME there.
    fn takes_host_at_apex(&self) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Config {
    pub zone_id: String,
    /// The URL of the zone.
    pub url: String,
    pub authorization: HeaderValue,
}

impl Config {
    pub fn parse(spec: &CloudflareProvider, secrets: &Secrets) -> Result<Self, ProviderError> {
        let zone_id = spec.zone_id.trim().to_ascii_lowercase();
        if zone_id.is_empty() || !zone_id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            let remedy = "Copy the 32 characters from the zone's overview page.";
            return Err(invalid(format!("{zone_id:?} is not the ID of a Cloudflare zone. {remedy}")));
        }
        let endpoint = if spec.endpoint.trim().is_empty() { DEFAULT_ENDPOINT } else { &spec.endpoint };
        let url = format!("{}/zones/{zone_id}", base_url(endpoint, "https", None)?);
        let token = secrets.value(&spec.token_secret_ref)?;
        let mut authorization = HeaderValue::from_bytes(&[b"Bearer ", token].concat())
            .map_err(|_| invalid("The API token contains invalid characters. Store only the token."))?;
        authorization.set_sensitive(true);
        Ok(Self { zone_id, url, authorization })
    }
}
