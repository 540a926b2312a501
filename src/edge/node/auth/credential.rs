//! The node's own credential, as its kubeconfig gives it.

use std::path::Path;

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

use crate::{
    edge::{protocol::ClientCertificate, tls},
    k8s::{client::Login, kubeconfig, kubeconfig::InlineSecrets},
    util::error::Error,
};

pub struct Credential {
    pub config: kube::Config,
    certificate: Vec<u8>,
    key: Vec<u8>,
    /// Empty if there is none.
    pub token: String,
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
        let chain = Some(tls::certificates(&self.certificate)).filter(|chain| !chain.is_empty())?;
        Some((chain, PrivateKeyDer::from_pem_slice(&self.key).ok()?))
    }

    pub fn node_name(&self, flag: Option<&str>) -> Result<String, Error> {
        let certified = tls::certificates(&self.certificate).first().and_then(tls::node_in).map(|(name, _)| name);
        match (flag.map(|flag| flag.trim().to_lowercase()), certified) {
            (Some(flag), Some(certified)) if flag != certified => {
                Err(format!("--node-name is {flag}, but the kubeconfig is that of {certified}; mend one of them")
                    .into())
            }
            (flag, certified) => Ok(flag.or(certified).ok_or(
                "the kubeconfig's credential names no node; pass the kubelet's kubeconfig, or give --node-name",
            )?),
        }
    }

    pub fn has_expired(&self) -> bool {
        let certified = tls::certificates(&self.certificate).first().and_then(tls::node_in);
        certified.is_some_and(|(_, expiry)| expiry < k8s_openapi::jiff::Timestamp::now().as_second())
    }

    pub fn leads_to(&self, url: &str) -> bool {
        self.config.cluster_url.to_string().trim_end_matches('/') == url
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.certificate, &self.key, &self.token) == (&other.certificate, &other.key, &other.token)
            && (&self.config.cluster_url, &self.config.root_cert, &self.config.proxy_url)
                == (&other.config.cluster_url, &other.config.root_cert, &other.config.proxy_url)
    }

    /// No date is looked at: a credential that has expired, or a wrong clock, must not lock the kubelet out.
    pub fn accepts(&self, shown: Shown) -> bool {
        let own = tls::certificates(&self.certificate);
        shown.certificate.is_some_and(|shown| own.first().is_some_and(|own| **own == *shown))
            || (!self.token.is_empty() && tls::same_secret(shown.token.as_bytes(), self.token.as_bytes()))
    }
}

/// What a caller of the local API has shown.
#[derive(Clone, Copy)]
pub struct Shown<'a> {
    pub certificate: Option<&'a [u8]>,
    pub token: &'a str,
}
