//! `moorline check`: proves a live cluster end to end, with pods that run the operator's image.
//!
//! Each sampled node gets a pod that answers, and then a pod that probes. The second reports through its termination
//! message, so the check needs no connection to a kubelet, and works for nodes behind NAT.

mod hops;
mod names;
mod pods;
pub mod probe;
mod survey;

use std::{net::SocketAddr, time::Duration};

use hops::{Hop, Step};
use names::Record;
use pods::{Pods, Role, Server};
use survey::Survey;

use crate::{
    k8s::cluster::Cluster,
    util::{
        error::Error,
        finding::{Findings, Level},
        signals::interruption,
    },
};

/// The results of one node's probes must fit into a termination message.
pub const MAX_NODES: u8 = 12;

pub struct Options {
    pub nodes: Vec<String>,
    pub sample: usize,
    pub resolver: Option<SocketAddr>,
    pub timeout: Duration,
}

pub async fn run(cluster: &Cluster, options: &Options, progress: fn(&str)) -> Result<Findings, Error> {
    let survey = Survey::read(cluster, options).await?;
    let pods = Pods::new(cluster, &survey.operator, options.timeout);
    let interrupted = interruption()?;
    let outcome = tokio::select! {
        outcome = prove(&survey, &pods, options, progress) => outcome,
        () = interrupted => Err("interrupted".into()),
    };
    progress("Deleting the check's pods.");
    let cleaned = pods.clean_up().await;
    let findings = outcome?;
    cleaned.map_err(|error| format!("the check's pods and Service could not be deleted: {error}"))?;
    Ok(findings)
}

async fn prove(survey: &Survey, pods: &Pods<'_>, options: &Options, progress: fn(&str)) -> Result<Findings, Error> {
    let mut findings = Findings::default();
    survey.judge_nodes(&mut findings);
    let (builtin, external): (Vec<_>, Vec<_>) =
        names::sample(survey, &mut findings).into_iter().partition(|record| record.is_builtin);
    let (from_pods, from_here) = tokio::join!(
        probe_from_pods(survey, pods, builtin, &mut findings, progress),
        names::resolve_external(&external, options.resolver)
    );
    let outcomes: Vec<_> = from_pods?.into_iter().chain(from_here).collect();
    hops::summarize(survey, &outcomes, &mut findings);
    survey.judge_edge_nodes(&mut findings);
    findings.0.sort_by_key(|finding| finding.subject.parse::<Hop>().ok());
    Ok(findings)
}

/// Each outcome's text is empty if its probe succeeded.
async fn probe_from_pods(
    survey: &Survey,
    pods: &Pods<'_>,
    mut records: Vec<Record>,
    findings: &mut Findings,
    progress: fn(&str),
) -> Result<Vec<(Step, String)>, Error> {
    let nodes: Vec<&str> = survey.sample.iter().map(|node| &*node.name).collect();
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    progress(&format!("Starting a pod on {}.", nodes.join(", ")));
    let service = pods.create_service().await?;
    records.extend(names::publish_own(pods, survey, &service, findings).await?);
    let mut servers = Vec::new();
    for (node, started) in nodes.iter().zip(pods.start_servers(&nodes).await?) {
        match started {
            Ok(addresses) => servers.push(Server { node: (*node).into(), addresses }),
            Err(cause) => findings.add(Level::Failure, Hop::Pod.into(), format!("No pod starts on {node}. {cause}.")),
        }
    }
    if servers.len() == nodes.len() {
        findings.add(Level::Ok, Hop::Pod.into(), format!("A pod starts on {}.", nodes.join(", ")));
    }

    progress("Probing from each of those nodes.");
    let mut jobs: Vec<(&str, Role, Vec<Step>)> = Vec::new();
    for Server { node, .. } in &servers {
        jobs.push((node, Role::Client, hops::from_pod(survey, node, &servers, &service, &records)));
        jobs.extend(hops::of_copy(survey, node, &service).map(|step| (&**node, Role::CopyReader, vec![step])));
    }
    let run = async |(node, role, steps): &(&str, Role, Vec<Step>)| {
        pods.run_probes(node, *role, &Vec::from_iter(steps.iter().map(|step| &step.probe))).await
    };
    let (results, mut outcomes) = (futures::future::try_join_all(jobs.iter().map(run)).await?, Vec::new());
    for ((node, role, steps), result) in jobs.into_iter().zip(results) {
        match result {
            Ok(errors) => outcomes.extend(steps.into_iter().zip(errors)),
            Err(cause) if role == Role::CopyReader && cause.contains("PodSecurity") => {
                let message =
                    format!("The copy on {node} was not read, because Pod Security forbids the pod for that.");
                findings.add(Level::Skipped, Hop::EdgeCopy.into(), message);
            }
            Err(cause) if role == Role::CopyReader => {
                findings.add(
                    Level::Failure,
                    Hop::EdgeCopy.into(),
                    format!("The copy on {node} cannot be read. {cause}."),
                );
            }
            Err(cause) => findings.add(Level::Failure, Hop::Pod.into(), format!("No probe ran on {node}. {cause}.")),
        }
    }
    Ok(outcomes)
}
