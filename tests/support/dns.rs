//! Asks DNS servers.
