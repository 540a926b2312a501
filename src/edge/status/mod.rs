//! What the controllers remember about edge nodes, and how they turn that into a Node's condition.

pub mod connectivity;
pub mod history;
pub mod node_condition;
pub mod outages;
