//! Builds standard conditions that stay equal for as long as nothing changes.

use std::str::FromStr;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::{api, util::text::clipped};

pub const READY: &str = "Ready";
// The operator writes these condition types, and agents or `moorline status` act on them.
pub const ANNOUNCED: &str = "Announced";
pub const CONNECTED: &str = "Connected";
pub const EDGE_PROBLEM: &str = "MoorlineEdgeProblem";
pub const EDGE_SYNCED: &str = "MoorlineEdgeSynced";
pub const EXPIRED: &str = "Expired";
pub const EXHAUSTED: &str = "Exhausted";
pub const FOREIGN_ALLOCATOR: &str = "ForeignAllocator";

const MAX_MESSAGE_BYTES: usize = 2048;

/// The reasons that one resource's conditions and Events can have. The enums are in [`crate::api::reasons`].
pub trait Reason: Copy + Into<&'static str> + FromStr {}
impl<R: Copy + Into<&'static str> + FromStr> Reason for R {}

/// The state of one condition, without its times. A message says what is wrong and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate<R> {
    pub is_true: bool,
    pub reason: R,
    pub message: String,
}

impl<R> ConditionUpdate<R> {
    pub fn new_true(reason: R, message: impl Into<String>) -> Self {
        Self { is_true: true, reason, message: message.into() }
    }

    pub fn new_false(reason: R, message: impl Into<String>) -> Self {
        Self { is_true: false, reason, message: message.into() }
    }
}

/// Builds a status's conditions. A condition keeps its transition time from `previous` while its status is the same.
pub fn build<R: Reason>(
    previous: &[Condition],
    generation: i64,
    now: Timestamp,
    updates: impl IntoIterator<Item = (&'static str, ConditionUpdate<R>)>,
) -> Vec<Condition> {
    let condition = |(type_, update): (&str, ConditionUpdate<R>)| {
        let status = if update.is_true { "True" } else { "False" };
        let unchanged = find(previous, type_).filter(|condition| condition.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: update.reason.into().to_owned(),
            message: clipped(&update.message, MAX_MESSAGE_BYTES),
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or_else(|| stored(now), |old| old.last_transition_time.clone()),
        }
    };
    updates.into_iter().map(condition).collect()
}

/// The reason of a stored condition. `None` if the condition is absent, or has a reason that this release lacks.
pub fn reason_of<R: Reason>(conditions: &[Condition], type_: &str) -> Option<R> {
    find(conditions, type_)?.reason.parse().ok()
}

pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

pub fn is_true(conditions: &[Condition], type_: &str) -> bool {
    find(conditions, type_).is_some_and(|condition| condition.status == "True")
}

/// A time as the API server will give it back: in whole seconds.
pub fn stored(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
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

    #[derive(Clone, Copy, strum::IntoStaticStr, strum::EnumString)]
    enum TestReason {
        A,
        B,
        C,
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = build(&[], 1, at(10), [(READY, ConditionUpdate::new_false(TestReason::A, ""))]);
        let other_reason = build(&first, 2, at(20), [(READY, ConditionUpdate::new_false(TestReason::B, ""))]);
        let fixed = build(&other_reason, 2, at(30), [(READY, ConditionUpdate::new_true(TestReason::C, ""))]);
        let times = [first, other_reason, fixed].map(|conditions| conditions[0].last_transition_time.0);
        assert_eq!(times, [at(10), at(10), at(30)]);
    }
}
