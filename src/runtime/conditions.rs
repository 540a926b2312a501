//! Builds standard conditions that stay equal for as long as nothing changes.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::api;

pub const READY: &str = "Ready";
// The operator writes these, and agents or `moorline status` act on them.
pub const ANNOUNCED: &str = "Announced";
pub const CONNECTED: &str = "Connected";
pub const EDGE_SYNCED: &str = "MoorlineEdgeSynced";
pub const PEERS_DOWN: &str = "PeersDown";
pub const NO_AGENT: &str = "NoAgent";
pub const BAD_ANNOUNCEMENT: &str = "BadAnnouncement";
pub const EXPIRED: &str = "Expired";
pub const OVERLAP: &str = "Overlap";
pub const EXHAUSTED: &str = "Exhausted";
pub const FOREIGN_ALLOCATOR: &str = "ForeignAllocator";

const MAX_MESSAGE_BYTES: usize = 2048;

/// Whether a condition holds, and why. A message says what is wrong and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: false, reason, message: message.into() }
    }
}

/// A condition keeps its transition time from `previous` while its status stays the same.
pub fn build(
    previous: &[Condition],
    generation: i64,
    now: Timestamp,
    verdicts: impl IntoIterator<Item = (&'static str, Verdict)>,
) -> Vec<Condition> {
    let condition = |(type_, verdict): (&str, Verdict)| {
        let status = if verdict.holds { "True" } else { "False" };
        let unchanged = find(previous, type_).filter(|condition| condition.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: verdict.reason.into(),
            message: clipped(&verdict.message, MAX_MESSAGE_BYTES),
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or_else(|| stored(now), |old| old.last_transition_time.clone()),
        }
    };
    verdicts.into_iter().map(condition).collect()
}

pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

pub fn holds(conditions: &[Condition], type_: &str) -> bool {
    find(conditions, type_).is_some_and(|condition| condition.status == "True")
}

/// A time as the API server will give it back: in whole seconds.
pub fn stored(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

pub fn clipped(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(max_bytes.saturating_sub(3))])
}

/// The status of one of our resources.
pub trait Status: serde::Serialize + PartialEq {
    fn conditions(&self) -> &[Condition];
}

macro_rules! impl_status {
    ($($status:ident),*) => {$(
        impl Status for api::$status {
            fn conditions(&self) -> &[Condition] {
                &self.conditions
            }
        }
    )*};
}
impl_status!(
    DnsBindingStatus,
    DnsProviderStatus,
    EdgeSyncStatus,
    MoorlineConfigStatus,
    SubnetLeaseStatus,
    SubnetPoolStatus
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = build(&[], 1, at(10), [(READY, Verdict::no("A", ""))]);
        let other_reason = build(&first, 2, at(20), [(READY, Verdict::no("B", ""))]);
        let mended = build(&other_reason, 2, at(30), [(READY, Verdict::yes("C", ""))]);
        let times = [first, other_reason, mended].map(|conditions| conditions[0].last_transition_time.0);
        assert_eq!(times, [at(10), at(10), at(30)]);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(clipped("ééééé", 8), "éé...");
    }
}
