//! Decisions, as pure functions of plain data.

pub mod entry;
pub mod peer;
pub mod table;
pub mod uplink;
