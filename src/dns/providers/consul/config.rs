//! Parses `spec.consul` and its Secrets.

use http::HeaderValue;

use super::catalog::Tenancy;
use crate::{
    api::ConsulProvider,
    dns::{
        providers::{
            Secrets, Settings, Setup,
            http::{HttpClient, TlsFiles, base_url},
            invalid,
        },
        records::ProviderError,
    },
};

impl Settings for ConsulProvider {
    fn type_name(&self) -> &'static str {
        "consul"
    }

    fn secret_names(&self) -> Vec<&String> {
        let token = self.token_secret_ref.iter().map(|reference| &reference.name);
        token.chain(self.tls_secret_ref.iter().map(|reference| &reference.name)).collect()
    }
}

#[derive(Clone)]
pub struct Config {
    pub url: String,
    pub http: HttpClient,
    pub token: Option<HeaderValue>,
    pub node_name: String,
    pub datacenter: String,
    pub tenancy: Tenancy,
}

impl Config {
    pub fn parse(spec: &ConsulProvider, Setup { secrets, owner, .. }: &Setup) -> Result<Self, ProviderError> {
        let (mut tls, scheme, port) = match &spec.tls_secret_ref {
            Some(secret) => (tls_files(secrets, &secret.name)?, "https", 8501),
            None => (TlsFiles::default(), "http", 8500),
        };
        tls.server_name = Some(spec.tls_server_name.trim().trim_end_matches('.')).filter(|name| !name.is_empty());
        let url = base_url(&spec.address, scheme, Some(port))?;
        let http = HttpClient::new(&tls)?;
        let token = match &spec.token_secret_ref {
            Some(reference) => Some(token_header(secrets.value(reference)?)?),
            None => None,
        };
        let node_name = match spec.node_name.trim() {
            "" => default_node_name(owner),
            name => name.into(),
        };
        let tenancy = Tenancy { namespace: spec.namespace.trim().into(), partition: spec.partition.trim().into() };
        Ok(Self { url, http, token, node_name, datacenter: spec.datacenter.trim().to_ascii_lowercase(), tenancy })
    }
}

pub fn default_node_name(owner: &str) -> String {
    format!("moorline-{owner}")
}

fn tls_files<'a>(secrets: &'a Secrets, name: &str) -> Result<TlsFiles<'a>, ProviderError> {
    let certificate_and_key = match secrets.optional(name, "tls.crt")? {
        Some(certificate) => Some((certificate, secrets.required(name, "tls.key")?)),
        None => None,
    };
    Ok(TlsFiles { ca: secrets.optional(name, "ca.crt")?, certificate_and_key, server_name: None })
}

fn token_header(token: &[u8]) -> Result<HeaderValue, ProviderError> {
    HeaderValue::from_bytes(token)
        .map_err(|_| invalid("The ACL token contains invalid characters. Store only its SecretID."))
}
