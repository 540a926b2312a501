//! How `moorline uninstall` stops every replica from putting back what it removes.
//!
//! It annotates the MoorlineConfig, the leader confirms that in `Ready`, and on seeing both no
//! replica leads. Scaling the Deployment would not do, since OLM and GitOps tools scale it back.

use tokio::sync::watch;

use crate::{
    controller::{
        conditions,
        conditions::{ConditionUpdate, READY},
    },
    k8s::{
        cache::{Cache, Subscription},
        view::MoorlineConfig,
    },
};

pub const ANNOTATION: &str = "moorline.dev/uninstalled";
const REASON: &str = "Uninstalled";

pub fn verdict(config: &MoorlineConfig) -> Option<ConditionUpdate> {
    let message = format!(
        "`moorline uninstall` has stopped the operator's loops. Run it again to finish, or start them again with \
         `kubectl annotate moorlineconfig default {ANNOTATION}-`."
    );
    config.meta.annotations.contains_key(ANNOTATION).then(|| ConditionUpdate::new_false(REASON, message))
}

pub fn is_confirmed(config: &MoorlineConfig) -> bool {
    verdict(config).is_some()
        && conditions::find(&config.status.conditions, READY).is_some_and(|ready| ready.reason == REASON)
}

pub struct StandingDown {
    state: watch::Receiver<bool>,
    _subscription: Subscription,
}

impl StandingDown {
    /// Deleting the MoorlineConfig changes nothing, since that is the next step of an uninstall.
    pub fn follow(configs: &Cache<MoorlineConfig>) -> Self {
        let (sender, state) = watch::channel(false);
        let subscription = configs.subscribe(move |change| {
            if let Some(config) = change.new {
                let is_down = is_confirmed(config);
                if !sender.send_replace(is_down)
                    && let Some(verdict) = verdict(config).filter(|_| is_down)
                {
                    tracing::warn!("{}", verdict.message);
                }
            }
        });
        Self { state, _subscription: subscription }
    }

    pub async fn becomes(&self, wanted: bool) {
        let _ = self.state.clone().wait_for(|state| *state == wanted).await;
    }
}
