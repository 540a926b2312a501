//! `moorline agent`.

use std::process::ExitCode;

use clap::Args;

use super::{ClusterArgs, Error};

#[derive(Args)]
pub struct AgentArgs {}

pub async fn run(_args: AgentArgs, _cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    Err("this command is not built yet".into())
}
