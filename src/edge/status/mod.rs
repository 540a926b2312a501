//! What the controllers of EdgeSyncs and Nodes build their statuses from.

pub mod node_condition;
pub mod outages;
