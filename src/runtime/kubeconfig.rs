//! Finds the cluster and the credential for it, as kubectl does.

use std::{io::ErrorKind, path::Path};

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError as ReadError};

use super::error::root_cause;

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("cannot use the kubeconfig {path} ({cause}); mend it, or name another with --kubeconfig")]
    Unusable { path: String, cause: String },
    #[error("found no cluster (no ~/.kube/config); pass --kubeconfig, set KUBECONFIG, or run in a pod")]
    Missing,
    #[error("cannot read this pod's service account ({0}); set automountServiceAccountToken, or pass --kubeconfig")]
    NoToken(String),
}

/// In `path`, else in `KUBECONFIG` or the usual file, else from inside a pod.
pub async fn load(path: Option<&Path>) -> Result<kube::Config, KubeconfigError> {
    let (named, kubeconfig) = match (path, std::env::var("KUBECONFIG")) {
        (Some(path), _) => (path.display().to_string(), Kubeconfig::read_from(path)),
        (None, Ok(paths)) if !paths.is_empty() => (paths.clone(), merged(&paths)),
        (None, _) => match Kubeconfig::read() {
            Err(ReadError::ReadConfig(error, _)) if error.kind() == ErrorKind::NotFound => return in_pod(),
            Err(ReadError::FindPath) => return in_pod(),
            // A container's HOME may be a folder that its user cannot enter.
            Err(ReadError::ReadConfig(..)) if is_in_pod() => return in_pod(),
            read => ("~/.kube/config".into(), read),
        },
    };
    let unusable = |error: ReadError| {
        let cause = match error {
            // The parser's message quotes the lines around the fault, which may hold a key.
            ReadError::Parse(_) => "it is not valid kubeconfig YAML".into(),
            error => root_cause(&error),
        };
        KubeconfigError::Unusable { path: named.clone(), cause }
    };
    kube::Config::from_custom_kubeconfig(kubeconfig.map_err(unusable)?, &KubeConfigOptions::default())
        .await
        .map_err(unusable)
}

/// Files that do not exist are left out, unless none does.
fn merged(paths: &str) -> Result<Kubeconfig, ReadError> {
    let mut present = std::env::split_paths(paths).filter(|path| path.exists()).peekable();
    if present.peek().is_none() {
        return Kubeconfig::read();
    }
    present.try_fold(Kubeconfig::default(), |all, path| all.merge(Kubeconfig::read_from(path)?))
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn in_pod() -> Result<kube::Config, KubeconfigError> {
    kube::Config::incluster().map_err(|error| match is_in_pod() {
        true => KubeconfigError::NoToken(root_cause(&error)),
        false => KubeconfigError::Missing,
    })
}
