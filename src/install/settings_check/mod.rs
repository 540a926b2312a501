//! Checks the settings against the cluster's Nodes and SubnetPools, which the schema cannot see.

mod clear_text;
mod facts;
mod no_effect;
mod outage;
#[cfg(test)]
mod tests;

pub use clear_text::{may_change_encryption, prevent_clear_text};
pub use facts::{ClusterFacts, FactSource};
pub use no_effect::find_ineffective;
pub use outage::{depends_on_nodes, prevent_outage};
