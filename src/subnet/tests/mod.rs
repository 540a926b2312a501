//! Scenarios that run the planners against an in-memory cluster.

mod allocation;
mod connected;
mod properties;
pub mod world;
