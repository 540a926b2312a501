//! 2,000 sessions on one hub, from clients that speak the stream as docs/reference/formats.md gives it and store nothing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use prost::Message;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;
use support::{TOKIO, cluster::text, operator::Operator};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    load::{self, EDGE},
    measure::{self, Table},
};

const SESSIONS: usize = 2000;
const SERVICES: usize = 100;

#[derive(Message)]
struct Hello {
    #[prost(uint32, repeated, tag = "1")]
    versions: Vec<u32>,
    #[prost(string, tag = "2")]
    node: String,
}

#[derive(Message)]
struct ToHub {
    #[prost(fixed64, repeated, tag = "1")]
    digest: Vec<u64>,
    #[prost(message, optional, tag = "2")]
    inventory: Option<()>,
    #[prost(bool, tag = "3")]
    stored: bool,
}

#[derive(Message)]
struct ToNode {
    #[prost(uint32, repeated, tag = "4")]
    differing: Vec<u32>,
    #[prost(bool, tag = "6")]
    commit: bool,
}

async fn send(output: &Mutex<impl AsyncWrite + Unpin>, message: impl Message) -> io::Result<()> {
    let (body, mut output) = (message.encode_to_vec(), output.lock().await);
    output.write_all(&[&(body.len() as u32).to_be_bytes()[..], &[0], &body].concat()).await?;
    output.flush().await
}

async fn receive(input: &mut (impl AsyncRead + Unpin)) -> io::Result<ToNode> {
    let (mut body, is_packed) = (vec![0; input.read_u32().await? as usize], input.read_u8().await? == 1);
    input.read_exact(&mut body).await?;
    Ok(ToNode::decode(&*if is_packed { zstd::decode_all(&*body)? } else { body })?)
}

/// Offers the key exchange that `moorline edge` does, since the hub's cost of a handshake depends on it.
#[allow(deprecated, reason = "the product uses ring too")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    Arc::new(provider)
}

/// It starts empty each time, which is the hub's worst case.
async fn session(hub: std::net::SocketAddr, tls: &TlsConnector, node: &str, commits: &AtomicUsize) -> io::Result<()> {
    let stream = TcpStream::connect(hub).await?;
    stream.set_nodelay(true)?;
    let (mut input, output) = io::split(tls.connect("hub.moorline.internal".try_into().unwrap(), stream).await?);
    let output = Mutex::new(output);
    send(&output, Hello { versions: vec![1], node: node.into() }).await?;
    receive(&mut input).await?;
    send(&output, ToHub { digest: vec![0; 256], ..ToHub::default() }).await?;
    let follow = async {
        loop {
            let message = receive(&mut input).await?;
            if message.commit || !message.differing.is_empty() {
                send(
                    &output,
                    ToHub { inventory: (!message.commit).then_some(()), stored: message.commit, ..ToHub::default() },
                )
                .await?;
                commits.fetch_add(message.commit.into(), Ordering::Relaxed);
            }
        }
    };
    let beat = async {
        loop {
            tokio::time::sleep(Duration::from_secs(8)).await;
            send(&output, ToHub::default()).await?;
        }
    };
    tokio::select! { end = follow => end, end = beat => end }
}

pub fn run(table: &mut Table) {
    let cluster = load::cluster();
    load::in_parallel(SERVICES, |number| load::add_service(&cluster, number));
    load::in_parallel(SESSIONS, |number| load::add_bulky_node(&cluster, number, &json!({EDGE: ""})));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let mut operator = Operator::start(&cluster, &["--controllers=edge"]);
    cluster.kubectl("wait --for=condition=Ready edgesync/shops");
    measure::when_still(|| operator.metric("api_writes_total"));
    let trust = cluster.get("/api/v1/namespaces/moorline-system/configmaps/moorline-hub");
    let builder = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions().unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add_parsable_certificates(CertificateDer::pem_slice_iter(text(&trust["data"]["ca.crt"]).as_bytes()).flatten());

    let (idle, commits) = (
        measure::resident_kib(&operator.process),
        Arc::<Vec<AtomicUsize>>::new((0..SESSIONS).map(|_| 0.into()).collect()),
    );
    let start = |number: usize| {
        let (node, hub, commits) = (format!("node-{number}"), operator.hub, commits.clone());
        let credential = cluster.plane.authority.client(&format!("system:node:{node}"), "system:nodes");
        let chain = vec![CertificateDer::from_pem_slice(credential.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(credential.key.as_bytes()).unwrap();
        let config = builder.clone().with_root_certificates(roots.clone()).with_client_auth_cert(chain, key);
        let tls = TlsConnector::from(Arc::new(config.unwrap()));
        AbortOnDropHandle::new(TOKIO.spawn(async move {
            // The pauses of `moorline edge`.
            let mut pause = Duration::from_millis(500);
            loop {
                let before = commits[number].load(Ordering::Relaxed);
                let _ = session(hub, &tls, &node, &commits[number]).await;
                let had_synced = commits[number].load(Ordering::Relaxed) > before;
                pause = if had_synced { Duration::from_millis(500) } else { Duration::from_secs(10).min(pause * 2) };
                tokio::time::sleep(pause.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
            }
        }))
    };
    let time_until_all_commit = |cause: &mut dyn FnMut()| {
        commits.iter().for_each(|count| count.store(0, Ordering::Relaxed));
        let started = Instant::now();
        cause();
        measure::time_until(started, Duration::from_millis(5), || {
            commits.iter().all(|count| count.load(Ordering::Relaxed) > 0)
        })
    };
    let mut sessions = Vec::new();
    time_until_all_commit(&mut || sessions.extend((0..SESSIONS).map(start)));
    measure::when_still(|| operator.metric("api_writes_total"));
    let each = (measure::resident_kib(&operator.process) - idle) / SESSIONS as f64;
    table.row("One hub, 2,000 sessions, 100 Services: memory for each", format!("{each:.0} KiB"), String::new());

    let change = |number| {
        let service = format!("/api/v1/namespaces/default/services/service-{number}");
        time_until_all_commit(&mut || drop(cluster.patch(&service, &json!({"spec": {"sessionAffinity": "ClientIP"}}))))
    };
    table.row(
        "a Service change reaches all; median",
        measure::milliseconds(measure::median((0..9).map(change).collect())),
        String::new(),
    );
    table.row(
        "all have synced again after a restart",
        measure::seconds(time_until_all_commit(&mut || operator.relaunch())),
        String::new(),
    );
}
