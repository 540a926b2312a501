//! The MoorlineConfig loop, and the manifests that install Moorline.

mod config_loop;
pub mod manifests;
mod rbac;

pub use config_loop::run;

pub const NAMESPACE: &str = "moorline-system";
