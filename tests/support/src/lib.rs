//! A real control plane on loopback, and the processes around it. The tests, the benchmarks and the demo share it.

pub mod api_proxy;
pub mod authority;
pub mod cluster;
pub mod control_plane;
pub mod crowd;
pub mod dns;
pub mod edge;
pub mod link;
pub mod operator;
pub mod ports;
pub mod process;
pub mod programs;
pub mod proxy;
pub mod recording;
pub mod servers;
pub mod tunnel;
pub mod wait;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// Runs the few asynchronous parts, so that tests can be plain sequences of steps.
pub static TOKIO: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

pub fn project_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(relative)
}
