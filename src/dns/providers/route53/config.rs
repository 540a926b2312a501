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
}

#[derive(Clone)]
pub struct Config {
    pub zone_id: String,
    /// The URL of the hosted zone, to which each call adds its path.
    pub zone_url: String,
    /// The region in which the default credential chain calls STS.
    pub region: String,
    pub signing_region: &'static str,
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
        let region = spec.region.trim().to_ascii_lowercase();
        let (default_endpoint, signing_region) = partition(&region);
        let endpoint = if spec.endpoint.trim().is_empty() { default_endpoint } else { &spec.endpoint };
        let zone_url = format!("{}/2013-04-01/hostedzone/{zone_id}", base_url(endpoint, "https", None)?);
        let secret = spec.credentials_secret_ref.as_ref();
        let credentials = secret.map(|secret| credentials(secrets, &secret.name)).transpose()?;
        Ok(Self { zone_id, zone_url, region, signing_region, credentials })
    }
}

/// Route 53 is global within an AWS partition. Returns the partition's endpoint, and the region to sign for.
fn partition(region: &str) -> (&'static str, &'static str) {
    if region.starts_with("cn-") {
        ("route53.amazonaws.com.cn", "cn-northwest-1")
    } else if region.starts_with("us-gov-") {
        ("route53.us-gov.amazonaws.com", "us-gov-west-1")
    } else {
        ("route53.amazonaws.com", "us-east-1")
    }
}

fn credentials(secrets: &Secrets, name: &str) -> Result<Credentials, ProviderError> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let id = text(secrets.required(name, "AWS_ACCESS_KEY_ID")?);
    let key = text(secrets.required(name, "AWS_SECRET_ACCESS_KEY")?);
    let token = secrets.optional(name, "AWS_SESSION_TOKEN")?.map(text);
    Ok(Credentials::new(id, key, token, None, "secret"))
}
