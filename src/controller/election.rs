//! Leader election on a Lease, by compare-and-swap and the monotonic clock alone.
//!
//! A leader trusts its lease for [`TRUSTED`] from the moment that it *sent* a renewal. A standby
//! waits for [`LEASE_DURATION`] from the moment that it *saw* one. So their clocks need not agree.
//! A leader in doubt steps down but does not exit, since it still serves DNS and the hub.

use std::{sync::Arc, time::Duration};

use http::Method;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::watch, time::Instant};

use crate::{
    daemon::{health::Health, metrics::Metrics},
    k8s::{
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind::LEASE,
        owner,
    },
};

pub const LEASE_NAME: &str = "moorline-operator";
const LEASE_DURATION: Duration = Duration::from_secs(15);
const TRUSTED: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const CALL_DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct LeaderState {
    /// Counts this replica's terms, so that work begun in one cannot write in the next.
    term: u64,
    trusted_until: Option<Instant>,
}

impl LeaderState {
    fn leads(&self) -> bool {
        self.trusted_until.is_some_and(|until| Instant::now() < until)
    }
}

/// One unbroken stretch as leader.
#[derive(Clone)]
pub struct Term {
    number: u64,
    state: watch::Receiver<LeaderState>,
    replica: Arc<str>,
}

impl Term {
    pub fn is_certain(&self) -> bool {
        let state = self.state.borrow();
        state.term == self.number && state.leads()
    }

    pub fn replica(&self) -> &str {
        &self.replica
    }

    async fn over(mut self) {
        while self.is_certain() {
            let until = self.state.borrow_and_update().trusted_until.unwrap_or_else(Instant::now);
            if let Ok(Err(_)) = tokio::time::timeout_at(until, self.state.changed()).await {
                return;
            }
        }
    }
}

#[derive(Clone)]
pub struct Leadership {
    state: watch::Receiver<LeaderState>,
    /// This process's name, unique among replicas and across restarts.
    pub replica: Arc<str>,
}

impl Leadership {
    /// Runs `work` from the start of each term, and drops it the moment that the lease is in doubt.
    pub async fn each_term<F: Future<Output = ()>>(&self, mut work: impl FnMut(Term) -> F) {
        let mut state = self.state.clone();
        while let Ok(number) = state.wait_for(LeaderState::leads).await.map(|state| state.term) {
            let term = Term { number, state: state.clone(), replica: self.replica.clone() };
            let work = work(term.clone());
            let work = async {
                work.await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = term.over() => {}
                () = work => {}
            }
        }
    }
}

pub struct Elector {
    cluster: Cluster,
    key: ObjectKey,
    replica: Arc<str>,
    state: watch::Sender<LeaderState>,
    is_leader: Gauge,
    /// The lease as last read or written, and when its holder was first seen to renew it so.
    seen: Option<(Lease, Instant)>,
}

impl Elector {
    pub fn new(cluster: &Cluster, metrics: &Metrics) -> (Self, Leadership) {
        let host = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        let replica: Arc<str> = format!("{}_{:08x}", host.as_deref().unwrap_or("moorline"), fastrand::u32(..)).into();
        let (sender, state) = watch::channel(LeaderState::default());
        let elector = Self {
            cluster: cluster.clone(),
            key: cluster.own_key(LEASE_NAME),
            replica: replica.clone(),
            state: sender,
            is_leader: metrics.register("leader", "Whether this replica leads", Gauge::default()),
            seen: None,
        };
        (elector, Leadership { state, replica })
    }

    /// With `elect` off it leads for ever with no lease, for an operator that runs alone.
    pub async fn run(&mut self, health: &Health, elect: bool) {
        if !elect {
            self.trust(Instant::now() + Duration::from_secs(u32::MAX.into()));
            return std::future::pending().await;
        }
        // An operator that could never lead must not look ready.
        let (mut problem, mut gate) = (health.problem(), Some(health.readiness_check("the leader's lease")));
        loop {
            let started = Instant::now();
            let outcome = tokio::time::timeout(CALL_DEADLINE, self.acquire_or_renew()).await;
            if let Some(gate) = gate.take_if(|_| matches!(outcome, Ok(Ok(_)))) {
                gate.mark_ready();
            }
            match outcome {
                Ok(Ok(true)) => {
                    problem.set(None);
                    self.trust(started + TRUSTED);
                    tokio::time::sleep_until(started + RENEW_EVERY).await;
                    continue;
                }
                Ok(Ok(false)) => {
                    problem.set(None);
                    self.step_down("another replica holds the lease");
                }
                Ok(Err(ApiError::Conflict(_))) => {}
                Ok(Err(error)) => problem.set(Some(error.to_string())),
                Err(_) => tracing::debug!("a call about the leader's lease took too long"),
            }
            if !self.state.borrow().leads() {
                self.step_down("the lease could not be renewed in time");
            }
            tokio::time::sleep_until(started + LOOK_EVERY).await;
        }
    }

    pub fn leads(&self) -> bool {
        self.state.borrow().leads()
    }

    /// Frees the lease, so that a standby need not wait for it to lapse.
    pub async fn resign(&mut self, why: &str) {
        self.step_down(why);
        let release = async {
            if self.seen.as_ref().is_some_and(|(lease, _)| self.is_ours(lease))
                && let Some(mut lease) = self.cluster.get::<Lease>(&LEASE, &self.key).await?
                && self.is_ours(&lease)
            {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.store(lease).await?;
            }
            Ok::<_, ApiError>(())
        };
        if !matches!(tokio::time::timeout(CALL_DEADLINE, release).await, Ok(Ok(()))) {
            tracing::warn!("could not free the leader's lease; a standby takes over when it lapses");
        }
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        holder(lease) == Some(&self.replica)
    }

    /// Returns whether the lease is now ours.
    async fn acquire_or_renew(&mut self) -> Result<bool, ApiError> {
        let found: Option<Lease> = self.cluster.get(&LEASE, &self.key).await?;
        if let Some(found) = &found
            && self.seen.as_ref().is_none_or(|(seen, _)| seen.spec != found.spec)
        {
            self.seen = Some((found.clone(), Instant::now()));
        }
        // A lease that was deleted is waited out too: its holder may still trust it.
        if let Some((lease, since)) = &self.seen
            && holder(lease).is_some_and(|holder| holder != &*self.replica)
            && since.elapsed() < LEASE_DURATION
        {
            return Ok(false);
        }
        let mut lease = found.unwrap_or_else(|| Lease { metadata: owner::labelled(&self.key), spec: None });
        let now = Some(MicroTime(Timestamp::now()));
        let is_renewal = self.is_ours(&lease);
        let old = lease.spec.take().unwrap_or_default();
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.replica.to_string()),
            lease_duration_seconds: LEASE_DURATION.as_secs().try_into().ok(),
            acquire_time: if is_renewal { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions.map_or(0, |count| count.saturating_add((!is_renewal).into())),
            ),
            ..LeaseSpec::default()
        });
        self.store(lease).await.map(|()| true)
    }

    async fn store(&mut self, lease: Lease) -> Result<(), ApiError> {
        let (method, path) = match lease.metadata.resource_version {
            Some(_) => (Method::PUT, LEASE.object_path(&self.key)),
            None => (Method::POST, LEASE.collection_path(self.key.namespace())),
        };
        let json = self.cluster.call(Call::with_body(&LEASE, method, path, &lease)?).await?;
        self.seen = Some((serde_json::from_str(&json)?, Instant::now()));
        Ok(())
    }

    fn trust(&self, until: Instant) {
        self.state.send_modify(|state| {
            if !state.leads() {
                state.term += 1;
                tracing::info!(replica = &*self.replica, "leading");
            }
            state.trusted_until = Some(until);
        });
        self.is_leader.set(1);
    }

    fn step_down(&self, why: &str) {
        if self.state.send_if_modified(|state| state.trusted_until.take().is_some()) {
            tracing::info!("no longer leading: {why}");
        }
        self.is_leader.set(0);
    }
}

/// The replica that leads, as an onlooker can tell from the lease and the wall clock.
pub async fn leader(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    let lease: Option<Lease> = cluster.get(&LEASE, &cluster.own_key(LEASE_NAME)).await?;
    let is_fresh = |lease: &&Lease| {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        // Twice the duration, to allow for clocks that differ a little.
        renewed.is_some_and(|renewed| Timestamp::now() - 2 * LEASE_DURATION < renewed.0)
    };
    Ok(lease.as_ref().filter(is_fresh).and_then(holder).map(String::from))
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
