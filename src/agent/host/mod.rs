//! What the agent keeps on the machine besides routes. Each `ensure` returns how many things it had to change.

pub mod atomic;
pub mod cni;
pub mod iptables;
pub mod nftables;
mod program;
pub mod ruleset;
pub mod subnet_env;
pub mod sysctl;
