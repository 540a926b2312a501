//! Kubernetes Events, for changes and never for states, so that a settled cluster gets none.

use std::{
    collections::{HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
};

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};

use crate::{k8s::owner::Identity, util::text::clipped};

pub const REPORTER: &str = "moorline.dev/operator";
const MAX_NOTE_BYTES: usize = 1024;
const MAX_REMEMBERED: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

pub fn event(about: Identity, severity: Severity, reason: &str, note: &str, replica: &str) -> Event {
    let stem = about.stem();
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{stem}.{:016x}", fastrand::u64(..))),
            // The API server insists on this one for cluster-scoped objects.
            namespace: Some(about.namespace.unwrap_or("default").into()),
            ..ObjectMeta::default()
        },
        regarding: Some(ObjectReference {
            api_version: Some(about.kind.api_version.to_string()),
            kind: Some(about.kind.name.to_string()),
            namespace: about.namespace.map(String::from),
            name: Some(about.name.into()),
            uid: Some(about.uid.into()),
            ..ObjectReference::default()
        }),
        type_: Some(format!("{severity:?}")),
        action: Some("Reconcile".into()),
        reason: Some(reason.into()),
        note: Some(clipped(note, MAX_NOTE_BYTES)),
        event_time: Some(MicroTime(Timestamp::now())),
        reporting_controller: Some(REPORTER.into()),
        reporting_instance: Some(clipped(replica, 128)),
        ..Event::default()
    }
}

/// The most recent warnings, so that a standing fault is announced once.
#[derive(Default)]
pub struct Announced {
    known: HashSet<u64>,
    order: VecDeque<u64>,
}

fn digest(warning: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    warning.hash(&mut hasher);
    hasher.finish()
}

impl Announced {
    pub fn is_new(&mut self, warning: impl Hash) -> bool {
        let digest = digest(warning);
        if !self.known.insert(digest) {
            return false;
        }
        self.order.push_back(digest);
        if self.order.len() > MAX_REMEMBERED
            && let Some(oldest) = self.order.pop_front()
        {
            self.known.remove(&oldest);
        }
        true
    }

    /// For a warning that could not be sent, so that the next reconcile tries again.
    pub fn forget(&mut self, warning: impl Hash) {
        let digest = digest(warning);
        self.known.remove(&digest);
        self.order.retain(|other| *other != digest);
    }
}
