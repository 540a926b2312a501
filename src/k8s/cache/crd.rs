//! Distinguishes the deletions that a user asked for from those that follow from deleting a whole CRD.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::k8s::{
    cluster::Cluster,
    error::ApiError,
    key::ObjectKey,
    kind::{CRD, Kind},
    request::ApiRequest,
};

/// How long a restore is given to bring objects back, before their absence counts as a deletion.
pub const RESTORE_GRACE: Duration = Duration::from_secs(600);

/// The end of the grace period that begins at `start`, which is usually an object's creation time.
pub fn end_of_restore_grace(start: Timestamp) -> Timestamp {
    start.checked_add(RESTORE_GRACE).unwrap_or(Timestamp::MAX)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum CrdState {
    /// Not read yet, or the role of an earlier release does not allow reading it.
    #[default]
    Unknown,
    Absent,
    Terminating {
        since: Timestamp,
    },
    Installed {
        uid: String,
        created: Timestamp,
    },
}

impl CrdState {
    /// Asks the API server directly, because a watch of the CRD may lag behind the deletions of its objects.
    pub async fn read(cluster: &Cluster, kind: &Kind) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct Crd {
            metadata: ObjectMeta,
        }
        let request = ApiRequest::get_metadata(&CRD, &ObjectKey::global(kind.to_string()))?;
        let metadata = match cluster.call(request).await {
            Ok(json) => serde_json::from_str::<Crd>(&json)?.metadata,
            Err(ApiError::NotFound(_)) => return Ok(Self::Absent),
            Err(error) => return Err(error),
        };
        Ok(match metadata.deletion_timestamp {
            Some(since) => Self::Terminating { since: since.0 },
            None => Self::Installed {
                uid: metadata.uid.unwrap_or_default(),
                created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            },
        })
    }
}

/// What a watch knows about the CRD of its kind.
#[derive(Clone, Default)]
pub struct CrdHistory {
    pub current: CrdState,
    /// The CRD as it was when the cached objects were listed.
    listed_under: CrdState,
    /// When the objects of a deleted CRD stop being retained.
    pub retained_until: Option<Instant>,
}

impl CrdHistory {
    /// Whether the CRD of the cached objects has been deleted, even if another has taken its place.
    pub fn was_deleted(&self) -> bool {
        match (&self.listed_under, &self.current) {
            (_, CrdState::Absent | CrdState::Terminating { .. }) => true,
            (CrdState::Unknown, _) | (_, CrdState::Unknown) => false,
            (then, now) => then != now,
        }
    }

    /// Whether the deletion of the CRD is why an object is deleted. If the object's deletion began first, it is not.
    pub fn explains_deletion(&self, object_deleted: Option<Timestamp>) -> bool {
        match (&self.current, object_deleted) {
            (CrdState::Terminating { since }, Some(object_deleted)) => object_deleted >= *since,
            _ => self.was_deleted(),
        }
    }

    pub fn finish_list(&mut self, now: Instant) {
        if self.was_deleted() {
            self.retained_until = matches!(self.current, CrdState::Installed { .. }).then(|| now + RESTORE_GRACE);
        }
        self.listed_under = self.current.clone();
    }
}

/// The object as it was before its deletion began.
pub fn without_deletion_mark(json: &str) -> serde_json::Result<String> {
    let mut object: Value = serde_json::from_str(json)?;
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("deletionTimestamp");
    }
    Ok(object.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn installed(uid: &str) -> CrdState {
        CrdState::Installed { uid: uid.into(), created: Timestamp::UNIX_EPOCH }
    }

    #[test]
    fn only_a_deleted_crd_explains_a_deletion() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let terminating = || CrdState::Terminating { since: at(10) };
        for (listed_under, current, object_deleted, expected) in [
            (installed("a"), installed("a"), Some(at(10)), false),
            (installed("a"), installed("b"), None, true),
            (installed("a"), CrdState::Absent, None, true),
            (installed("a"), terminating(), Some(at(10)), true),
            (installed("a"), terminating(), Some(at(9)), false),
            (terminating(), installed("b"), None, true),
            (CrdState::Unknown, installed("a"), None, false),
            (CrdState::Unknown, CrdState::Unknown, None, false),
        ] {
            let history = CrdHistory { listed_under, current, retained_until: None };
            let CrdHistory { listed_under, current, .. } = &history;
            assert_eq!(history.explains_deletion(object_deleted), expected, "{listed_under:?} to {current:?}");
        }
    }

    #[test]
    fn the_grace_runs_from_the_return_of_the_crd() {
        let (mut history, start) = (CrdHistory::default(), Instant::now());
        let mut list = |current, minute: u64| {
            history.current = current;
            history.finish_list(start + Duration::from_secs(60 * minute));
            history.retained_until.map(|until| (until - start).as_secs() / 60)
        };
        assert_eq!(list(installed("a"), 0), None);
        assert_eq!(list(CrdState::Terminating { since: Timestamp::UNIX_EPOCH }, 1), None);
        assert_eq!(list(installed("b"), 30), Some(40));
        assert_eq!(list(installed("b"), 35), Some(40));
    }
}
