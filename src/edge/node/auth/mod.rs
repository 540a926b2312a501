//! Who may call the local API, and the two kubeconfigs that lead to it.

mod any_certificate;
pub mod credential;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kube::config::{AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::{
    auth::{
        any_certificate::AnyCertificate,
        credential::{Credential, Shown},
    },
    state_dir::StateFolder,
};
use crate::{
    edge::{tls, tls::Authority},
    util::error::Error,
};

const LEADS_TO_ITSELF: &str = "the kubeconfig leads to the local API itself; pass one that leads to the API server";
const LOCAL: &str = "moorline-edge";
/// How long a replaced credential still counts. The kubelet looks for a new one every 10 seconds.
const OVERLAP: Duration = Duration::from_secs(30);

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
        let local_url = format!("https://{address}");
        if credential.leads_to(&local_url) {
            return Err(LEADS_TO_ITSELF.into());
        }
        let saved = folder.read("local-ca.crt").zip(folder.read("local-ca.key"));
        let saved = saved.map(|(certificate, key)| Authority { certificate, key });
        let authority = match saved.filter(|saved| saved.server(Vec::new(), Arc::new(AnyCertificate)).is_ok()) {
            Some(saved) => saved,
            None => Authority::generate("Moorline local API CA")?,
        };
        folder.write("local-ca.key", &authority.key)?;
        folder.write("local-ca.crt", &authority.certificate)?;
        let keyring = Self {
            current: watch::Sender::new(Arc::new(credential)),
            local_url,
            previous: Mutex::default(),
            reloading: Default::default(),
            kubeconfig,
            folder: folder.clone(),
            reader_token: BASE64_URL_SAFE_NO_PAD.encode(authority.derive_secret("reader")),
            authority,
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
        if new.leads_to(&self.local_url) {
            tracing::warn!("{LEADS_TO_ITSELF}; the last one stays in use");
            return known;
        }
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
