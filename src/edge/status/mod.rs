//! What the controllers remember about edge nodes between reconciles, and the metrics that show it.

pub mod connectivity;
pub mod history;
pub mod node_counts;
pub mod outages;
