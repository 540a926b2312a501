//! The credential in a kubeconfig, with which a node or the tunnel authenticates to the hub.

use std::{ops::Range, path::Path};

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

use super::protocol::{self, Hello, HubStream, REVISION, VERSION};
use crate::{
    hub::{dial::ClientCertificate, tls},
    k8s::{
        client::Login,
        kubeconfig::{self, InlineSecrets},
    },
    settings::HubUrl,
    util::{dialer::Dialer, error::Error},
};

pub const NO_HUB_URL: &str =
    "the hub's address is not known; set spec.edge.hubURLs in the MoorlineConfig, or pass --hub";

pub struct Credential {
    pub config: kube::Config,
    certificate: Vec<u8>,
    key: Vec<u8>,
    /// Empty if the kubeconfig has no token.
    pub token: String,
}

/// What a caller of the local API has presented to authenticate itself.
#[derive(Clone, Copy)]
pub struct Presented<'a> {
    pub certificate: Option<&'a [u8]>,
    /// Empty if the request has no bearer token.
    pub token: &'a str,
}

impl Credential {
    pub async fn load(kubeconfig: Option<&Path>) -> Result<Self, Error> {
        let config = kubeconfig::load(kubeconfig).await?;
        let user = &config.auth_info;
        let Login { certificate, key } = Login::of(user).map_err(|error| format!("{error}; run as root"))?;
        let token = match (InlineSecrets::of(user).token, &user.token_file) {
            (Some(token), _) => token,
            (None, Some(file)) => std::fs::read_to_string(file)
                .map_err(|error| format!("cannot read the tokenFile {file}: {error}; run as root"))?,
            (None, None) => String::new(),
        };
        let credential = Self { config, certificate, key, token: token.trim().into() };
        if credential.client_certificate().is_none() && credential.token.is_empty() {
            return Err("the kubeconfig has neither a client certificate nor a token; pass the kubelet's own".into());
        }
        Ok(credential)
    }

    pub fn client_certificate(&self) -> Option<ClientCertificate> {
        let chain = tls::certificates(&self.certificate);
        let key = PrivateKeyDer::from_pem_slice(&self.key).ok()?;
        (!chain.is_empty()).then_some((chain, key))
    }

    /// Connects to a hub, and sends `hello` with this credential.
    pub async fn dial(&self, url: &HubUrl, authorities: &str, hello: Hello) -> Result<HubStream, Error> {
        let certificate = self.client_certificate();
        let token = if certificate.is_some() { String::new() } else { self.token.clone() };
        let hello = Hello { versions: vec![VERSION], revision: REVISION, token, ..hello };
        protocol::dial(&Dialer::for_cluster(&self.config), url, authorities, certificate, &hello).await
    }

    /// Like [`Self::dial`], to the first of `urls` that answers.
    pub async fn dial_any(&self, urls: &[HubUrl], authorities: &str, hello: Hello) -> Result<HubStream, Error> {
        let mut failure = Error::from(NO_HUB_URL);
        for url in urls {
            match self.dial(url, authorities, hello.clone()).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = format!("the hub at {url} cannot be reached: {error}").into(),
            }
        }
        Err(failure)
    }

    /// The node that the client certificate names, and when the certificate is valid, in Unix seconds.
    pub fn certified_node(&self) -> Option<(String, Range<i64>)> {
        tls::certificates(&self.certificate).first().and_then(tls::node_in)
    }

    /// The name from `--node-name` or from the client certificate. If both give a name, they must agree.
    pub fn node_name(&self, flag: Option<&str>) -> Result<String, Error> {
        match (flag.map(|flag| flag.trim().to_lowercase()), self.certified_node()) {
            (Some(flag), Some((certified, _))) if flag != certified => {
                Err(format!("--node-name is {flag}, but the kubeconfig is that of {certified}; fix one of them").into())
            }
            (Some(name), _) | (None, Some((name, _))) => Ok(name),
            (None, None) => {
                Err("the kubeconfig's credential names no node; pass the kubelet's kubeconfig, or give --node-name"
                    .into())
            }
        }
    }

    pub fn has_expired(&self) -> bool {
        self.certified_node()
            .is_some_and(|(_, validity)| validity.end < k8s_openapi::jiff::Timestamp::now().as_second())
    }

    pub fn has_server(&self, url: &str) -> bool {
        self.config.cluster_url.to_string().trim_end_matches('/') == url
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.certificate, &self.key, &self.token) == (&other.certificate, &other.key, &other.token)
            && (&self.config.cluster_url, &self.config.root_cert, &self.config.proxy_url)
                == (&other.config.cluster_url, &other.config.root_cert, &other.config.proxy_url)
    }

    /// Ignores expiry, because neither an expired credential nor a wrong clock may lock the kubelet out.
    pub fn matches(&self, presented: Presented) -> bool {
        let chain = tls::certificates(&self.certificate);
        chain.first().is_some_and(|own| presented.certificate == Some(own.as_ref()))
            || (!self.token.is_empty() && tls::same_secret(presented.token.as_bytes(), self.token.as_bytes()))
    }
}
