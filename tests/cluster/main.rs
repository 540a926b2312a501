//! Tests of the `moorline` binary against a real etcd and kube-apiserver. They need no root.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod compatibility;
mod dns;
mod edge;
mod install;
mod operator;
mod subnet;
