//! `moorline plan`.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use clap::Args;

use super::{ClusterArgs, Error, Output};
use crate::{
    daemon::{health::Health, metrics::Metrics},
    dns::preview::{Preview, Problem, Snapshot, UnwantedRecords},
    k8s::{
        cache::{self, CacheFactory, Scope},
        error::ApiError,
        kind,
        view::MetadataOnly,
    },
};

#[derive(Args)]
pub struct PlanArgs {
    /// The output format
    #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
    output: Output,
}

pub async fn run(args: PlanArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let (cluster, health) = (cluster.connect().await?, Health::default());
    // This list only checks the user's permissions, so that a tenant gets advice that fits.
    let providers = cache::list::<MetadataOnly, _>(&cluster, &Scope::all(&kind::DNS_PROVIDER).metadata_only()).await;
    if let Err(ApiError::Forbidden(cause)) = providers {
        return Err(format!(
            "permission is missing: {cause}. The plan reads every namespace and the providers' Secrets, so ask a \
             cluster administrator to run it. To see your own names, run `kubectl get dnsbindings -o wide` or \
             `moorline status --tenant NAMESPACE`"
        )
        .into());
    }
    providers?;
    let cache_factory = CacheFactory::new(cluster.clone(), health.clone(), Metrics::default());
    let snapshot = tokio::select! {
        snapshot = Snapshot::take(&cache_factory) => snapshot,
        problem = first_problem(&health) => return Err(problem.into()),
    };
    let preview = snapshot.preview(&cluster, &cache_factory).await;
    let mut out = io::stdout().lock();
    let written = match args.output {
        Output::Text => write_diff(&mut out, &preview),
        Output::Json => writeln!(out, "{}", serde_json::to_string_pretty(&preview)?),
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if preview.providers.iter().any(|provider| provider.error.is_some()) => Ok(ExitCode::FAILURE),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Waits until a watch fails. Watches retry for ever, but a user at a terminal wants the error at once.
async fn first_problem(health: &Health) -> String {
    loop {
        if let Some(problem) = health.first_problem() {
            return problem;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn write_diff(out: &mut impl Write, preview: &Preview) -> io::Result<()> {
    for provider in &preview.providers {
        let summary = match (&provider.error, provider.changes.len()) {
            (Some(error), _) => format!("cannot be read: {error}"),
            (None, 0) => "no changes".into(),
            (None, 1) => "1 name to change".into(),
            (None, count) => format!("{count} names to change"),
        };
        let dry_run = if provider.dry_run { ", dry run" } else { "" };
        writeln!(out, "{} [{}{dry_run}]: {summary}", provider.name, provider.r#type)?;
        if !provider.remark.is_empty() {
            writeln!(out, "  note: {}", provider.remark)?;
        }
        for change in &provider.changes {
            writeln!(out, "  {} {}", change.action.as_str(), change.name)?;
            change.remove.iter().try_for_each(|line| writeln!(out, "    - {line}"))?;
            change.add.iter().try_for_each(|line| writeln!(out, "    + {line}"))?;
        }
        write_problems(out, &provider.problems)?;
        for UnwantedRecords { name, owner, records } in &provider.unwanted {
            writeln!(
                out,
                "  unwanted {name}: it belongs to the owner {owner}, and no binding would keep it up to date"
            )?;
            records.iter().try_for_each(|line| writeln!(out, "    = {line}"))?;
        }
    }
    if !preview.problems.is_empty() {
        writeln!(out, "Names that reach no provider:")?;
    }
    write_problems(out, &preview.problems)
}

fn write_problems(out: &mut impl Write, problems: &[Problem]) -> io::Result<()> {
    problems
        .iter()
        .try_for_each(|Problem { name, reason, message }| writeln!(out, "  skip {name} ({reason}): {message}"))
}
