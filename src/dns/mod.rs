//! The DNS component: publishes DnsBindings through the built-in server and through external providers.
//!
//! ```text
//!                        ┌─▶ server                                          on every replica
//! caches ─▶ inputs ─▶ model
//!    ▲                   └─▶ sync::tracker ◀─▶ sync::publisher ─▶ providers  on the leader
//!    │                             │
//!    └─────── controllers ◀────────┘
//!                  ▲
//!               sources ◀── Services, Ingresses, routes, DNSEndpoints, Pods and Nodes
//! ```
//!
//! When a Node changes, [`inputs`] collects the change and the [`model`] recomputes the names that use the node. The
//! built-in [`server`] answers with the new records at once. On the leader, [`sync`] sends them to the external
//! [`providers`], and the [`controllers`] report the result in each status.

mod address;
mod budget;
mod context;
mod controllers;
pub mod corefile;
mod endpoint;
mod hash;
mod inputs;
mod leftovers;
mod metrics;
pub mod model;
pub mod name;
mod owner_id;
pub mod preview;
pub mod providers;
pub mod records;
pub mod server;
pub mod sources;
mod sync;
mod tcp;
#[cfg(test)]
mod testing;
mod updater;
mod views;

use std::sync::Arc;

use context::Context;
use inputs::InputCollector;
pub use server::Listeners;
use server::Server;
use updater::ModelUpdater;

use crate::{daemon::health::ReadinessCheck, operator::Operator};

/// Runs the component until the future is dropped.
pub async fn run(operator: Operator, ready: ReadinessCheck, listeners: Listeners) {
    let server = Arc::new(Server::new(&operator.metrics));
    // The server starts before the caches have synced, so that clients get an error rather than a timeout.
    tokio::select! {
        () = server.run(listeners) => {}
        () = run_model_and_controllers(operator, ready, server.clone()) => {}
    }
}

async fn run_model_and_controllers(operator: Operator, ready: ReadinessCheck, server: Arc<Server>) {
    let collector = InputCollector::start(&operator.cache_factory, operator.settings.clone(), true).await;
    let context = Arc::new(Context::new(operator, &collector, server));
    let updater = ModelUpdater::start(&context, collector).await;
    ready.mark_ready();
    tokio::select! {
        () = updater.run() => {}
        () = context.operator.while_leader(|writer| controllers::run(&context, writer)) => {}
    }
}
