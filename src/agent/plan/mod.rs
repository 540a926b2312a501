//! Decisions, as pure functions of plain data.

pub mod entry;
pub mod interfaces;
pub mod peer;
pub mod sample;
pub mod selection;
pub mod table;
pub mod uplink;
