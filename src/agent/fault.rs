//! What can be wrong on a node.

use std::{collections::BTreeMap, io, path::Path};

use crate::{
    daemon::health::{Health, Problem},
    util::text::clipped,
    wellknown::agent_report::{MAX_MESSAGE_BYTES, ReportedFault},
};

/// `reason` is for the Node's condition. `message` names the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub(super) fn to_report(&self) -> ReportedFault {
        ReportedFault { reason: self.reason.into(), message: clipped(&self.message, MAX_MESSAGE_BYTES) }
    }

    pub(super) fn unwritable(path: &Path, error: &io::Error) -> Self {
        let path = path.display();
        Self::new("FileError", format!("cannot write {path} ({error}); make its folder writable for the agent"))
    }

    pub(super) fn kernel(action: &str, error: &io::Error) -> Self {
        let cure = match error.kind() {
            io::ErrorKind::PermissionDenied => "give the agent the capability NET_ADMIN on the host's network",
            io::ErrorKind::Unsupported => "load the kernel module vxlan, or choose the backend host-gw",
            io::ErrorKind::AlreadyExists | io::ErrorKind::AddrInUse => {
                "remove whatever else uses this VNI and port, or choose others"
            }
            _ => "the agent keeps trying",
        };
        Self::new("KernelError", format!("cannot {action} ({error}); {cure}"))
    }
}

/// In the order in which their faults explain each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Lease,
    Tunnel,
    Rules,
    Sysctls,
    Cni,
    Routes,
    Iptables,
    SubnetFile,
    State,
}

impl Part {
    fn stops_pods(self) -> bool {
        self <= Self::Cni
    }
}

/// The standing fault of each part. Each is logged once.
pub struct Faults {
    health: Health,
    standing: BTreeMap<Part, (Problem, Option<Fault>)>,
}

impl Faults {
    pub fn new(health: Health) -> Self {
        Self { health, standing: BTreeMap::new() }
    }

    pub fn note<T>(&mut self, part: Part, outcome: Result<T, Fault>) -> Option<T> {
        let (problem, fault) = self.standing.entry(part).or_insert_with(|| (self.health.problem(), None));
        *fault = outcome.as_ref().err().cloned();
        problem.set(fault.as_ref().map(Fault::to_string));
        outcome.ok()
    }

    /// For what a normal start has to wait for, which is not logged as an error.
    pub fn note_wait(&mut self, part: Part, awaited: Fault) {
        let (problem, fault) = self.standing.entry(part).or_insert_with(|| (self.health.problem(), None));
        problem.wait(Some(awaited.to_string()));
        *fault = Some(awaited);
    }

    /// The first fault that lets new pods start.
    pub fn sparing_pods(&self) -> Option<&Fault> {
        self.standing.iter().filter(|(part, _)| !part.stops_pods()).find_map(|(_, (_, fault))| fault.as_ref())
    }

    /// The first reason why a new pod would have no working network.
    pub fn stopping_pods(&self) -> Option<&Fault> {
        self.standing.iter().filter(|(part, _)| part.stops_pods()).find_map(|(_, (_, fault))| fault.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_with_no_vxlan_is_told_from_missing_privileges() {
        use rustix::io::Errno;
        for (errno, cure) in [(Errno::OPNOTSUPP, "load the kernel module vxlan"), (Errno::PERM, "NET_ADMIN")] {
            assert!(Fault::kernel("make a device", &errno.into()).message.contains(cure));
        }
    }
}
