//! What holds for every loop.

mod kubeconfig;
mod proxies;
mod recovery;
mod resources;
mod rest;
mod schemas;
mod settings;
mod startup;
