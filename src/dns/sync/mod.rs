//! Brings the external providers in line with the model.

mod backlog;
pub mod publisher;
pub mod tracker;
