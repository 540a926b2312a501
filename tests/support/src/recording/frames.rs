//! Version 1 of the edge stream, as docs/reference/formats.md describes it, with no code of the product.
//!
//! A recorded session has a line for each frame: its sender, and its bytes in base64.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::Release;
use crate::{authority::Credential, cluster::text};

const HUB_NAME: &str = "hub.moorline.internal";
const HEAD_BYTES: usize = 5;

#[derive(PartialEq, Message)]
pub struct Hello {
    #[prost(uint32, repeated, tag = "1")]
    pub versions: Vec<u32>,
    #[prost(string, tag = "2")]
    pub node: String,
}

#[derive(PartialEq, Message)]
pub struct ToHub {
    #[prost(fixed64, repeated, tag = "1")]
    pub digest: Vec<u64>,
    #[prost(message, optional, tag = "2")]
    pub inventory: Option<Inventory>,
    #[prost(bool, tag = "3")]
    pub stored: bool,
    #[prost(bool, tag = "4")]
    pub store_failed: bool,
}

#[derive(PartialEq, Message)]
pub struct Inventory {
    #[prost(btree_map = "string, fixed64", tag = "1")]
    pub held: BTreeMap<String, u64>,
}

#[derive(PartialEq, Message)]
pub struct ToNode {
    #[prost(message, optional, tag = "1")]
    pub welcome: Option<Welcome>,
    #[prost(message, optional, tag = "2")]
    pub refusal: Option<Refusal>,
    #[prost(message, optional, tag = "3")]
    pub trust: Option<Trust>,
    #[prost(uint32, repeated, tag = "4")]
    pub differing: Vec<u32>,
    #[prost(message, repeated, tag = "5")]
    pub changes: Vec<Change>,
    #[prost(bool, tag = "6")]
    pub commit: bool,
}

#[derive(PartialEq, Message)]
pub struct Welcome {
    #[prost(uint32, tag = "1")]
    pub version: u32,
}

#[derive(PartialEq, Message)]
pub struct Refusal {
    #[prost(string, tag = "1")]
    pub message: String,
    #[prost(bool, tag = "2")]
    pub not_selected: bool,
}

#[derive(PartialEq, Message)]
pub struct Trust {
    #[prost(string, tag = "1")]
    pub authorities: String,
    #[prost(string, repeated, tag = "2")]
    pub urls: Vec<String>,
}

#[derive(PartialEq, Message)]
pub struct Change {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "vec", tag = "2")]
    pub json: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    pub delta: Option<Delta>,
}

#[derive(PartialEq, Message)]
pub struct Delta {
    #[prost(fixed64, tag = "1")]
    pub base: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub zstd: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sender {
    Node,
    Hub,
}

/// The bytes of a frame, including its length and its compression flag.
#[derive(Clone)]
pub struct Frame(Vec<u8>);

impl Frame {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length = stream.read_u32().await?;
        let mut frame = length.to_be_bytes().to_vec();
        frame.resize(HEAD_BYTES + length as usize, 0);
        stream.read_exact(&mut frame[4..]).await?;
        Ok(Self(frame))
    }

    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.0).await?;
        stream.flush().await
    }

    pub fn is_heartbeat(&self) -> bool {
        self.0.len() == HEAD_BYTES
    }

    pub fn decode<M: Message + Default>(&self) -> M {
        let body = &self.0[HEAD_BYTES..];
        let plain = match self.0[4] {
            0 => body.to_vec(),
            1 => zstd::decode_all(body).unwrap(),
            other => panic!("version 1 has no compression {other}"),
        };
        M::decode(&*plain).unwrap()
    }

    pub fn line(&self, sender: Sender) -> String {
        format!("{} {}", if sender == Sender::Node { "node" } else { "hub" }, BASE64_STANDARD.encode(&self.0))
    }
}

/// `name` is `first`, `resumed` or `refused`.
pub fn session(release: &Release, name: &str) -> Vec<(Sender, Frame)> {
    let parse = |line: &str| {
        let (sender, frame) = line.split_once(' ').unwrap();
        (if sender == "node" { Sender::Node } else { Sender::Hub }, Frame(BASE64_STANDARD.decode(frame).unwrap()))
    };
    release.text(&format!("edge/{name}.frames")).lines().map(parse).collect()
}

#[allow(deprecated, reason = "ring is the only provider in the build")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn pem(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

/// The TLS side of a hub, given the Secret with the hub's CA.
pub fn acceptor(ca_secret: &Value) -> TlsAcceptor {
    let ca_key = KeyPair::from_pem(&pem(ca_secret, "tls.key")).unwrap();
    let issuer = Issuer::from_ca_cert_pem(&pem(ca_secret, "tls.crt"), ca_key).unwrap();
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let certificate = CertificateParams::new([HUB_NAME.to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
    let key = PrivateKeyDer::from_pem_slice(key.serialize_pem().as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(provider());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(config.with_single_cert(vec![certificate.der().clone()], key).unwrap()).into()
}

/// Calls a hub as a node that trusts only the CA in this Secret.
pub async fn dial(hub: SocketAddr, ca_secret: &Value, node: &Credential) -> io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem(ca_secret, "tls.crt").as_bytes()).unwrap()).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(node.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(node.key.as_bytes()).unwrap();
    let config = ClientConfig::builder_with_provider(provider());
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let connector = TlsConnector::from(Arc::new(config.with_client_auth_cert(chain, key).unwrap()));
    connector.connect(HUB_NAME.try_into().unwrap(), TcpStream::connect(hub).await?).await
}
