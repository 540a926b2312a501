//! The controllers that every operator runs, whichever components are enabled.

pub mod moorline_config;
