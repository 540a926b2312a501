//! A resync that is slow, or never ends, delays no change.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
};

use hickory_proto::{op::Message, rr::RecordType};
use serde_json::json;
use support::{cluster::Cluster, operator::Operator, ports, programs, servers::nameserver::Nameserver, wait};

use super::{ONLY_DNS, bind, edit, pointing, provide, ready};

/// Forwards DNS messages to a server. Once armed, it drops the messages that `is_slow` selects.
struct DroppingProxy {
    address: SocketAddr,
    is_armed: Arc<AtomicBool>,
    dropped: Arc<AtomicUsize>,
}

impl DroppingProxy {
    fn start(server: SocketAddr, is_slow: fn(&Message) -> bool) -> Self {
        let proxy = Self { address: ports::reserve(), is_armed: Arc::default(), dropped: Arc::default() };
        let listener = TcpListener::bind(proxy.address).unwrap();
        let (is_armed, dropped) = (proxy.is_armed.clone(), proxy.dropped.clone());
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Ok(mut upstream) = TcpStream::connect(server) else { return };
                let (mut answers, mut back) = (upstream.try_clone().unwrap(), client.try_clone().unwrap());
                thread::spawn(move || {
                    std::io::copy(&mut answers, &mut back).and_then(|_| back.shutdown(Shutdown::Both))
                });
                let (is_armed, dropped) = (is_armed.clone(), dropped.clone());
                thread::spawn(move || -> std::io::Result<()> {
                    loop {
                        let mut length = [0; 2];
                        client.read_exact(&mut length)?;
                        let mut packet = vec![0; u16::from_be_bytes(length).into()];
                        client.read_exact(&mut packet)?;
                        if is_armed.load(Ordering::Relaxed) && is_slow(&Message::from_vec(&packet).unwrap()) {
                            dropped.fetch_add(1, Ordering::Relaxed);
                        } else {
                            upstream.write_all(&[&length, &packet[..]].concat())?;
                        }
                    }
                });
            }
        });
        proxy
    }
}

/// The provider must stay Ready, and its message must come to contain `remark`.
fn assert_change_is_not_delayed(transfers: bool, is_slow: fn(&Message) -> bool, remark: &str) {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::bind(transfers, ""));
    let (mut operator, proxy) = (Operator::start(&cluster, &[ONLY_DNS]), DroppingProxy::start(server.address, is_slow));
    let mut spec = server.spec(&cluster);
    spec["rfc2136"]["server"] = json!(proxy.address);
    let provider = provide(&cluster, "corp", spec);
    let [idle, web] =
        ["idle", "web"].map(|name| bind(&cluster, name, pointing(&[&format!("{name}.example.com")], &["192.0.2.1"])));
    [&idle, &web].into_iter().for_each(|path| drop(ready(&cluster, path, "True")));

    // Only a read by the next operator must count as dropped.
    operator.process.stop();
    proxy.is_armed.store(true, Ordering::Relaxed);
    operator.relaunch();
    wait::until("the read to hang", || proxy.dropped.load(Ordering::Relaxed) > 0);
    edit(&cluster, &web, json!({"source": {"targets": ["192.0.2.2"]}}));
    ready(&cluster, &web, "True");
    assert_eq!(server.values("web.example.com", "A"), ["192.0.2.2"]);
    wait::until("the provider's remark", || ready(&cluster, &provider, "True").contains(remark));
}

#[test]
fn a_hanging_transfer_delays_no_change() {
    assert_change_is_not_delayed(
        true,
        |message| message.queries[0].query_type == RecordType::AXFR,
        "Leftovers in example.com are not found",
    );
}

#[test]
fn hanging_queries_delay_no_change() {
    assert_change_is_not_delayed(
        false,
        |message| message.queries[0].name.to_ascii().contains("idle"),
        "refuses to transfer",
    );
}
