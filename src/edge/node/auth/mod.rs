//! Authenticates the callers of the local API, and writes the kubeconfigs that they use.

mod any_certificate;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Once},
    time::{Duration, Instant},
};

pub use any_certificate::AnyCertificate;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kube::config::{AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::state_dir::StateDir;
use crate::{
    edge::credential::{Credential, Presented},
    hub::tls::{self, Authority},
    util::error::Error,
};

const POINTS_AT_ITSELF: &str = "the kubeconfig points at the local API itself; pass one that points at the API server";
/// The name of the cluster, the user and the context in each kubeconfig.
const CONTEXT: &str = "moorline-edge";
/// For a kubelet that leaves the rotation of the node's certificate to the daemon. Its token never expires.
pub const LOCAL_KUBECONFIG: &str = "kubelet-local.kubeconfig";
/// How long a replaced credential is still accepted. The kubelet looks for a new certificate every 10 seconds.
const ROTATION_OVERLAP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    /// Presented the node's own credential, or the token in [`LOCAL_KUBECONFIG`].
    Kubelet,
    /// Presented the token in `reader.kubeconfig`, as kube-proxy and CoreDNS do.
    Reader,
}

pub struct Authenticator {
    /// The node's credential. Subscribers are woken when it rotates.
    pub credential: watch::Sender<Arc<Credential>>,
    pub local_url: String,
    /// The credential before the last rotation, and when it was replaced.
    previous: Mutex<Option<(Arc<Credential>, Instant)>>,
    reload_lock: tokio::sync::Mutex<()>,
    kubeconfig: Option<PathBuf>,
    state_dir: StateDir,
    pub authority: Authority,
    reader_token: String,
    kubelet_token: String,
}

/// Loads the local API's CA, or generates a new CA if the saved one is missing or unusable.
pub fn load_authority(state_dir: &StateDir) -> Result<Authority, Error> {
    let saved = state_dir.read("local-ca.crt").zip(state_dir.read("local-ca.key"));
    let authority = match saved.map(|(certificate, key)| Authority { certificate, key }) {
        Some(saved) if saved.server(Vec::new(), Arc::new(AnyCertificate)).is_ok() => saved,
        _ => Authority::generate("Moorline local API CA")?,
    };
    state_dir.write("local-ca.key", &authority.key)?;
    state_dir.write("local-ca.crt", &authority.certificate)?;
    Ok(authority)
}

impl Authenticator {
    pub fn open(
        state_dir: &StateDir,
        kubeconfig: Option<PathBuf>,
        credential: Credential,
        authority: Authority,
        addresses: &[SocketAddr],
    ) -> Result<Self, Error> {
        let mut address = *addresses.first().ok_or("give --listen an address")?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let local_url = format!("https://{address}");
        if credential.has_server(&local_url) {
            return Err(POINTS_AT_ITSELF.into());
        }
        let auth = Self {
            credential: watch::Sender::new(Arc::new(credential)),
            local_url,
            previous: Mutex::default(),
            reload_lock: Default::default(),
            kubeconfig,
            state_dir: state_dir.clone(),
            reader_token: BASE64_URL_SAFE_NO_PAD.encode(authority.derive_secret("reader")),
            kubelet_token: BASE64_URL_SAFE_NO_PAD.encode(authority.derive_secret("kubelet")),
            authority,
        };
        for (file, token) in [("reader.kubeconfig", &auth.reader_token), (LOCAL_KUBECONFIG, &auth.kubelet_token)] {
            let written =
                auth.write_kubeconfig(file, AuthInfo { token: Some(token.clone().into()), ..AuthInfo::default() });
            match written {
                // A folder of release 0.1 lacks this file, and an upgraded daemon must start on a full disk too.
                Err(error) if file == LOCAL_KUBECONFIG => tracing::warn!(%error, "cannot write {file}"),
                written => written?,
            }
        }
        auth.write_kubelet_kubeconfig()?;
        Ok(auth)
    }

    pub fn acceptor(&self, addresses: &[SocketAddr]) -> Result<TlsAcceptor, Error> {
        let loopback = ["localhost", "127.0.0.1", "::1"].map(String::from);
        let names = addresses.iter().map(|address| address.ip().to_string()).chain(loopback).collect();
        let mut config = self.authority.server(names, Arc::new(AnyCertificate))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }

    pub async fn authenticate(&self, presented: Presented<'_>) -> Option<Caller> {
        let is_local_token = tls::same_secret(presented.token.as_bytes(), self.kubelet_token.as_bytes());
        if is_local_token || self.credential.borrow().matches(presented) || self.matches_previous(presented) {
            return Some(Caller::Kubelet);
        }
        if tls::same_secret(presented.token.as_bytes(), self.reader_token.as_bytes()) {
            return Some(Caller::Reader);
        }
        if presented.certificate.is_some() || !presented.token.is_empty() {
            // The kubelet may have rotated its credential since the last reload.
            return self.reload().await.matches(presented).then_some(Caller::Kubelet);
        }
        if self.credential.borrow().has_expired() {
            static LOGGED: Once = Once::new();
            LOGGED.call_once(|| {
                tracing::error!(
                    "the node's certificate has expired, and a kubelet that rotates certificates does not present an \
                     expired one; run `moorline edge enable`, which gives the kubelet a credential that does not expire"
                );
            });
        }
        None
    }

    fn matches_previous(&self, presented: Presented) -> bool {
        let previous = self.previous.lock();
        previous.as_ref().is_some_and(|(old, replaced)| replaced.elapsed() < ROTATION_OVERLAP && old.matches(presented))
    }

    /// Reads the kubeconfig again, and returns the credential to use. An unreadable kubeconfig changes nothing.
    pub async fn reload(&self) -> Arc<Credential> {
        let _guard = self.reload_lock.lock().await;
        let current = self.credential.borrow().clone();
        let new = match Credential::load(self.kubeconfig.as_deref()).await {
            Ok(new) if !new.is_same(&current) => Arc::new(new),
            _ => return current,
        };
        if new.has_server(&self.local_url) {
            tracing::warn!("{POINTS_AT_ITSELF}; the previous kubeconfig stays in use");
            return current;
        }
        tracing::info!("the node's credential has changed");
        *self.previous.lock() = Some((current, Instant::now()));
        self.credential.send_replace(new.clone());
        if let Err(error) = self.write_kubelet_kubeconfig() {
            tracing::warn!(%error, "cannot update kubelet.kubeconfig");
        }
        new
    }

    fn write_kubelet_kubeconfig(&self) -> Result<(), Error> {
        let mut user = self.credential.borrow().config.auth_info.clone();
        // The kubelet has another working directory than this process.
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
        let context = Context { cluster: CONTEXT.into(), user: Some(CONTEXT.into()), ..Context::default() };
        let kubeconfig = Kubeconfig {
            api_version: Some("v1".into()),
            kind: Some("Config".into()),
            current_context: Some(CONTEXT.into()),
            clusters: vec![NamedCluster { name: CONTEXT.into(), cluster: Some(cluster), ..Default::default() }],
            contexts: vec![NamedContext { name: CONTEXT.into(), context: Some(context), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo { name: CONTEXT.into(), auth_info: Some(user), ..Default::default() }],
            ..Kubeconfig::default()
        };
        self.state_dir.write(file, &serde_yaml::to_string(&kubeconfig)?)
    }
}
