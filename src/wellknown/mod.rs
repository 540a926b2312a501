//! Names and formats that several components must agree on. All of them are released, and must not change.

pub mod agent_report;
pub mod claim;
pub mod flannel;
pub mod hub;

/// The Service in front of the built-in DNS server.
pub const DNS_SERVICE: &str = "moorline-dns";
