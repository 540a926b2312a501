//! `moorline edge` as a process.
