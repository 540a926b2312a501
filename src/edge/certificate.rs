//! Gets a new client certificate for a node, and installs it where the kubelet's own rotation would.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::{
    ByteString,
    api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::Timestamp,
};
use rcgen::{CertificateParams, DistinguishedName, DnType};
use rustls::pki_types::PrivateKeyDer;
use tokio::time::Instant;

use crate::{
    hub::tls,
    k8s::{cluster::Cluster, error::ApiError, key::ObjectKey, kind::Kind, request::ApiRequest},
    util::{error::Error, files, tls::client_identity},
};

static SIGNING_REQUEST: Kind =
    Kind::new("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests");
/// As long as the kubelet waits. In some clusters a person approves the request.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(15);

/// The file that holds both the certificate and its key. Only such a pair can be replaced atomically.
pub fn file_of(config: &kube::Config) -> Result<PathBuf, Error> {
    let user = &config.auth_info;
    match &user.client_certificate {
        Some(file) if user.client_key.as_ref() == Some(file) && user.client_certificate_data.is_none() => {
            Ok(file.into())
        }
        _ => {
            Err("the kubeconfig does not name one file for both the certificate and its key; point client-certificate \
                  and client-key at /var/lib/kubelet/pki/kubelet-client-current.pem"
                .into())
        }
    }
}

/// Asks the cluster to sign a new key for the node. `on_pending` gets the name of a request that awaits approval.
pub async fn renew(cluster: &Cluster, node: &str, file: &Path, mut on_pending: impl FnMut(&str)) -> Result<(), Error> {
    let (key, mut params) = (tls::new_key()?, CertificateParams::default());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let request = CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some("csr-".into()), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(params.serialize_request(&key)?.pem()?.into()),
            signer_name: "kubernetes.io/kube-apiserver-client-kubelet".into(),
            usages: Some(vec!["digital signature".into(), "client auth".into()]),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    };
    let created = cluster.call(ApiRequest::create(&SIGNING_REQUEST, None, &request)?).await?;
    let name = serde_json::from_str::<CertificateSigningRequest>(&created)?.metadata.name.unwrap_or_default();
    let certificate = wait_for_certificate(cluster, &name, &mut on_pending).await?;

    let chain = tls::certificates(&certificate);
    if chain.first().and_then(tls::node_in).is_none_or(|(certified, _)| certified != node) {
        return Err(format!("the signer answered {name} with a certificate that is not this node's").into());
    }
    client_identity(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    let pem = [certificate.trim_ascii_end(), b"\n", key.serialize_pem().as_bytes()].concat();
    Ok(install(file, &pem).map_err(|error| format!("cannot replace {} ({error})", file.display()))?)
}

async fn wait_for_certificate(
    cluster: &Cluster,
    name: &str,
    on_pending: &mut impl FnMut(&str),
) -> Result<Vec<u8>, Error> {
    let (started, key) = (Instant::now(), ObjectKey::global(name));
    while started.elapsed() < APPROVAL_TIMEOUT {
        let pause = started.elapsed().clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        if pause == MAX_POLL_INTERVAL {
            on_pending(name);
        }
        tokio::time::sleep(pause).await;
        let status = match cluster.get::<CertificateSigningRequest>(&SIGNING_REQUEST, &key).await {
            Ok(request) => request.ok_or_else(|| format!("the request {name} was deleted"))?.status.unwrap_or_default(),
            Err(ApiError::Throttled { .. }) => continue,
            Err(error) => return Err(error.into()),
        };
        if let Some(end) = status.conditions.iter().flatten().find(|each| ["Denied", "Failed"].contains(&&*each.type_))
        {
            return Err(format!("the request {name} is {}; see `kubectl describe csr {name}`", end.type_).into());
        }
        if let Some(ByteString(certificate)) = status.certificate.filter(|certificate| !certificate.0.is_empty()) {
            return Ok(certificate);
        }
    }
    Err(format!("nobody approved and signed the request {name}; see `kubectl get csr`").into())
}

/// Keeps the kubelet's layout, a dated file and a link to it. The kubelet's own rotation refuses any other.
fn install(file: &Path, pem: &[u8]) -> std::io::Result<()> {
    let folder = files::folder_of(file);
    let write = |path: &Path| files::replace(path, files::PRIVATE, |out| out.write_all(pem));
    if !file.is_symlink() {
        return write(file).and_then(|()| files::sync_folder(folder));
    }
    let dated = format!("kubelet-client-{}.pem", Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
    let link = folder.join("kubelet-client-updated.pem");
    write(&folder.join(&dated))?;
    files::sync_folder(folder)?;
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(dated, &link)?;
    fs::rename(link, file)?;
    files::sync_folder(folder)
}
