//! Parses `spec.route53` and its Secret.

use aws_credential_types::Credentials;

use crate::{
    api::Route53Provider,
    dns::{
        providers::{Secrets, Settings, http::base_url, invalid},
        records::ProviderError,
    },
};

impl Settings for Route53Provider {
    fn type_name(&self) -> &'static str {
        "route53"
    }

    fn secret_names(&self) -> Vec<&String> {
        self.credentials_secret_ref.iter().map(|reference| &reference.name).collect()
    }

    /// A change deletes and recreates the addresses of both IP families, in a request of at most 1,000 values.
    fn address_limit(&self) -> u32 {
        240
    }

    fn has_conditional_writes(&self) -> bool {
        true
    }

    fn takes_host_at_apex(&self) -> bool {
        true
    }
}

pub struct Config {
    pub zone_id: String,
    /// `None` lets the SDK choose the endpoint of the region's partition.
    pub endpoint: Option<String>,
    pub region: String,
    /// The region in which the default credential chain calls STS.
    pub sts_region: String,
    /// `None` if the default credential chain is used.
    pub credentials: Option<Credentials>,
}

impl Config {
    pub fn parse(spec: &Route53Provider, secrets: &Secrets) -> Result<Self, ProviderError> {
        let zone_id =
            spec.hosted_zone_id.trim().trim_start_matches('/').trim_start_matches("hostedzone/").to_ascii_uppercase();
        if zone_id.is_empty() || !zone_id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(invalid(format!("{zone_id:?} is not a hosted zone's ID. Write it like Z0123456789ABC.")));
        }
        let sts_region = spec.region.trim().to_ascii_lowercase();
        let endpoint =
            if spec.endpoint.trim().is_empty() { None } else { Some(base_url(&spec.endpoint, "https", None)?) };
        let needs_signing_region = endpoint.is_some() || sts_region.is_empty();
        let region = if needs_signing_region { signing_region(&sts_region).into() } else { sts_region.clone() };
        let secret = spec.credentials_secret_ref.as_ref();
        let credentials = secret.map(|secret| credentials(secrets, &secret.name)).transpose()?;
        Ok(Self { zone_id, endpoint, region, sts_region, credentials })
    }
}

/// Route 53 is global within an AWS partition, and takes signatures for one region only. The SDK knows that region only
/// if it also chooses the endpoint.
pub fn signing_region(region: &str) -> &'static str {
    let by_prefix = [
        ("cn-", "cn-northwest-1"),
        ("us-gov-", "us-gov-west-1"),
        ("eusc-", "eusc-de-east-1"),
        ("us-iso-", "us-iso-east-1"),
        ("us-isob-", "us-isob-east-1"),
        ("us-isof-", "us-isof-south-1"),
        ("eu-isoe-", "eu-isoe-west-1"),
    ];
    by_prefix.into_iter().find(|(prefix, _)| region.starts_with(prefix)).map_or("us-east-1", |(_, region)| region)
}

fn credentials(secrets: &Secrets, name: &str) -> Result<Credentials, ProviderError> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let id = text(secrets.required(name, "AWS_ACCESS_KEY_ID")?);
    let key = text(secrets.required(name, "AWS_SECRET_ACCESS_KEY")?);
    let token = secrets.optional(name, "AWS_SESSION_TOKEN")?.map(text);
    let credentials = Credentials::new(id, key, token, None, "secret");
    if !is_usable(&credentials) {
        return Err(invalid(format!("The AWS credentials in the Secret {name} contain invalid characters. Fix them.")));
    }
    Ok(credentials)
}

/// The key's ID and the token go into HTTP headers, and the SDK panics if they cannot.
pub fn is_usable(credentials: &Credentials) -> bool {
    let texts = [credentials.access_key_id(), credentials.session_token().unwrap_or_default()];
    texts.iter().all(|text| text.bytes().all(|byte| byte.is_ascii_graphic()))
}
