//! What can go wrong on the machine, and which of those errors keep new pods off the node.

use std::{collections::BTreeMap, io, path::Path};

use crate::{
    api::reasons::agent::AgentReason,
    daemon::health::{Health, Problem},
    util::text::clipped,
    wellknown::agent_report::{MAX_MESSAGE_BYTES, ReportedFault},
};

/// `message` names the cause and the remedy. The cause is kept as text, because errors are compared to decide whether
/// the Node needs a write.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct HostError {
    pub(super) reason: AgentReason,
    pub(super) message: String,
}

impl HostError {
    pub(super) fn new(reason: AgentReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub(super) fn unwritable(path: &Path, error: &io::Error) -> Self {
        let message = format!("cannot write {} ({error}); make its folder writable for the agent", path.display());
        Self::new(AgentReason::FileError, message)
    }

    pub(super) fn kernel(action: &str, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "give the agent the capability NET_ADMIN on the host's network",
            _ => "the agent keeps trying",
        };
        Self::kernel_with_remedy(action, error, remedy)
    }

    pub(super) fn kernel_with_remedy(action: &str, error: &io::Error, remedy: &str) -> Self {
        Self::new(AgentReason::KernelError, format!("cannot {action} ({error}); {remedy}"))
    }

    pub(super) fn to_report(&self) -> ReportedFault {
        let reason: &str = self.reason.into();
        ReportedFault { reason: reason.into(), message: clipped(&self.message, MAX_MESSAGE_BYTES) }
    }
}

/// An error in one subsystem often causes errors in the later ones, so the earliest is reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subsystem {
    Lease,
    Datapath,
    Nftables,
    Sysctls,
    Cni,
    Routes,
    Iptables,
    SubnetFile,
    StateFile,
}

impl Subsystem {
    fn blocks_pods(self) -> bool {
        self <= Self::Cni
    }
}

/// The last error of each subsystem. An error is logged once, and shows in `/readyz` while it lasts.
pub struct LastErrors {
    health: Health,
    by_subsystem: BTreeMap<Subsystem, (Problem, Option<HostError>)>,
}

impl LastErrors {
    pub fn new(health: Health) -> Self {
        Self { health, by_subsystem: BTreeMap::new() }
    }

    /// Sets or clears the subsystem's error, and passes on the value of a success.
    pub fn record<T>(&mut self, subsystem: Subsystem, result: Result<T, HostError>) -> Option<T> {
        let (problem, last_error) = self.entry(subsystem);
        *last_error = result.as_ref().err().cloned();
        problem.set(last_error.as_ref().map(HostError::to_string));
        result.ok()
    }

    /// For something that every normal start waits for. It is reported like an error, but not logged as one.
    pub fn record_wait(&mut self, subsystem: Subsystem, awaited: HostError) {
        let (problem, last_error) = self.entry(subsystem);
        problem.wait(Some(awaited.to_string()));
        *last_error = Some(awaited);
    }

    pub fn has(&self, subsystem: Subsystem) -> bool {
        self.first(|other| other == subsystem).is_some()
    }

    /// The first error that would leave a new pod without a working network.
    pub fn first_blocking(&self) -> Option<&HostError> {
        self.first(Subsystem::blocks_pods)
    }

    /// The first error in spite of which new pods can start.
    pub fn first_non_blocking(&self) -> Option<&HostError> {
        self.first(|subsystem| !subsystem.blocks_pods())
    }

    fn first(&self, include: impl Fn(Subsystem) -> bool) -> Option<&HostError> {
        let mut included = self.by_subsystem.iter().filter(|(subsystem, _)| include(**subsystem));
        included.find_map(|(_, (_, error))| error.as_ref())
    }

    fn entry(&mut self, subsystem: Subsystem) -> &mut (Problem, Option<HostError>) {
        self.by_subsystem.entry(subsystem).or_insert_with(|| (self.health.problem(), None))
    }
}
