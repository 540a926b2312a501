//! Moorline gives each node of a Kubernetes cluster a pod subnet, DNS names that follow its health,
//! and a local copy of what it needs to run with its uplink down.
//!
//! The library offers the resource types, in [`api`]. All else belongs to the `moorline` binary.

pub mod api;

mod agent;
mod check;
mod cli;
mod controller;
mod daemon;
mod dns;
mod edge;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod hub;
mod install;
mod k8s;
mod operator;
mod relay;
mod settings;
mod subnet;
mod util;
mod wellknown;

#[doc(hidden)]
pub use cli::main;
