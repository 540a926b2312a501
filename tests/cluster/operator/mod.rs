//! What holds for every controller.

mod kubeconfig;
mod metrics;
mod proxies;
mod recovery;
mod resources;
mod rest;
mod schemas;
mod settings;
mod startup;
