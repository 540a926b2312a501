//! The hub's TLS configuration. It is rebuilt whenever the hub's CA or the cluster's client CA changes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use super::{
    HubServer, Service,
    tls::{Authority, clients::ClusterClients},
};
use crate::{
    k8s::{cache::Scope, key::ObjectKey, kind},
    settings::{HubUrl, Settings},
    util::error::Error,
    wellknown::hub::{CA_SECRET, HUB_NAME, Trust},
};

/// The annotation on the CA's Secret that tells the other replicas where the leader is.
pub const LEADER_ADDRESS: &str = "moorline.dev/leader-address";

pub struct Identity {
    pub acceptor: TlsAcceptor,
    pub trust: Trust,
    /// Authenticates another replica. It is derived from the CA's private key.
    pub replica_key: Vec<u8>,
    pub leader: Option<HubUrl>,
}

fn pem_field(secret: &Secret, name: &str) -> String {
    let value = secret.data.as_ref().and_then(|data| data.get(name));
    value.map(|value| String::from_utf8_lossy(&value.0).trim().to_owned() + "\n").unwrap_or_default()
}

/// What nodes need to reach the hub. They trust the signing CA, and during a rotation also the CAs in `ca.crt`.
pub fn trust(secret: &Secret, settings: &Settings) -> Trust {
    let urls = settings.edge.hub_urls.iter().filter_map(|url| url.parse::<HubUrl>().ok());
    Trust {
        authorities: pem_field(secret, "tls.crt") + pem_field(secret, "ca.crt").trim_start(),
        urls: urls.map(|url| url.to_string()).collect(),
    }
}

pub fn leader_address(secret: &Secret) -> Option<&str> {
    secret.metadata.annotations.as_ref()?.get(LEADER_ADDRESS).map(String::as_str)
}

impl Identity {
    pub fn new(secret: &Secret, client_authorities: &str, settings: &Settings) -> Result<Self, Error> {
        let clients = ClusterClients::verifier(client_authorities)?;
        let authority = Authority { certificate: pem_field(secret, "tls.crt"), key: pem_field(secret, "tls.key") };
        let mut config = authority.server(vec![HUB_NAME.into()], clients)?;
        config
            .alpn_protocols
            .extend([Service::Relay, Service::EdgeStream].into_iter().filter_map(Service::alpn).map(Vec::from));
        Ok(Self {
            acceptor: Arc::new(config).into(),
            trust: trust(secret, settings),
            replica_key: authority.derive_secret("replica"),
            leader: leader_address(secret).and_then(|address| address.parse().ok()),
        })
    }
}

pub async fn keep_current(hub: &HubServer) {
    hub.wait_until_active().await;
    let operator = &hub.operator;
    let secret_key = operator.cluster.own_key(CA_SECRET);
    let clients_key = ObjectKey::new("kube-system", "extension-apiserver-authentication");
    let secrets = operator.cache_factory.cache::<Secret, _>(Scope::one(&kind::SECRET, &secret_key));
    let clients_scope = Scope::one(&kind::CONFIG_MAP, &clients_key);
    let clients = hub.serves_edge.then(|| operator.cache_factory.cache::<ConfigMap, _>(clients_scope));
    let changed = Arc::new(Notify::new());
    let (for_secrets, for_clients) = (changed.clone(), changed.clone());
    let _on_secret = secrets.subscribe(move |_| for_secrets.notify_one());
    let _on_clients = clients.as_ref().map(|clients| clients.subscribe(move |_| for_clients.notify_one()));
    secrets.synced().await;
    if let Some(clients) = &clients {
        clients.synced().await;
    }
    let (mut settings, mut problem) = (operator.settings.clone(), operator.health.problem());
    loop {
        let data = clients.as_ref().and_then(|clients| clients.get(&clients_key)?.data.clone()).unwrap_or_default();
        let client_authorities = data.get("client-ca-file").map_or("", String::as_str);
        let built = secrets
            .get(&secret_key)
            .map(|secret| Identity::new(&secret, client_authorities, &settings.borrow_and_update()));
        problem.set(match &built {
            Some(Err(error)) => Some(format!(
                "the Secret {secret_key} holds no usable CA ({error}); put a certificate in tls.crt and its PKCS #8 \
                 key in tls.key, or delete the Secret to have a new one made"
            )),
            _ => None,
        });
        // The last good identity stays in use. Subscribers are woken regardless, so a missing Secret is recreated.
        hub.identity.send_modify(|identity| {
            if let Some(Ok(built)) = built {
                *identity = Some(Arc::new(built));
            }
        });
        tokio::select! {
            () = changed.notified() => {}
            Ok(()) = settings.changed() => {}
        }
    }
}
