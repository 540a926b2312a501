//! The pod network: real agents on lab machines, with pods that the real CNI plugins plug in.

pub mod agent;
mod connected;
mod firewall;
mod flannel;
mod host_errors;
mod migration;
mod nat;
mod offline;
mod peers;
pub mod pod;
mod recovery;
mod repair;
pub mod site;
mod traffic;
mod uplink;
