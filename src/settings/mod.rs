//! The operator's flags, with the MoorlineConfig laid over them.

pub mod dns_limits;
mod flags;
mod hub_url;
pub mod iface;
mod overlay;
mod resolve;

use std::sync::Arc;

pub use flags::{AgentSettings, NetworkSettings, Settings};
pub use hub_url::HubUrl;
pub use resolve::is_valid_owner_id;
use resolve::resolve;
use tokio::sync::watch;

use crate::{
    controller::conditions::ConditionUpdate,
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription},
        key::ObjectKey,
        kind, view,
    },
};

/// On a DnsProvider: the owner ID under which its records were written.
pub const OWNER_ID_ANNOTATION: &str = "moorline.dev/owner-id";

pub fn config_key() -> ObjectKey {
    ObjectKey::global("default")
}

/// The settings in force, kept current for as long as this lives.
pub struct LiveSettings {
    pub configs: Cache<view::MoorlineConfig>,
    pub current: watch::Receiver<Arc<Settings>>,
    pub flags: Settings,
    _subscription: Subscription,
}

impl LiveSettings {
    /// Returns once the MoorlineConfig has been read, or is known not to exist.
    pub async fn start(cache_factory: &CacheFactory, mut flags: Settings) -> Self {
        let configs =
            cache_factory.cache::<view::MoorlineConfig>(Scope::one(&kind::MOORLINE_CONFIG, &config_key()).retaining());
        configs.synced().await;
        if flags.dns.owner_id.is_empty() {
            flags.dns.owner_id = cluster_uid(cache_factory).await;
            flags.dns.owner_id_is_default = true;
        }
        let (sender, current) = watch::channel(Arc::new(flags.clone()));
        let subscription = configs.subscribe({
            let flags = flags.clone();
            move |change| {
                sender.send_if_modified(|settings| {
                    let (mut resolved, _) = resolve(&flags, settings, change.new.map(|config| &**config));
                    // A mistyped range would cut off every node, so it counts only once the leader has checked it.
                    if let Some(checked) = change.new.and_then(|config| config.status.effective.as_ref()) {
                        resolved.network.cluster_cidrs = flags.overlaid(checked).network.cluster_cidrs;
                    }
                    std::mem::replace(settings, Arc::new(resolved)) != *settings
                });
            }
        });
        Self { configs, current, flags, _subscription: subscription }
    }

    /// The settings that follow from `config`, and its `Ready` condition.
    pub fn judge(&self, config: &view::MoorlineConfig) -> (Settings, ConditionUpdate) {
        resolve(&self.flags, &self.current.borrow(), Some(config))
    }
}

/// The UID of kube-system, which lasts as long as the cluster.
async fn cluster_uid(cache_factory: &CacheFactory) -> String {
    let namespaces = cache_factory.cache::<view::Bare>(Scope::one(&kind::NAMESPACE, &ObjectKey::global("kube-system")));
    let (sender, mut uids) = tokio::sync::mpsc::unbounded_channel();
    let _subscription = namespaces.subscribe(move |change| {
        if let Some(namespace) = change.new {
            let _ = sender.send(namespace.metadata.uid.clone());
        }
    });
    uids.recv().await.unwrap_or_default()
}
