//! The agent's connection to the hub's relay.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    path::PathBuf,
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use super::{Sockets, with_engine};
use crate::{
    agent::wireguard::engine::{Engine, HubState},
    relay::{
        client::{self, Credential, Session},
        outbox::{NODE_BYTES, Outbox, Total},
        protocol::{Frame, PING_INTERVAL},
    },
    settings::HubUrl,
    util::{dialer::Dialer, error::Error, jitter::jittered},
    wellknown::wireguard::PrivateKey,
};

/// A file in the state folder with a proxy's URL. Proxies differ from site to site, but all agents have one DaemonSet.
pub const PROXY_FILE: &str = "hub-proxy";
const FIRST_RETRY: Duration = Duration::from_millis(250);
const MAX_RETRY: Duration = Duration::from_secs(5);
/// The hub is pinged after this much silence while packets are sent to it.
const BUSY_PING_INTERVAL: Duration = Duration::from_secs(1);
/// And after this much, while some peer is reached only through it.
const NEEDED_PING_INTERVAL: Duration = Duration::from_secs(7);
const PONG_TIMEOUT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A few failures are normal while the operator restarts, or has not yet seen a new key.
const FAILURES_BEFORE_WARNING: u32 = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HubSettings {
    pub urls: Vec<HubUrl>,
    /// In PEM. Empty until the operator has published the hub's CA.
    pub authorities: String,
}

pub struct HubClient {
    pub key: PrivateKey,
    pub dialer: Dialer,
    pub proxy_file: PathBuf,
}

impl HubClient {
    pub async fn run(
        &self,
        engine: &RefCell<Engine<Sockets>>,
        mut settings: watch::Receiver<HubSettings>,
    ) -> Infallible {
        loop {
            let current = settings.borrow_and_update().clone();
            tokio::select! {
                never = self.stay_connected(engine, &current) => match never {},
                Ok(()) = settings.changed() => {}
            }
        }
    }

    async fn stay_connected(&self, engine: &RefCell<Engine<Sockets>>, settings: &HubSettings) -> Infallible {
        let disconnect = |state| {
            with_engine(engine, |engine| {
                engine.output.hub = None;
                engine.set_hub(state, None);
            })
        };
        if settings.urls.is_empty() {
            disconnect(HubState::NotConfigured);
        } else if settings.authorities.is_empty() {
            disconnect(HubState::Unreachable("the operator has not published the ConfigMap moorline-hub".into()));
        } else {
            disconnect(HubState::Unreachable("it is connecting".into()));
            let mut failures = 0_u32;
            for url in settings.urls.iter().cycle() {
                let error = match client::connect(
                    &self.dialer(),
                    url,
                    &settings.authorities,
                    Credential::Node(&self.key),
                )
                .await
                {
                    Ok(session) => {
                        tracing::info!(%url, "connected to the hub's relay");
                        failures = 0;
                        serve(engine, session, url).await
                    }
                    Err(error) => error,
                };
                failures = failures.saturating_add(1);
                if failures == FAILURES_BEFORE_WARNING {
                    tracing::warn!(%url, %error, "cannot reach the hub's relay; check spec.edge.hubURLs");
                }
                disconnect(HubState::Unreachable(format!("{url}: {error}")));
                let rounds = (failures - 1) / settings.urls.len() as u32;
                tokio::time::sleep(jittered((FIRST_RETRY * (1 << rounds.min(8))).min(MAX_RETRY))).await;
            }
        }
        std::future::pending().await
    }

    fn dialer(&self) -> Dialer {
        match std::fs::read_to_string(&self.proxy_file) {
            Ok(url) if !url.trim().is_empty() => self.dialer.with_proxy(PROXY_FILE, url.trim()),
            _ => self.dialer.clone(),
        }
    }
}

/// Returns why the connection has ended.
async fn serve(engine: &RefCell<Engine<Sockets>>, session: Session, url: &HubUrl) -> Error {
    let Session { stream, mut reader, observed_address } = session;
    let (outbox, heard_at) = (Outbox::new(NODE_BYTES, Total::default()), Cell::new(Instant::now()));
    with_engine(engine, |engine| {
        engine.output.hub = Some(outbox.clone());
        engine.set_hub(HubState::Connected(url.to_string()), Some(observed_address));
    });
    let (mut input, mut output) = tokio::io::split(stream);
    let read = async {
        loop {
            reader.fill(&mut input).await?;
            heard_at.set(Instant::now());
            with_engine(engine, |engine| {
                while let Some(frame) = reader.next()? {
                    if let Frame::Packet { from, packet, .. } = frame {
                        engine.receive_from_hub(from, packet);
                    }
                }
                std::io::Result::Ok(())
            })?;
            tokio::task::yield_now().await;
        }
    };
    let result: std::io::Result<()> = tokio::select! {
        result = read => result,
        result = outbox.write_to(&mut output) => result,
        () = wait_for_silence(engine, &outbox, &heard_at) => Ok(()),
    };
    result.map_or_else(Error::from, |()| "the hub has stopped answering".into())
}

/// Pings the hub when it is silent, and returns if that brings no answer.
async fn wait_for_silence(engine: &RefCell<Engine<Sockets>>, outbox: &Outbox, heard_at: &Cell<Instant>) {
    let mut pinged_at = heard_at.get();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let (has_sent, is_needed) =
            with_engine(engine, |engine| (std::mem::take(&mut engine.output.has_sent_to_hub), engine.relies_on_hub()));
        let interval = match (has_sent, is_needed) {
            (true, _) => BUSY_PING_INTERVAL,
            (false, true) => NEEDED_PING_INTERVAL,
            (false, false) => PING_INTERVAL,
        };
        let is_waiting = pinged_at > heard_at.get();
        if is_waiting && pinged_at.elapsed() >= PONG_TIMEOUT {
            return;
        }
        // The hub must hear from a node that only receives, too.
        if !is_waiting && (heard_at.get().elapsed() >= interval || pinged_at.elapsed() >= PING_INTERVAL) {
            outbox.push(Frame::Ping);
            pinged_at = Instant::now();
        }
    }
}
