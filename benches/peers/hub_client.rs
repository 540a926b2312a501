//! An edge node's end of the stream, as docs/reference/formats.md gives it. Thousands of them run in this process, so
//! they keep their copies in memory and share the objects that they have in common.

use std::{
    collections::{BTreeMap, HashMap},
    io::Read,
    net::SocketAddr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use prost::Message;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use support::{
    TOKIO,
    cluster::{Cluster, text},
    operator::Operator,
};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::measure;

/// The pauses of `moorline edge` between its attempts to connect.
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_secs(12);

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
    inventory: Option<Inventory>,
    #[prost(bool, tag = "3")]
    stored: bool,
}

#[derive(Message)]
struct Inventory {
    #[prost(btree_map = "string, fixed64", tag = "1")]
    held: BTreeMap<String, u64>,
}

#[derive(Message)]
struct ToNode {
    #[prost(uint32, repeated, tag = "4")]
    differing: Vec<u32>,
    #[prost(message, repeated, tag = "5")]
    changes: Vec<Change>,
    #[prost(bool, tag = "6")]
    commit: bool,
    #[prost(bool, tag = "7")]
    more: bool,
}

#[derive(Message)]
struct Change {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bytes = "vec", tag = "2")]
    json: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    delta: Option<Delta>,
}

#[derive(Message, PartialEq, Eq, Hash)]
struct Delta {
    #[prost(fixed64, tag = "1")]
    base: u64,
    #[prost(bytes = "vec", tag = "2")]
    zstd: Vec<u8>,
}

/// Every version of an object that any client has received. A client itself keeps only hashes.
#[derive(Default)]
struct SharedObjects {
    json_by_hash: HashMap<u64, Vec<u8>>,
    hash_after_delta: HashMap<Delta, u64>,
}

static OBJECTS: LazyLock<std::sync::Mutex<SharedObjects>> = LazyLock::new(Default::default);

impl SharedObjects {
    fn insert(&mut self, json: Vec<u8>) -> u64 {
        let digest = ring::digest::digest(&ring::digest::SHA256, &json);
        let hash = u64::from_be_bytes(*digest.as_ref().first_chunk().unwrap());
        self.json_by_hash.entry(hash).or_insert(json);
        hash
    }

    fn apply(&mut self, delta: Delta) -> u64 {
        if let Some(hash) = self.hash_after_delta.get(&delta) {
            return *hash;
        }
        let mut json = Vec::new();
        let decoder = zstd::Decoder::with_ref_prefix(&*delta.zstd, &self.json_by_hash[&delta.base]);
        decoder.unwrap().read_to_end(&mut json).unwrap();
        let hash = self.insert(json);
        self.hash_after_delta.insert(delta, hash);
        hash
    }
}

fn bucket(id: &str) -> u32 {
    id.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)) >> 24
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

#[derive(Default)]
pub struct Counters {
    /// The commits after which the client was in sync.
    pub syncs: AtomicUsize,
    /// The objects that the hub has sent, and those among them that the client had already.
    pub objects: AtomicUsize,
    pub unchanged_objects: AtomicUsize,
}

struct Node {
    name: String,
    tls: TlsConnector,
    /// The hash of each object, by its ID.
    copy: HashMap<String, u64>,
    counters: Arc<Counters>,
}

impl Node {
    async fn run(mut self, mut hubs: Vec<SocketAddr>) {
        let mut pause = MIN_PAUSE;
        loop {
            let before = self.counters.syncs.load(Ordering::Relaxed);
            let has_synced = |node: &Self| node.counters.syncs.load(Ordering::Relaxed) > before;
            fastrand::shuffle(&mut hubs);
            for hub in &hubs {
                let _ = self.session(*hub).await;
                if has_synced(&self) {
                    break;
                }
            }
            pause = if has_synced(&self) { MIN_PAUSE } else { MAX_PAUSE.min(pause * 2) };
            tokio::time::sleep(pause.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
        }
    }

    async fn session(&mut self, hub: SocketAddr) -> io::Result<()> {
        let stream = TcpStream::connect(hub).await?;
        stream.set_nodelay(true)?;
        let (mut input, output) =
            io::split(self.tls.connect("hub.moorline.internal".try_into().unwrap(), stream).await?);
        let output = Mutex::new(output);
        send(&output, Hello { versions: vec![1], node: self.name.clone() }).await?;
        receive(&mut input).await?;
        send(&output, ToHub { digest: self.digest(), ..ToHub::default() }).await?;
        let follow = async {
            loop {
                let ToNode { differing, changes, commit, more } = receive(&mut input).await?;
                if !differing.is_empty() {
                    let asked = self.copy.iter().filter(|(id, _)| differing.contains(&bucket(id)));
                    let held = asked.map(|(id, hash)| (id.clone(), *hash)).collect();
                    send(&output, ToHub { inventory: Some(Inventory { held }), ..ToHub::default() }).await?;
                }
                changes.into_iter().for_each(|change| self.store(change));
                if commit {
                    send(&output, ToHub { stored: true, ..ToHub::default() }).await?;
                    self.counters.syncs.fetch_add(usize::from(!more), Ordering::Relaxed);
                }
            }
        };
        let beat = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                send(&output, ToHub::default()).await?;
            }
        };
        tokio::select! { end = follow => end, end = beat => end }
    }

    fn digest(&self) -> Vec<u64> {
        let mut sums = vec![0_u64; 256];
        for (id, hash) in &self.copy {
            let sum = &mut sums[bucket(id) as usize];
            *sum = sum.wrapping_add(*hash);
        }
        sums
    }

    fn store(&mut self, Change { id, json, delta }: Change) {
        let hash = match delta {
            Some(delta) => OBJECTS.lock().unwrap().apply(delta),
            None if json.is_empty() => {
                self.copy.remove(&id);
                return;
            }
            None => OBJECTS.lock().unwrap().insert(json),
        };
        let was_held = self.copy.insert(id, hash) == Some(hash);
        self.counters.objects.fetch_add(1, Ordering::Relaxed);
        self.counters.unchanged_objects.fetch_add(was_held.into(), Ordering::Relaxed);
    }
}

pub struct Client {
    pub counters: Arc<Counters>,
    _task: AbortOnDropHandle<()>,
}

/// Starts the clients of `node-0` and so on, each with its own certificate.
pub fn start(cluster: &Cluster, count: usize, hubs: &[SocketAddr]) -> Vec<Client> {
    let trust = cluster.get("/api/v1/namespaces/moorline-system/configmaps/moorline-hub");
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add_parsable_certificates(CertificateDer::pem_slice_iter(text(&trust["data"]["ca.crt"]).as_bytes()).flatten());
    let builder = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions().unwrap();
    let builder = builder.with_root_certificates(roots);
    let start_one = |number| {
        let name = format!("node-{number}");
        let credential = cluster.plane.authority.client(&format!("system:node:{name}"), "system:nodes");
        let chain = vec![CertificateDer::from_pem_slice(credential.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(credential.key.as_bytes()).unwrap();
        let config = builder.clone().with_client_auth_cert(chain, key).unwrap();
        let (tls, counters) = (TlsConnector::from(Arc::new(config)), Arc::<Counters>::default());
        let node = Node { name, tls, copy: HashMap::new(), counters: counters.clone() };
        Client { counters, _task: AbortOnDropHandle::new(TOKIO.spawn(node.run(hubs.into()))) }
    };
    (0..count).map(start_one).collect()
}

pub fn total(clients: &[Client], counter: fn(&Counters) -> &AtomicUsize) -> usize {
    clients.iter().map(|client| counter(&client.counters).load(Ordering::Relaxed)).sum()
}

/// Waits until every client has its copy, and the Nodes' conditions say so.
pub fn settle(operator: &Operator, clients: &[Client]) {
    let has_synced = |client: &Client| client.counters.syncs.load(Ordering::Relaxed) > 0;
    measure::time_until(Instant::now(), Duration::from_millis(100), || clients.iter().all(has_synced));
    measure::when_still(|| (operator.metric("api_writes_total"), total(clients, |counters| &counters.objects)));
}
