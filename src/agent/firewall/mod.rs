//! The rules that masquerade and forward pod traffic. Each `ensure` returns how many things it had to change.

pub mod iptables;
pub mod nftables;
mod program;
pub mod ruleset;
