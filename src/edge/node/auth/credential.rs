//! The node's own credential, read from the kubelet's kubeconfig.

use std::path::Path;

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

use crate::{
    hub::{dial::ClientCertificate, tls},
    k8s::{
        client::Login,
        kubeconfig::{self, InlineSecrets},
    },
    util::error::Error,
};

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

    /// The node that the client certificate names, and the certificate's expiry in Unix seconds.
    fn certified_node(&self) -> Option<(String, i64)> {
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
        self.certified_node().is_some_and(|(_, expiry)| expiry < k8s_openapi::jiff::Timestamp::now().as_second())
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
