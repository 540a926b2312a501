//! Kubernetes Events. They mark changes and never states, so that a settled cluster gets none.

use std::{
    collections::{HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
};

use k8s_openapi::api::core::v1::ObjectReference;
pub use kube::runtime::events::EventType;
use kube::runtime::events::{Event, Recorder, Reporter};

use crate::{
    k8s::{cluster::Cluster, error::ApiError, owner::Identity},
    util::text::clipped,
};

pub const REPORTER: &str = "moorline.dev/operator";
const MAX_NOTE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;
/// The recorder names an Event after its object and adds 17 characters. A name may have 253.
const MAX_NAME_BYTES: usize = 236;
const MAX_REMEMBERED_WARNINGS: usize = 16_384;

pub(super) async fn publish(
    cluster: &Cluster,
    replica: &str,
    about: Identity<'_>,
    type_: EventType,
    reason: &str,
    note: &str,
) -> Result<(), ApiError> {
    let name = about.name[..about.name.floor_char_boundary(MAX_NAME_BYTES)].trim_end_matches(['-', '.']);
    let regarding = ObjectReference {
        api_version: Some(about.kind.api_version.to_string()),
        kind: Some(about.kind.name.to_string()),
        namespace: about.namespace.map(String::from),
        name: Some(name.into()),
        uid: Some(about.uid.into()),
        ..ObjectReference::default()
    };
    let note = Some(clipped(note, MAX_NOTE_BYTES));
    let event = Event { type_, reason: reason.into(), note, action: "Reconcile".into(), secondary: None };
    let reporter = Reporter { controller: REPORTER.into(), instance: Some(clipped(replica, MAX_INSTANCE_BYTES)) };
    // A shared recorder would fold Events with the same reason into one series, and drop every note but the first.
    let recorder = Recorder::new(cluster.kube_client(), reporter);
    cluster.with_deadline(recorder.publish(&event, &regarding)).await
}

/// The most recent warnings, so that a lasting problem gets one Event and not one for each reconcile.
#[derive(Default)]
pub(super) struct SentWarnings {
    digests: HashSet<u64>,
    oldest_first: VecDeque<u64>,
}

fn digest(warning: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    warning.hash(&mut hasher);
    hasher.finish()
}

impl SentWarnings {
    /// Returns whether the warning is new.
    pub fn insert(&mut self, warning: impl Hash) -> bool {
        let digest = digest(warning);
        if !self.digests.insert(digest) {
            return false;
        }
        self.oldest_first.push_back(digest);
        if self.oldest_first.len() > MAX_REMEMBERED_WARNINGS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.digests.remove(&oldest);
        }
        true
    }

    /// Forgets a warning that could not be sent, so that the next reconcile tries again.
    pub fn remove(&mut self, warning: impl Hash) {
        let digest = digest(warning);
        self.digests.remove(&digest);
        self.oldest_first.retain(|other| *other != digest);
    }
}
