//! Which clients the hub admits, and what it does with those that break the protocol.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::Arc,
    time::Duration,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::json;
use support::{
    api_proxy::ApiProxy,
    authority::{Authority, Credential},
    cluster::{Cluster, NAMESPACE, text},
    control_plane::{Login, Options},
    crowd::{Crowd, assert_flood_is_cut_off},
    edge::Edge,
    operator::Operator,
    wait,
};

use super::{client::Client, site::*};

/// Version 1 of the stream: a plain frame with a Hello from the node shop-2.
const HELLO: &[u8] = b"\0\0\0\x0b\0\x0a\x01\x01\x12\x06shop-2";

#[allow(deprecated, reason = "it picks the only provider there is")]
fn connect(site: &Site, credential: Option<&Credential>) -> StreamOwned<ClientConnection, TcpStream> {
    let published = site.cluster.get(&format!("/api/v1/namespaces/{NAMESPACE}/configmaps/moorline-hub"));
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(text(&published["data"]["ca.crt"]).as_bytes()).unwrap()).unwrap();
    let config = ClientConfig::builder().with_root_certificates(roots);
    let config = match credential {
        Some(Credential { certificate, key }) => {
            let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
            config.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap()).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let socket = TcpStream::connect(site.operator.hub).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let connection = ClientConnection::new(Arc::new(config), "hub.moorline.internal".try_into().unwrap()).unwrap();
    StreamOwned::new(connection, socket)
}

/// Sends `bytes`, and returns all that the hub sends until it closes the connection.
fn call(site: &Site, credential: Option<&Credential>, bytes: &[u8]) -> String {
    let (mut stream, mut said) = (connect(site, credential), Vec::new());
    let outcome = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut said));
    assert!(!outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "the hub did not hang up");
    String::from_utf8_lossy(&said).into()
}

#[test]
fn only_a_nodes_own_credential_is_admitted() {
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, "of-a-node,system:node:shop-2,1,system:nodes\nof-a-person,system:node:shop-2,2,people\n")
        .unwrap();
    let api_server_flags = vec![format!("--token-auth-file={}", tokens.path().display())];
    let cluster = Cluster::bare(&Options { api_server_flags, ..Options::default() });
    cluster.install();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    let mut site = Site::on(cluster, operator);
    add_edge_node(&site.cluster, "shop-2");
    site.wait_for_counts([2, 1, 1]);

    let authority = &site.cluster.plane.authority;
    let own = authority.client("system:node:shop-2", "system:nodes");
    let with_token = |token: &str| {
        let body = [&HELLO[5..], &[0x1a, token.len() as u8], token.as_bytes()].concat();
        [&[0, 0, 0, body.len() as u8, 0], &*body].concat()
    };
    for (credential, bytes, said) in [
        (None, HELLO.to_vec(), "not a node's credential"),
        (None, with_token("of-a-person"), "not a node's credential"),
        (None, with_token("of-no-one"), "not a node's credential"),
        (Some(&authority.client("admin", "system:masters")), HELLO.into(), "not a node's credential"),
        (Some(&authority.client("system:node:shop-2", "people")), HELLO.into(), "not a node's credential"),
        (Some(&authority.client("system:node:shop-1", "system:nodes")), HELLO.into(), "that of the node shop-1"),
        (Some(&own), b"\0\0\0\x03\0\x0a\x01\x63".into(), "speaks version 1"),
    ] {
        let answer = call(&site, credential, &bytes);
        assert!(answer.contains(said), "{answer:?} lacks {said:?}");
    }
    let stranger = Authority::new("test cluster").client("system:node:shop-2", "system:nodes");
    assert_eq!(call(&site, Some(&stranger), HELLO), "");

    let crowd = Crowd::beyond(1024, site.operator.hub);
    let by_token = Edge::launch(&site.cluster, &site.operator, "shop-2", |server| {
        site.cluster.plane.kubeconfig(server, Login::Token("of-a-node"))
    });
    by_token.wait_for_copy();
    add_service(&site.cluster, "default", "after", &json!({}));
    for local in [&site.local, &Client::new(&by_token.kubelet_kubeconfig())] {
        local.wait_for_names(SERVICES, &["after", "kubernetes"]);
    }

    crowd.wait_until_hung_up_on();
    site.cluster.plane.kill_api_server();
    wait::until_eq("the sessions of a replica whose watches are stale", || site.operator.metric("hub_sessions"), 0.0);
    assert_eq!(site.local.names(SERVICES), ["after", "kubernetes"]);
    site.cluster.restart_api_server();
    wait::until_eq("the sessions", || site.operator.metric("hub_sessions"), 2.0);
}

#[test]
fn a_malformed_frame_closes_the_connection() {
    let site = Site::start();
    add_edge_node(&site.cluster, "shop-2");
    site.wait_for_counts([2, 1, 1]);
    let own = site.cluster.plane.authority.client("system:node:shop-2", "system:nodes");
    for nonsense in
        [&b"\xff\xff\xff\xff\0"[..], b"\0\0\0\x02\x07ab", b"\0\0\0\x02\x01ab", b"GET / HTTP/1.1\r\n\r\n", b"\0"]
    {
        assert_eq!(call(&site, Some(&own), nonsense), "");
    }
    let too_long = b"\x7f\xff\xff\xff\0";
    assert_flood_is_cut_off(&mut connect(&site, None), too_long);
    assert_flood_is_cut_off(&mut connect(&site, Some(&own)), &[HELLO, too_long].concat());
    add_service(&site.cluster, "default", "after", &json!({}));
    site.local.wait_for_names(SERVICES, &["after", "kubernetes"]);
}

#[test]
fn a_failed_pod_list_is_not_an_empty_one() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, EDGE_ONLY);
    let site = Site::on(cluster, operator);
    site.cluster.add_node("shop-2", "192.0.2.2", &json!({}));
    add_pod(&site.cluster, "till", "shop-2", &json!({}));
    // Once a later pod has arrived, the hub has seen this one and dropped it.
    add_pod(&site.cluster, "later", NODE, &json!({}));
    site.local.wait_for_names(PODS, &["later"]);

    proxy.fail(|request| request.contains("spec.nodeName").then_some(400));
    site.cluster.kubectl(&format!("label node shop-2 {EDGE_LABEL}="));
    let second =
        Edge::launch(&site.cluster, &site.operator, "shop-2", |server| site.cluster.node_kubeconfig("shop-2", server));
    second.process.wait_for_log("still reading the node's objects");
    site.operator.process.wait_for_log("that cannot be read");
    proxy.fail(|_| None);
    second.wait_for_copy();
    assert_eq!(Client::new(&second.kubelet_kubeconfig()).names(PODS), ["till"]);
}
