//! The settings: the operator's flags, overridden field by field by the MoorlineConfig.

pub mod dns_limits;
mod flags;
mod hub_url;
pub mod iface;
mod overlay;
mod resolve;
mod validate;

use std::sync::Arc;

pub use flags::{AgentSettings, NetworkSettings, Settings};
pub use hub_url::HubUrl;
pub use resolve::{HOW_TO_ALLOW_DISRUPTION, Resolved, allows_disruption, resolve};
use tokio::sync::watch;
pub use validate::{is_valid_owner_id, upstream_address};

use crate::k8s::{
    cache::{Cache, CacheFactory, Scope, Subscription},
    key::ObjectKey,
    kind, view,
};

/// On a DnsProvider: the owner ID under which its records were written.
pub const OWNER_ID_ANNOTATION: &str = "moorline.dev/owner-id";

/// The key of the cluster's only MoorlineConfig.
pub fn config_key() -> ObjectKey {
    ObjectKey::global("default")
}

/// Keeps `current` up to date with the MoorlineConfig, on every replica, until it is dropped.
pub struct LiveSettings {
    pub configs: Cache<view::MoorlineConfig>,
    pub current: watch::Receiver<Arc<Settings>>,
    pub flags: Settings,
    _subscription: Subscription,
}

impl LiveSettings {
    /// Returns once the MoorlineConfig has been read, or is known not to exist.
    pub async fn start(cache_factory: &CacheFactory, mut flags: Settings) -> Self {
        let configs = cache_factory
            .cache::<view::MoorlineConfig, _>(Scope::one(&kind::MOORLINE_CONFIG, &config_key()).retaining());
        configs.synced().await;
        if flags.dns.owner_id.is_empty() {
            flags.dns.owner_id = cluster_uid(cache_factory).await;
            flags.dns.owner_id_is_default = true;
        }
        let (sender, current) = watch::channel(Arc::new(flags.clone()));
        let subscription = configs.subscribe({
            let flags = flags.clone();
            move |change| {
                sender.send_if_modified(|current| {
                    let config = change.new.map(|config| &**config);
                    let mut next = resolve(&flags, current, config).settings;
                    // Only the leader can check these two against the Nodes, and it may hold a change back.
                    if let Some(effective) = config.and_then(|config| config.status.effective.as_ref()) {
                        let checked = flags.overlaid(effective).network;
                        (next.network.cluster_cidrs, next.network.backend) = (checked.cluster_cidrs, checked.backend);
                    }
                    let has_changed = next != **current;
                    *current = Arc::new(next);
                    has_changed
                });
            }
        });
        Self { configs, current, flags, _subscription: subscription }
    }

    pub fn resolve(&self, config: &view::MoorlineConfig) -> Resolved {
        resolve(&self.flags, &self.current.borrow(), Some(config))
    }
}

/// The UID of kube-system, which lasts as long as the cluster.
async fn cluster_uid(cache_factory: &CacheFactory) -> String {
    let namespaces =
        cache_factory.cache::<view::MetadataOnly, _>(Scope::one(&kind::NAMESPACE, &ObjectKey::global("kube-system")));
    let (sender, mut uids) = tokio::sync::mpsc::unbounded_channel();
    let _subscription = namespaces.subscribe(move |change| {
        if let Some(namespace) = change.new {
            let _ = sender.send(namespace.metadata.uid.clone());
        }
    });
    uids.recv().await.unwrap_or_default()
}
