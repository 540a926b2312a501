//! `moorline edge renew`: gets a new certificate with a bootstrap token, after an outage that outlasted the old one.

use std::path::Path;

use kube::config::AuthInfo;

use super::{daemon_unit, upstream_kubeconfig};
use crate::{
    edge::{certificate, credential::Credential},
    k8s::{cluster::Cluster, error::ApiError},
    util::error::Error,
};

pub async fn run(kubeconfig: Option<&Path>, token: &str, say: fn(&str)) -> Result<(), Error> {
    if token.is_empty() {
        return Err("no token was given; make one with `kubeadm token create`".into());
    }
    // This command also serves a node without systemd.
    let daemon_flags = daemon_unit().map(|unit| unit.command_line()).unwrap_or_default();
    let credential = Credential::load(Some(&upstream_kubeconfig(kubeconfig, None, &daemon_flags)?)).await?;
    let (node, _) = credential.certified_node().ok_or("the node has no certificate to renew; it uses a token")?;
    let file = certificate::file_of(&credential.config)?;
    let mut config = credential.config;
    config.auth_info = AuthInfo { token: Some(token.to_owned().into()), ..AuthInfo::default() };

    let mut has_asked = false;
    let on_pending = |name: &str| {
        if !std::mem::replace(&mut has_asked, true) {
            say(&format!("Waiting for someone to run `kubectl certificate approve {name}`."));
        }
    };
    let renewed = certificate::renew(&Cluster::new(config, "")?.retrying(), &node, &file, on_pending).await;
    renewed.map_err(|error| match error.downcast_ref() {
        Some(ApiError::Unauthorized | ApiError::Forbidden(_)) => {
            "the cluster does not accept this token for a node; make a new one with `kubeadm token create`".into()
        }
        _ => error,
    })?;
    say(&format!("The node {node} has a new certificate in {}. The daemon uses it within seconds.", file.display()));
    Ok(())
}
