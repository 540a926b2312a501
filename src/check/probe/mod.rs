//! What the check's pods do.

pub mod dns;
pub mod echo;

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::{
    k8s::{cluster::Cluster, kind, kubeconfig},
    util::{error::Error, text::clipped},
};

pub const READER_KUBECONFIG: &str = "/var/lib/moorline/edge/reader.kubeconfig";
/// A probe is repeated for this long, because kube-proxy and the agents take a moment to learn of a new pod.
pub const PATIENCE: Duration = Duration::from_secs(15);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// The kubelet keeps 4,096 bytes of a termination message. This leaves room for JSON's punctuation and escapes.
const MESSAGE_BYTES: usize = 3400;

/// The command and the image may be of different releases, so variants and fields may only be added.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Probe {
    /// Over TCP. With `node`, the pod on that node must be the one that answers.
    Connect {
        address: SocketAddr,
        node: Option<String>,
    },
    FullMtu {
        address: SocketAddr,
    },
    /// Through the pod's own resolver.
    LookUp {
        name: String,
    },
    Resolve {
        server: SocketAddr,
        name: String,
        type_: String,
        values: Vec<String>,
    },
    ReadCopy {
        path: String,
    },
}

impl Probe {
    pub async fn run(&self) -> Result<(), String> {
        let (deadline, mut first_mtu) = (Instant::now() + PATIENCE, None);
        loop {
            match self.attempt(&mut first_mtu).await {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(300)).await,
                outcome => return outcome.map_err(|error| error.to_string()),
            }
        }
    }

    async fn attempt(&self, first_mtu: &mut Option<usize>) -> Result<(), Error> {
        match self {
            Self::Connect { address, node } => match in_time(address, echo::ask_node(*address)).await? {
                answer if node.as_ref().is_none_or(|node| *node == answer) => Ok(()),
                answer => Err(format!("a pod on {answer} answers at {address}").into()),
            },
            Self::FullMtu { address } => echo::send_full_packet(*address, first_mtu, ATTEMPT_TIMEOUT).await,
            Self::LookUp { name } => {
                in_time(name, async { Ok(tokio::net::lookup_host((&**name, 0)).await.map(drop)?) }).await
            }
            Self::Resolve { server, name, type_, values } => {
                in_time(server, dns::expect(*server, name, type_, values)).await
            }
            Self::ReadCopy { path } => {
                let local_api = Cluster::new(kubeconfig::load(Some(READER_KUBECONFIG.as_ref())).await?, "")?;
                Ok(local_api.get_path(&kind::SERVICE, path).await.map(drop)?)
            }
        }
    }
}

async fn in_time<T>(target: &impl std::fmt::Display, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(ATTEMPT_TIMEOUT, work).await.map_err(|_| format!("no answer for {target}"))?
}

/// Writes a JSON list with each probe's error, which is empty if the probe succeeded.
pub async fn run(probes: &[Probe]) -> Result<(), Error> {
    let outcomes = futures::future::join_all(probes.iter().map(Probe::run)).await;
    let room = MESSAGE_BYTES / outcomes.iter().filter(|outcome| outcome.is_err()).count().max(1);
    let errors: Vec<_> =
        outcomes.into_iter().map(|outcome| clipped(&outcome.err().unwrap_or_default(), room)).collect();
    Ok(std::fs::write("/dev/termination-log", serde_json::to_string(&errors)?)?)
}
