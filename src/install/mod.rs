//! Moorline's own place in the cluster: the MoorlineConfig loop with the objects that it owns,
//! the manifests that install it, and its removal.

mod owned;
mod controllers;
pub mod finalizers;
pub mod manifests;
mod pod;
mod rbac;
mod settings_check;
pub mod uninstall;

pub use controllers::moorline_config::{Serves, run};
pub use uninstall::signal::StandingDown;

pub const NAMESPACE: &str = "moorline-system";
/// The name of the Deployment and of its service account.
const OPERATOR: &str = "moorline-operator";
/// The name of the DaemonSet, of its service account and of its admission policy.
const AGENT: &str = "moorline-agent";
const DNS_SERVICE: &str = "moorline-dns";
const HUB_SERVICE: &str = "moorline-hub";
