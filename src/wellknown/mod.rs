//! Names and formats that several components must agree on. All of them are released, and must not change.

pub mod agent_report;
pub mod claim;
pub mod flannel;
pub mod hub;
