//! Finds the cluster and the credential for it, as kubectl does.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use http::Uri;
use kube::config::{AuthInfo, Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError as ReadError};
use serde::Deserialize;

use crate::util::error::root_cause;

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("cannot use the kubeconfig {path} ({cause}); fix it, or name another with --kubeconfig")]
    Unusable { path: String, cause: String },
    #[error("found no cluster (no ~/.kube/config); pass --kubeconfig, set KUBECONFIG, or run in a pod")]
    Missing,
    #[error("the kubeconfig has no context named {0:?}; `kubectl config get-contexts` lists them")]
    NoContext(String),
    #[error("cannot read this pod's service account ({0}); set automountServiceAccountToken, or pass --kubeconfig")]
    NoToken(String),
}

/// The secrets that are written in a kubeconfig itself. kube reveals them only by serializing them.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct InlineSecrets {
    pub token: Option<String>,
    pub client_key_data: Option<String>,
}

impl InlineSecrets {
    pub fn of(user: &AuthInfo) -> Self {
        serde_json::to_vec(user).and_then(|json| serde_json::from_slice(&json)).unwrap_or_default()
    }
}

/// Tries `path`, then `KUBECONFIG`, then `~/.kube/config`, and then the service account of the pod.
pub async fn load(path: Option<&Path>) -> Result<kube::Config, KubeconfigError> {
    load_context(path, None).await
}

/// Like [`load`], with `context` in place of the kubeconfig's current context.
pub async fn load_context(path: Option<&Path>, context: Option<&str>) -> Result<kube::Config, KubeconfigError> {
    // A pod's service account has no contexts, and is not the cluster that was asked for.
    let in_pod = || if context.is_some() { Err(KubeconfigError::Missing) } else { in_pod() };
    let (named, kubeconfig) = match (path, std::env::var("KUBECONFIG")) {
        (Some(path), _) => (path.display().to_string(), read(path)),
        (None, Ok(paths)) if !paths.is_empty() => (paths.clone(), merged(&paths)),
        (None, _) => match std::env::home_dir().map(|home| read(&home.join(".kube/config"))) {
            None => return in_pod(),
            Some(Err(ReadError::ReadConfig(error, _))) if error.kind() == ErrorKind::NotFound => return in_pod(),
            // A container's HOME may be a folder that its user cannot enter.
            Some(Err(ReadError::ReadConfig(..))) if is_in_pod() => return in_pod(),
            Some(read) => ("~/.kube/config".into(), read),
        },
    };
    if let (Ok(kubeconfig), Some(context)) = (&kubeconfig, context)
        && kubeconfig.contexts.iter().all(|known| known.name != context)
    {
        return Err(KubeconfigError::NoContext(context.into()));
    }
    let config = async {
        let mut kubeconfig = kubeconfig?;
        kubeconfig.current_context = context.map(String::from).or(kubeconfig.current_context);
        select_context(kubeconfig).await
    };
    config.await.map_err(|error| KubeconfigError::Unusable { path: named, cause: explain(&error) })
}

fn explain(error: &ReadError) -> String {
    match error {
        // The parser's message quotes the lines around the error, which may hold a key.
        ReadError::Parse(error) => match error.location() {
            Some(place) => format!("it is not valid kubeconfig YAML at line {}", place.line()),
            None => "it is not valid kubeconfig YAML".into(),
        },
        ReadError::CurrentContextNotSet => "it has no current-context; `kubectl config use-context` sets one".into(),
        ReadError::LoadContext(name) => format!("its current-context is {name:?}, but it has no such context"),
        ReadError::LoadClusterOfContext(name) => format!("its context names the cluster {name:?}, which it lacks"),
        ReadError::ParseClusterUrl(_) => "its server is not a URL".into(),
        ReadError::ParseProxyUrl(_) => "its proxy-url is not a URL".into(),
        ReadError::LoadCertificateAuthority(_) | ReadError::ParseCertificates(_) => {
            format!("its certificate-authority cannot be read: {}", root_cause(error))
        }
        error => root_cause(error),
    }
}

/// Files that do not exist are skipped. If no file exists, the first gives the error.
fn merged(paths: &str) -> Result<Kubeconfig, ReadError> {
    let mut files: Vec<PathBuf> = std::env::split_paths(paths).collect();
    if files.iter().any(|file| file.exists()) {
        files.retain(|file| file.exists());
    }
    files.iter().try_fold(Kubeconfig::default(), |all, file| all.merge(read(file)?))
}

/// kube takes every field literally, where kubectl is lenient. This brings a file to the form that kube understands.
fn read(file: &Path) -> Result<Kubeconfig, ReadError> {
    let mut kubeconfig = Kubeconfig::read_from(file)?;
    drop_empty([&mut kubeconfig.current_context, &mut kubeconfig.kind, &mut kubeconfig.api_version]);
    kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()).for_each(normalize_cluster);
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        normalize_user(user);
    }
    Ok(kubeconfig)
}

/// To kubectl an empty value is an absent one.
fn drop_empty<const N: usize>(fields: [&mut Option<String>; N]) {
    for field in fields {
        field.take_if(|value| value.trim().is_empty());
    }
}

/// kube has already joined an empty path to the kubeconfig's folder.
fn drop_empty_paths<const N: usize>(fields: [&mut Option<String>; N]) {
    for field in fields {
        field.take_if(|path| path.is_empty() || path.ends_with('/'));
    }
}

fn normalize_cluster(cluster: &mut Cluster) {
    drop_empty_paths([&mut cluster.certificate_authority]);
    drop_empty([&mut cluster.certificate_authority_data, &mut cluster.tls_server_name, &mut cluster.proxy_url]);
    if let Some(wrapped) = &mut cluster.certificate_authority_data {
        wrapped.retain(|character| !character.is_whitespace());
    }
    let has_tls_settings = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true);
    if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
        server.insert_str(0, if has_tls_settings { "https://" } else { "http://" });
    }
}

fn normalize_user(user: &mut AuthInfo) {
    drop_empty_paths([&mut user.client_certificate, &mut user.client_key, &mut user.token_file]);
    drop_empty([
        &mut user.client_certificate_data,
        &mut user.username,
        &mut user.impersonate,
        &mut user.impersonate_uid,
    ]);
    let InlineSecrets { token, client_key_data } = InlineSecrets::of(user);
    let trimmed = |secret: Option<String>| Some(secret?.trim().to_owned()).filter(|secret| !secret.is_empty());
    user.token = trimmed(token).map(Into::into);
    user.client_key_data = trimmed(client_key_data).map(Into::into);
    // The file is the one that is kept up to date.
    if user.token_file.as_ref().is_some_and(|file| Path::new(file).exists()) {
        user.token = None;
    }
}

/// The result's `proxy_url` is the kubeconfig's own. kube would put `HTTPS_PROXY` there, whatever `NO_PROXY` says.
async fn select_context(mut kubeconfig: Kubeconfig) -> Result<kube::Config, ReadError> {
    const NONE: &str = "http://no-proxy-url.invalid/";
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.proxy_url.get_or_insert_with(|| NONE.into());
    }
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.proxy_url.take_if(|url| *url == Uri::from_static(NONE));
    if let Some(for_plugin) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        for_plugin.proxy_url.take_if(|url| url == NONE);
    }
    Ok(config)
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
