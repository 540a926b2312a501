//! `moorline plan`.

use std::process::ExitCode;

use clap::Args;

use super::{ClusterArgs, Error};

#[derive(Args)]
pub struct PlanArgs {}

pub async fn run(_args: PlanArgs, _cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    Err("this command is not built yet".into())
}
