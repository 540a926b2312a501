//! Tests that need root: nodes are network namespaces, some with a real kubelet.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod autonomy;
mod chaos;
mod delegation;
mod install;
mod lab;
mod network;
mod sites;
mod upgrade;
mod wireguard;
mod worker;
