//! Moorline's own installation: the MoorlineConfig and the objects that it owns, the manifests, and the commands that
//! install and uninstall.

mod bulk;
mod controllers;
pub mod finalizers;
pub mod installer;
pub mod manifests;
mod missing_config;
mod owned;
pub mod pod;
mod rbac;
mod repeated_error;
mod settings_check;
pub mod uninstall;

pub use controllers::run;
pub use uninstall::signal::UninstallSignal;

pub const NAMESPACE: &str = "moorline-system";
/// The name of the operator's Deployment and service account.
pub const OPERATOR: &str = "moorline-operator";
/// The name of the agents' DaemonSet, service account and admission policy.
const AGENT: &str = "moorline-agent";
const HUB_SERVICE: &str = "moorline-hub";

/// The components that `--controllers` enables.
#[derive(Clone, Copy)]
pub struct EnabledComponents {
    pub subnets: bool,
    /// `None` if DNS is disabled.
    pub dns_port: Option<u16>,
    pub edge: bool,
    pub hub_port: u16,
}

impl EnabledComponents {
    /// The pod network's relay needs the hub even without the edge component.
    fn runs_hub(self, settings: &crate::settings::Settings) -> bool {
        self.edge || (self.subnets && settings.uses_hub_relay())
    }
}
