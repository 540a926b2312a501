//! The hub's relay, which carries WireGuard packets over TLS between nodes that have no path over UDP.
//!
//! ```text
//! agent ══ client ══▶ replica ══ replica link ══▶ leader ◀══ client ══ agent
//! ```
//!
//! The relay belongs to the pod network. [`client`] runs in each agent and [`server`] in each operator replica. The
//! packets are encrypted from node to node, so the relay sees only who sends how much to whom.

pub mod client;
mod keys;
pub mod outbox;
pub mod protocol;
mod replicas;
pub mod server;
mod switch;
