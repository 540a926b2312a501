//! `moorline edge`.

use std::process::ExitCode;

use clap::Args;

use super::{ClusterArgs, Error};

#[derive(Args)]
pub struct EdgeArgs {}

pub async fn run(_args: EdgeArgs, _cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    Err("this command is not built yet".into())
}
