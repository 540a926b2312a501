//! The pod network: real agents on lab machines, with pods that the real CNI plugins plug in.

pub mod agent;
mod connected;
mod faults;
mod flannel;
mod healing;
mod migration;
mod offline;
mod peers;
pub mod pod;
mod recovery;
mod rules;
mod site;
mod traffic;
mod uplink;
