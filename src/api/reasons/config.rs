//! The reasons of a MoorlineConfig.
