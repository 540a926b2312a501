//! Decides an EdgeSync's `Ready` condition.

use std::collections::BTreeSet;

use super::Name;
use crate::{
    api::reasons::edge::EdgeSyncReason as Reason,
    controller::conditions::ConditionUpdate,
    edge::{budget::Budget, site::MAX_LINKED_NODES},
    k8s::error::ApiError,
};

const MAX_NAMED_SITES: usize = 8;

pub type Ready = ConditionUpdate<Reason>;

#[derive(Clone, PartialEq)]
pub struct Readiness {
    /// The generation of the EdgeSync that the condition describes.
    pub generation: i64,
    pub condition: Ready,
}

/// The problems that affect every EdgeSync.
pub struct HubProblems {
    pub watch_error: Option<ApiError>,
    /// The API server has been answering 429 for long enough to report it.
    pub is_long_throttled: bool,
    /// A namespace or a site is over its limit.
    pub over_limit: Option<Ready>,
}

/// `sources` is the condition of the EdgeSync's own sources, or `None` while they are syncing. Returns `None` if there
/// is nothing to report yet.
pub fn ready_condition(spec_error: Option<&str>, problems: &HubProblems, sources: Option<Ready>) -> Option<Ready> {
    if let Some(error) = spec_error {
        return Some(Ready::new_false(Reason::Invalid, error));
    }
    if let Some(error) = &problems.watch_error {
        return Some(Ready::new_false(Reason::WatchFailed, error.to_string()));
    }
    match sources {
        Some(failure) if !failure.is_true => Some(failure),
        _ if problems.is_long_throttled => Some(Ready::new_false(
            Reason::Throttled,
            "The API server keeps answering the operator's watches with 429, so changes reach the nodes late. Their \
             sessions and copies stay. Check the API server's load, and its priority and fairness settings.",
        )),
        Some(serving) => Some(problems.over_limit.clone().unwrap_or(serving)),
        None => None,
    }
}

pub fn over_limit(budget: &Budget) -> Option<Ready> {
    let namespaces = budget.namespaces_over_limit();
    if namespaces.is_empty() {
        return None;
    }
    let message = format!(
        "These namespaces exceed the hub's memory limit ({} MiB for one namespace, and twice that for all): {}. Their \
         objects beyond the limit are not sent, nor are the pods that need those. The rest is served. Mount less, or \
         raise spec.namespaceLimitMiB and the operator's memory limit.",
        budget.limit_mib(),
        namespaces.join(", ")
    );
    Some(Ready::new_false(Reason::NamespaceOverLimit, message))
}

pub fn sites_too_large(sites: &BTreeSet<Name>) -> Option<Ready> {
    if sites.is_empty() {
        return None;
    }
    let named: Vec<&str> = sites.iter().take(MAX_NAMED_SITES).map(|site| &**site).collect();
    let message = format!(
        "These sites have more than {MAX_LINKED_NODES} nodes: {}. Only the oldest {MAX_LINKED_NODES} of each keep each \
         other's endpoints current offline. Split the site by giving its nodes different values of that label.",
        named.join(", ")
    );
    Some(Ready::new_false(Reason::SiteTooLarge, message))
}

#[cfg(test)]
mod tests {
    use super::{Reason::*, *};

    #[test]
    fn the_most_specific_problem_wins() {
        let reason = |spec_error, watch_error, is_long_throttled, sources: Option<Reason>| {
            let over_limit = Some(Ready::new_false(NamespaceOverLimit, ""));
            let sources = sources.map(|reason| Ready { is_true: reason == Serving, reason, message: String::new() });
            let problems = HubProblems { watch_error, is_long_throttled, over_limit };
            ready_condition(spec_error, &problems, sources).map(|ready| ready.reason)
        };
        assert_eq!(reason(Some("bad"), Some(ApiError::Gone), true, Some(ExtraUnknown)), Some(Invalid));
        assert_eq!(reason(None, Some(ApiError::Gone), true, Some(ExtraUnknown)), Some(WatchFailed));
        assert_eq!(reason(None, None, true, Some(ExtraUnknown)), Some(ExtraUnknown));
        assert_eq!(reason(None, None, true, Some(Serving)), Some(Throttled));
        assert_eq!(reason(None, None, true, None), Some(Throttled));
        assert_eq!(reason(None, None, false, Some(Serving)), Some(NamespaceOverLimit));
        assert_eq!(reason(None, None, false, None), None);
    }
}
