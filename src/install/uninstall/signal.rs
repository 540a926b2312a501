//! How `moorline uninstall` stops the operator from recreating what it deletes.
//!
//! The command annotates the MoorlineConfig, and the leader acknowledges that in the `Ready` condition. Every replica
//! that sees both leaves the leader election. Scaling the Deployment down would not work, because OLM and GitOps tools
//! scale it back up.

use tokio::sync::watch;

use crate::{
    api::reasons::config::ConfigReason,
    controller::conditions::{self, ConditionUpdate, READY},
    k8s::{
        cache::{Cache, Subscription},
        view::MoorlineConfig,
    },
};

pub const ANNOTATION: &str = "moorline.dev/uninstalled";

fn message() -> String {
    format!(
        "`moorline uninstall` has stopped the operator's controllers. Run it again to finish, or restart them with \
         `kubectl annotate moorlineconfig default {ANNOTATION}-`."
    )
}

/// The `Ready` condition that acknowledges the annotation, if the annotation is present.
pub fn acknowledgement(config: &MoorlineConfig) -> Option<ConditionUpdate<ConfigReason>> {
    let is_requested = config.meta.annotations.contains_key(ANNOTATION);
    is_requested.then(|| ConditionUpdate::new_false(ConfigReason::Uninstalled, message()))
}

pub fn is_acknowledged(config: &MoorlineConfig) -> bool {
    config.meta.annotations.contains_key(ANNOTATION)
        && conditions::reason_of(&config.status.conditions, READY) == Some(ConfigReason::Uninstalled)
}

/// Tells a replica whether an uninstall is under way.
pub struct UninstallSignal {
    is_uninstalling: watch::Receiver<bool>,
    _subscription: Subscription,
}

impl UninstallSignal {
    pub fn watch(configs: &Cache<MoorlineConfig>) -> Self {
        let (sender, is_uninstalling) = watch::channel(false);
        let subscription = configs.subscribe(move |change| {
            // The uninstall ends by deleting the MoorlineConfig, so a deletion must not restart the controllers.
            let Some(config) = change.new else { return };
            let is_uninstalling = is_acknowledged(config);
            let was_uninstalling = sender.send_replace(is_uninstalling);
            if is_uninstalling && !was_uninstalling {
                tracing::warn!(reason = <&str>::from(ConfigReason::Uninstalled), "{}", message());
            }
        });
        Self { is_uninstalling, _subscription: subscription }
    }

    /// Waits until an uninstall is under way (`true`), or until none is (`false`).
    pub async fn becomes(&self, expected: bool) {
        let _ = self.is_uninstalling.clone().wait_for(|is_uninstalling| *is_uninstalling == expected).await;
    }
}
