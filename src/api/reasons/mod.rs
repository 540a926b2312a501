//! The reasons of conditions and Events, as one enum for each resource.
//!
//! A variant's name is the reason's text. That text is released and stored, so a test beside each enum pins it.

pub mod agent;
pub mod config;
pub mod dns;
pub mod edge;
pub mod subnet;
