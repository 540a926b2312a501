//! `moorline install`: reads the cluster, decides what to apply, applies it, and waits.
//!
//! ```text
//! survey ──▶ preflight ──▶ findings
//!    └─────▶ objects, deployment, edge_add_ons ──▶ manifests ──▶ apply ──▶ wait
//! ```

mod deployment;
mod edge_add_ons;
pub(super) mod kube_proxy;
mod objects;
mod preflight;
mod rights;
mod survey;
mod wait;

use std::time::Duration;

use ipnet::IpNet;
use kube::api::Patch;
use objects::Manifest;
pub(super) use objects::{INSTALLED_LABEL, installed_kinds};
use survey::Survey;
pub use wait::wait_until_ready;

use crate::{
    k8s::{cluster::Cluster, error::ApiError, kind, request::ApiRequest},
    util::finding::{Findings, Level},
};

/// A new CRD is served within a moment.
const CRD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Options {
    pub namespace: String,
    pub image: String,
    pub network: bool,
    pub ignore_other_network: bool,
    pub pod_cidrs: Vec<IpNet>,
    pub edge: bool,
    pub image_pull_secrets: Vec<String>,
    pub operator_flags: Vec<String>,
    pub dry_run: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("cannot write a manifest: {0}")]
    Yaml(#[from] serde_yaml::Error),
    #[error("cannot write a manifest: {0}")]
    Json(#[from] serde_json::Error),
    #[error("this user may not {0}; install as a cluster administrator")]
    MissingRights(String),
    #[error("cannot apply the {object}: {source}. It is safe to run this again")]
    NotApplied { object: String, source: ApiError },
    #[error("{0} Moorline is applied, but not ready. Fix that, and run this again")]
    NotReady(String),
}

pub struct Plan {
    pub findings: Findings,
    manifests: Vec<Manifest>,
    /// Keeps the cluster's own kube-proxy off the edge nodes.
    kube_proxy_patch: Option<kube_proxy::KubeProxyPatch>,
}

impl Plan {
    pub fn without_cluster(options: &Options) -> Result<Self, Error> {
        let manifests = objects::all(&Survey::default(), options)?;
        Ok(Self { findings: Findings::default(), manifests, kube_proxy_patch: None })
    }

    pub fn yaml(&self) -> Result<String, Error> {
        let mut yaml = String::new();
        if let Some(patch) = &self.kube_proxy_patch {
            let patch = serde_json::to_string(patch)?;
            yaml += &format!(
                "# Also keep the cluster's own kube-proxy off the edge nodes, with this merge patch:\n# {patch}\n"
            );
        }
        for manifest in &self.manifests {
            yaml += &format!("---\n{}", serde_yaml::to_string(&manifest.object)?);
        }
        Ok(yaml)
    }
}

/// Changes nothing.
pub async fn prepare(cluster: &Cluster, options: &Options) -> Result<Plan, Error> {
    let version = survey::version(cluster).await?;
    if !options.dry_run {
        rights::check(cluster, &objects::all(&Survey::default(), options)?).await?;
    }
    let survey = Survey::read(cluster).await?;
    let mut findings = preflight::judge(&version, &survey, options);
    let mut manifests = objects::all(&survey, options)?;
    let mut kube_proxy_patch = None;
    if options.edge && findings.first_failure().is_none() {
        match edge_add_ons::Source::read(cluster, &version.git_version).await?.derive(&survey, options, &mut findings) {
            Ok((add_ons, patch)) => {
                manifests.extend(add_ons);
                kube_proxy_patch = patch;
            }
            Err(error) => findings.add(Level::Failure, "edge", format!("{error}.")),
        }
    }
    // What a GitOps tool applies is not for `moorline uninstall` to delete.
    if !options.dry_run {
        manifests.iter_mut().for_each(Manifest::mark_as_installed);
    }
    Ok(Plan { findings, manifests, kube_proxy_patch })
}

pub async fn apply(cluster: &Cluster, plan: &Plan, progress: fn(&str)) -> Result<(), Error> {
    for group in plan.manifests.chunk_by(|one, next| one.group == next.group) {
        progress(&format!("Applying {}.", group[0].group));
        for manifest in group {
            let object = format!("{} {}", manifest.kind.name, manifest.key);
            apply_one(cluster, manifest).await.map_err(|source| Error::NotApplied { object, source })?;
        }
    }
    if let Some(patch) = &plan.kube_proxy_patch {
        progress("Keeping the cluster's own kube-proxy off the edge nodes.");
        cluster.call(ApiRequest::patch(&kind::DAEMON_SET, &kube_proxy::key(), &Patch::Merge(patch))?).await?;
    }
    Ok(())
}

async fn apply_one(cluster: &Cluster, Manifest { kind, key, object, .. }: &Manifest) -> Result<(), ApiError> {
    let started = tokio::time::Instant::now();
    loop {
        match cluster.call(ApiRequest::patch(kind, key, &Patch::Apply(object))?).await {
            Err(ApiError::CrdsMissing) if started.elapsed() < CRD_TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            outcome => return outcome.map(drop),
        }
    }
}
