//! The agent's two controllers. [`node`] talks to the API server, and [`host`] changes the machine.

pub mod channels;
pub mod host;
pub mod node;
