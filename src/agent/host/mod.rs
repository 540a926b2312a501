//! The files and sysctls that the agent keeps on the machine. Each `ensure` returns how many things it had to change.

pub mod cni;
pub mod files;
pub mod subnet_env;
pub mod sysctl;
