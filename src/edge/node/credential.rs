//! The node's own credential, and the two kubeconfigs that lead to the local API.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::config::{AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use parking_lot::Mutex;
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use serde::Deserialize;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::{api::AnyCertificate, files::StateFolder};
use crate::{
    edge::{
        protocol::ClientCertificate,
        tls::{self, Authority, Error},
    },
    runtime::cluster,
};

const LOCAL: &str = "moorline-edge";
/// How long a replaced credential still counts. The kubelet looks for a new one every 10 seconds.
const OVERLAP: Duration = Duration::from_secs(30);

pub struct Credential {
    pub config: kube::Config,
    certificate: Vec<u8>,
    key: Vec<u8>,
    /// Empty if there is none.
    pub token: String,
}

/// A kubeconfig's user, with its secrets in the open.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
}

fn content(inline: Option<Vec<u8>>, file: Option<PathBuf>) -> Result<Vec<u8>, Error> {
    match (inline, file) {
        (None, Some(file)) => std::fs::read(&file).map_err(|error| {
            format!("cannot read {} ({error}), which the kubeconfig names; run as root", file.display()).into()
        }),
        (inline, _) => Ok(inline.unwrap_or_default()),
    }
}

impl Credential {
    pub async fn load(kubeconfig: Option<&Path>) -> Result<Self, Error> {
        let config = cluster::load_config(kubeconfig).await?;
        let user: User = serde_json::from_slice(&serde_json::to_vec(&config.auth_info)?)?;
        let decoded = |data: Option<String>| data.and_then(|data| BASE64_STANDARD.decode(data.trim()).ok());
        let credential = Self {
            config,
            certificate: content(decoded(user.client_certificate_data), user.client_certificate)?,
            key: content(decoded(user.client_key_data), user.client_key)?,
            token: String::from_utf8(content(user.token.map(Into::into), user.token_file)?)?.trim().into(),
        };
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

    fn has_expired(&self) -> bool {
        let certified = tls::certificates(&self.certificate).first().and_then(tls::node_in);
        certified.is_some_and(|(_, expiry)| expiry < k8s_openapi::jiff::Timestamp::now().as_second())
    }

    fn is_same(&self, other: &Self) -> bool {
        (&self.certificate, &self.key, &self.token) == (&other.certificate, &other.key, &other.token)
            && (&self.config.cluster_url, &self.config.root_cert)
                == (&other.config.cluster_url, &other.config.root_cert)
    }

    /// No date is looked at: a credential that has expired, or a wrong clock, must not lock the kubelet out.
    fn accepts(&self, shown: Shown) -> bool {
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

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Kubelet,
    Reader,
}

pub struct Keyring {
    pub current: watch::Sender<Arc<Credential>>,
    pub local_url: String,
    /// The kubelet goes on using it for a moment after a rotation.
    previous: Mutex<Option<(Arc<Credential>, Instant)>>,
    reloading: tokio::sync::Mutex<()>,
    kubeconfig: Option<PathBuf>,
    folder: StateFolder,
    authority: Authority,
    reader_token: String,
}

impl Keyring {
    pub fn open(
        folder: &StateFolder,
        kubeconfig: Option<PathBuf>,
        credential: Credential,
        addresses: &[SocketAddr],
    ) -> Result<Self, Error> {
        let mut address = *addresses.first().ok_or("give --listen an address")?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        if credential.config.cluster_url.authority().is_some_and(|server| *server == *address.to_string()) {
            return Err("the kubeconfig leads to the local API itself; pass one that leads to the API server".into());
        }
        let saved = folder.read("local-ca.crt").zip(folder.read("local-ca.key"));
        let saved = saved.map(|(certificate, key)| Authority { certificate, key });
        let authority = match saved.filter(|saved| saved.server(Vec::new(), Arc::new(AnyCertificate)).is_ok()) {
            Some(saved) => saved,
            None => Authority::generate("Moorline local API CA")?,
        };
        folder.write("local-ca.key", &authority.key)?;
        folder.write("local-ca.crt", &authority.certificate)?;
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, authority.key.as_bytes());
        let keyring = Self {
            current: watch::Sender::new(Arc::new(credential)),
            local_url: format!("https://{address}"),
            previous: Mutex::default(),
            reloading: Default::default(),
            kubeconfig,
            folder: folder.clone(),
            authority,
            reader_token: base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(ring::hmac::sign(&key, b"reader")),
        };
        let reader = AuthInfo { token: Some(keyring.reader_token.clone().into()), ..AuthInfo::default() };
        keyring.write_kubeconfig("reader.kubeconfig", reader)?;
        keyring.write_kubelet_kubeconfig()?;
        Ok(keyring)
    }

    pub fn acceptor(&self, addresses: &[SocketAddr]) -> Result<TlsAcceptor, Error> {
        let usual = ["localhost", "127.0.0.1", "::1"].map(String::from);
        let names = addresses.iter().map(|address| address.ip().to_string()).chain(usual).collect();
        let mut config = self.authority.server(names, Arc::new(AnyCertificate))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }

    fn write_kubelet_kubeconfig(&self) -> Result<(), Error> {
        let mut user = self.current.borrow().config.auth_info.clone();
        // Those who read this file run in other folders.
        for file in [&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().flatten() {
            *file = std::path::absolute(&*file)?.display().to_string();
        }
        self.write_kubeconfig("kubelet.kubeconfig", user)
    }

    fn write_kubeconfig(&self, file: &str, user: AuthInfo) -> Result<(), Error> {
        let cluster = Cluster {
            server: Some(self.local_url.clone()),
            certificate_authority_data: Some(BASE64_STANDARD.encode(&self.authority.certificate)),
            ..Cluster::default()
        };
        let context = Context { cluster: LOCAL.into(), user: Some(LOCAL.into()), ..Context::default() };
        let kubeconfig = Kubeconfig {
            api_version: Some("v1".into()),
            kind: Some("Config".into()),
            current_context: Some(LOCAL.into()),
            clusters: vec![NamedCluster { name: LOCAL.into(), cluster: Some(cluster), ..Default::default() }],
            contexts: vec![NamedContext { name: LOCAL.into(), context: Some(context), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo { name: LOCAL.into(), auth_info: Some(user), ..Default::default() }],
            ..Kubeconfig::default()
        };
        self.folder.write(file, &serde_yaml::to_string(&kubeconfig)?)
    }

    /// Takes up a rotated credential. One that cannot be read leaves the last in use.
    pub async fn reload(&self) -> Arc<Credential> {
        let _one_at_a_time = self.reloading.lock().await;
        let known = self.current.borrow().clone();
        let Some(new) = Credential::load(self.kubeconfig.as_deref()).await.ok().filter(|new| !new.is_same(&known))
        else {
            return known;
        };
        tracing::info!("the node's credential has changed");
        let new = Arc::new(new);
        *self.previous.lock() = Some((known, Instant::now()));
        self.current.send_replace(new.clone());
        if let Err(error) = self.write_kubelet_kubeconfig() {
            tracing::warn!("{error}");
        }
        new
    }

    pub async fn identify(&self, shown: Shown<'_>) -> Option<Caller> {
        if self.current.borrow().accepts(shown)
            || self
                .previous
                .lock()
                .as_ref()
                .is_some_and(|(old, replaced)| replaced.elapsed() < OVERLAP && old.accepts(shown))
        {
            return Some(Caller::Kubelet);
        }
        if tls::same_secret(shown.token.as_bytes(), self.reader_token.as_bytes()) {
            return Some(Caller::Reader);
        }
        let has_shown_something = shown.certificate.is_some() || !shown.token.is_empty();
        if !has_shown_something && self.current.borrow().has_expired() {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                tracing::error!(
                    "the node's certificate has expired, and a kubelet that rotates certificates then shows none; \
                     restart it with --rotate-certificates=false until the certificate is renewed"
                );
            });
        }
        (has_shown_something && self.reload().await.accepts(shown)).then_some(Caller::Kubelet)
    }
}
