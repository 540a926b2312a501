//! One connection between two nodes of a site. Either may dial, so the link survives if one gets a new address.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use rustls::pki_types::ServerName;
use tokio::{
    io::{ReadHalf, WriteHalf},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::TlsStream;

use super::{
    Site,
    identity::fingerprint,
    neighbours::SILENCE,
    protocol::{Greeting, MAX_MESSAGE_BYTES, Update, VERSION},
};
use crate::{
    daemon::accept::Unauthenticated,
    edge::{node::objects::Members, protocol::frame},
    util::{error::Error, jitter::jittered},
};

const HEARTBEAT: Duration = Duration::from_millis(1500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const REDIAL_DELAY: Duration = Duration::from_secs(1);
/// A neighbour needs one, and a few more while it and this node dial at once, or after it has rebooted.
pub const MAX_LINKS_PER_NEIGHBOUR: usize = 4;
/// Limits the work that a neighbour can cause.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(100);

type Stream = TlsStream<TcpStream>;

fn is_member(members: &Members, name: &str, presented: &str) -> bool {
    members.get(name).and_then(|member| member.link.as_ref()).is_some_and(|link| link.fingerprint == presented)
}

pub async fn accept(site: Arc<Site>, stream: TcpStream, unauthenticated: Unauthenticated) {
    let handshake = async {
        let mut stream = site.identity.acceptor.accept(stream).await?.into();
        let neighbour = authenticate(&site, &mut stream).await?;
        greet(&site, &mut stream).await?;
        Ok::<_, Error>((stream, neighbour))
    };
    if let Ok(Ok((stream, (name, fingerprint)))) = timeout(HANDSHAKE_TIMEOUT, handshake).await {
        drop(unauthenticated);
        run(&site, stream, &name, &fingerprint).await;
    }
}

/// Dials a neighbour whenever there is no link to it.
pub async fn keep_dialling(site: Arc<Site>, name: String) {
    loop {
        let member = site.node.store.members().borrow().get(&name).cloned().unwrap_or_default();
        for address in member.addresses {
            let is_linked = site.open_links.is_in_use(&name);
            let Some(link) = member.link.as_ref().filter(|_| !is_linked) else { break };
            let handshake = dial(&site, SocketAddr::new(address, link.port), &name, &link.fingerprint);
            match timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|_| Err("no answer in time".into())) {
                Ok(stream) => run(&site, stream, &name, &link.fingerprint).await,
                Err(error) => tracing::debug!(neighbour = name, %address, %error, "cannot reach a neighbour"),
            }
        }
        tokio::time::sleep(jittered(REDIAL_DELAY)).await;
    }
}

async fn dial(site: &Site, address: SocketAddr, name: &str, expected: &str) -> Result<Stream, Error> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let mut stream = site.identity.connector.connect(ServerName::from(address.ip()), stream).await?.into();
    if presented_by(&stream).as_deref() != Some(expected) {
        return Err("another machine has that address".into());
    }
    greet(site, &mut stream).await?;
    let (answered_as, _) = authenticate(site, &mut stream).await?;
    if answered_as == name { Ok(stream) } else { Err("another neighbour has that address".into()) }
}

fn presented_by(stream: &Stream) -> Option<String> {
    stream.get_ref().1.peer_certificates()?.first().map(fingerprint)
}

async fn greet(site: &Site, stream: &mut Stream) -> std::io::Result<()> {
    frame::send(stream, &Greeting { versions: vec![VERSION], node: site.node.name.clone() }).await
}

/// Returns the neighbour's name and fingerprint.
async fn authenticate(site: &Site, stream: &mut Stream) -> Result<(String, String), Error> {
    let presented = presented_by(stream).ok_or("it has no certificate")?;
    let Greeting { versions, node } = frame::receive(stream, frame::MAX_HELLO_BYTES).await?;
    if !versions.contains(&VERSION) {
        return Err("it speaks another version of the protocol".into());
    }
    let is_neighbour = node != site.node.name && is_member(&site.node.store.members().borrow(), &node, &presented);
    if is_neighbour { Ok((node, presented)) } else { Err("it is no node of this site".into()) }
}

/// Runs until the link breaks, or the cloud says that the other side is no longer a member with this certificate.
async fn run(site: &Site, stream: Stream, name: &str, fingerprint: &str) {
    let Some(_link) = site.open_links.try_acquire(name.into()) else { return };
    let ((reader, writer), mut members) = (tokio::io::split(stream), site.node.store.members());
    let error = tokio::select! {
        Err(error) = receive(site, reader, name) => error,
        Err(error) = send(site, writer) => error,
        _ = members.wait_for(|members| !is_member(members, name, fingerprint)) => "it has left the site".into(),
    };
    tracing::debug!(neighbour = name, %error, "a link to a neighbour ended");
}

async fn receive(site: &Site, mut reader: ReadHalf<Stream>, name: &str) -> Result<Infallible, Error> {
    loop {
        let Update { report } = timeout(SILENCE, frame::receive(&mut reader, MAX_MESSAGE_BYTES)).await??;
        if site.neighbours.lock().hear(name, report.as_ref(), Instant::now()) {
            site.has_news.notify_one();
        }
        tokio::time::sleep(MIN_REPORT_INTERVAL / 2).await;
    }
}

async fn send(site: &Site, mut writer: WriteHalf<Stream>) -> Result<Infallible, Error> {
    let mut own = site.own_report.subscribe();
    own.mark_changed();
    loop {
        let has_changed = timeout(HEARTBEAT, own.changed()).await.is_ok();
        let report = has_changed.then(|| own.borrow_and_update().clone());
        frame::send(&mut writer, &Update { report }).await?;
        tokio::time::sleep(MIN_REPORT_INTERVAL).await;
    }
}
