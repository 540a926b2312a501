//! Brings the external providers in line with the model. It runs only on the leader.
//!
//! The [`tracker`] knows which names each provider has yet to accept, and does no I/O. One [`publisher`] task for
//! each provider takes names from the tracker, sends them, and reports the results back. The controllers build each
//! status from the tracker.

mod backlog;
pub mod provider_state;
pub mod publisher;
pub mod tracker;
