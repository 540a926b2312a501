//! Scenarios on a simulated network. Times are on its clock, so they do not depend on the machine's speed.

mod network;
mod safety;
mod traversal;
