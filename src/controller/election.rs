//! Leader election on a Lease, by compare-and-swap and the monotonic clock alone.
//!
//! A leader trusts its lease for [`RENEW_DEADLINE`] from the moment that it *sent* a renewal. A standby
//! waits for [`LEASE_DURATION`] from the moment that it *saw* one. So their clocks need not agree.
//! A leader in doubt steps down but does not exit, since it still serves DNS and the hub.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::watch, time::Instant};

use crate::{
    daemon::{health::Health, metrics::Metrics},
    k8s::{cluster::Cluster, error::ApiError, key::ObjectKey, kind::LEASE, owner, request::ApiRequest},
};

pub const LEASE_NAME: &str = "moorline-operator";
const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_PERIOD: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_secs(1);
const CALL_DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct LeaderState {
    /// Counts this replica's terms, so that work begun in one term cannot write in the next.
    term: u64,
    valid_until: Option<Instant>,
}

impl LeaderState {
    fn is_leader(&self) -> bool {
        self.valid_until.is_some_and(|until| Instant::now() < until)
    }
}

/// One uninterrupted period as leader.
#[derive(Clone)]
pub struct Term {
    number: u64,
    state: watch::Receiver<LeaderState>,
    replica: Arc<str>,
}

impl Term {
    pub fn is_valid(&self) -> bool {
        let state = self.state.borrow();
        state.term == self.number && state.is_leader()
    }

    pub fn replica(&self) -> &str {
        &self.replica
    }

    async fn ended(mut self) {
        while self.is_valid() {
            let until = self.state.borrow_and_update().valid_until.unwrap_or_else(Instant::now);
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
        while let Ok(number) = state.wait_for(LeaderState::is_leader).await.map(|state| state.term) {
            let term = Term { number, state: state.clone(), replica: self.replica.clone() };
            let work = work(term.clone());
            let work = async {
                work.await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = term.ended() => {}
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
    gauge: Gauge,
    /// The lease as last read or written, and when it was first seen with this spec.
    observed: Option<(Lease, Instant)>,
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
            gauge: metrics.register("leader", "Whether this replica leads", Gauge::default()),
            observed: None,
        };
        (elector, Leadership { state, replica })
    }

    /// Acquires and renews the lease for ever. With `elect` off, this replica is the leader without any lease.
    pub async fn run(&mut self, health: &Health, elect: bool) {
        if !elect {
            self.lead_until(Instant::now() + Duration::from_secs(u32::MAX.into()));
            return std::future::pending().await;
        }
        // An operator that could never lead must not look ready.
        let (mut problem, mut readiness) = (health.problem(), Some(health.readiness_check("the leader's lease")));
        loop {
            let started = Instant::now();
            let outcome = tokio::time::timeout(CALL_DEADLINE, self.acquire_or_renew()).await;
            if let Some(readiness) = readiness.take_if(|_| matches!(outcome, Ok(Ok(_)))) {
                readiness.mark_ready();
            }
            match outcome {
                Ok(Ok(true)) => {
                    problem.set(None);
                    self.lead_until(started + RENEW_DEADLINE);
                    tokio::time::sleep_until(started + RENEW_PERIOD).await;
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
            if !self.state.borrow().is_leader() {
                self.step_down("the lease could not be renewed in time");
            }
            tokio::time::sleep_until(started + RETRY_PERIOD).await;
        }
    }

    pub fn is_leader(&self) -> bool {
        self.state.borrow().is_leader()
    }

    /// Frees the lease, so that a standby need not wait for it to expire.
    pub async fn resign(&mut self, why: &str) {
        self.step_down(why);
        let release = async {
            if self.observed.as_ref().is_some_and(|(lease, _)| self.is_ours(lease))
                && let Some(mut lease) = self.cluster.get::<Lease>(&LEASE, &self.key).await?
                && self.is_ours(&lease)
            {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.store(lease).await?;
            }
            Ok::<_, ApiError>(())
        };
        if !matches!(tokio::time::timeout(CALL_DEADLINE, release).await, Ok(Ok(()))) {
            tracing::warn!("could not free the leader's lease; a standby takes over when it expires");
        }
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        holder(lease) == Some(&self.replica)
    }

    /// Returns whether the lease is now ours.
    async fn acquire_or_renew(&mut self) -> Result<bool, ApiError> {
        let found: Option<Lease> = self.cluster.get(&LEASE, &self.key).await?;
        if let Some(found) = &found
            && self.observed.as_ref().is_none_or(|(observed, _)| observed.spec != found.spec)
        {
            self.observed = Some((found.clone(), Instant::now()));
        }
        // A lease that was deleted must expire too, because its holder may not have noticed yet.
        if let Some((lease, since)) = &self.observed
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
        let request = match lease.metadata.resource_version {
            Some(_) => ApiRequest::replace(&LEASE, &self.key, &lease)?,
            None => ApiRequest::create(&LEASE, self.key.namespace(), &lease)?,
        };
        let json = self.cluster.call(request).await?;
        self.observed = Some((serde_json::from_str(&json)?, Instant::now()));
        Ok(())
    }

    fn lead_until(&self, until: Instant) {
        self.state.send_modify(|state| {
            if !state.is_leader() {
                state.term += 1;
                tracing::info!(replica = &*self.replica, "leading");
            }
            state.valid_until = Some(until);
        });
        self.gauge.set(1);
    }

    fn step_down(&self, why: &str) {
        if self.state.send_if_modified(|state| state.valid_until.take().is_some()) {
            tracing::info!(cause = why, "no longer leading");
        }
        self.gauge.set(0);
    }
}

/// The replica that leads, as far as another process can tell from the lease and the wall clock.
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

#[cfg(test)]
impl Elector {
    pub fn already_leading(cluster: &Cluster, metrics: &Metrics) -> (Self, Term) {
        let (elector, Leadership { state, replica }) = Self::new(cluster, metrics);
        elector.lead_until(Instant::now() + Duration::from_secs(3600));
        (elector, Term { number: 1, state, replica })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use http::{Method, StatusCode};
    use parking_lot::Mutex;
    use serde_json::{Value, json};
    use tokio::time::timeout;

    use super::*;

    /// One replica's connection to a Lease with compare-and-swap. Set the flag to cut the replica off.
    fn replica(lease: &Arc<Mutex<Option<Value>>>) -> (Elector, Leadership, Arc<AtomicBool>) {
        let (lease, cut_off) = (lease.clone(), Arc::new(AtomicBool::new(false)));
        let is_cut_off = cut_off.clone();
        let cluster = Cluster::fake(move |method, mut body| {
            let mut lease = lease.lock();
            let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
            if is_cut_off.load(Ordering::Relaxed) {
                (StatusCode::SERVICE_UNAVAILABLE, Value::Null)
            } else if method == Method::GET {
                let not_found = json!({"message": "not found", "details": {"name": LEASE_NAME}});
                lease.clone().map_or((StatusCode::NOT_FOUND, not_found), |lease| (StatusCode::OK, lease))
            } else if lease.as_ref().map_or(Value::Null, version) != version(&body) {
                (StatusCode::CONFLICT, Value::Null)
            } else {
                body["metadata"]["resourceVersion"] = fastrand::u64(..).to_string().into();
                (StatusCode::OK, lease.insert(body).clone())
            }
        });
        let (elector, leadership) = Elector::new(&cluster, &Metrics::default());
        (elector, leadership, cut_off)
    }

    /// Runs the electors together for some seconds of paused time, and returns which of them lead then.
    async fn run_for(seconds: u64, [first, second]: [&mut Elector; 2]) -> [bool; 2] {
        let health = Health::default();
        let both = async { tokio::join!(biased; first.run(&health, true), second.run(&health, true)) };
        let _ = timeout(Duration::from_secs(seconds), both).await;
        [first.is_leader(), second.is_leader()]
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_is_cut_off_stops_before_the_standby_starts() {
        let lease = Arc::default();
        let ((mut first, _, cut_off), (mut second, ..)) = (replica(&lease), replica(&lease));
        assert_eq!(run_for(61, [&mut first, &mut second]).await, [true, false]);
        cut_off.store(true, Ordering::Relaxed);
        assert_eq!(run_for(11, [&mut first, &mut second]).await, [false, false]);
        assert_eq!(run_for(7, [&mut first, &mut second]).await, [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_standby_takes_over_at_once_from_a_leader_that_resigns() {
        let lease = Arc::default();
        let ((mut first, _, cut_off), (mut second, ..)) = (replica(&lease), replica(&lease));
        run_for(5, [&mut first, &mut second]).await;
        first.resign("the test says so").await;
        cut_off.store(true, Ordering::Relaxed);
        assert_eq!(run_for(1, [&mut first, &mut second]).await, [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_deleted_lease_must_still_expire() {
        let lease = Arc::default();
        let ((mut first, _, cut_off), (mut second, ..)) = (replica(&lease), replica(&lease));
        run_for(5, [&mut first, &mut second]).await;
        cut_off.store(true, Ordering::Relaxed);
        lease.lock().take();
        assert_eq!(run_for(5, [&mut first, &mut second]).await, [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_term_stays_over_when_the_next_begins() {
        let (elector, term) = Elector::already_leading(&replica(&Arc::default()).0.cluster, &Metrics::default());
        assert!(term.is_valid());
        elector.step_down("the test says so");
        elector.lead_until(Instant::now() + RENEW_DEADLINE);
        assert!(elector.is_leader() && !term.is_valid());
    }
}
