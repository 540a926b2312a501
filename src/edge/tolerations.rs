//! Computes the tolerations that let a pod outlast an outage. Kubernetes does not allow a pod's tolerations to be
//! removed, so they are extended, and later shortened again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;

const OUTAGE_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
const NO_EXECUTE: &str = "NoExecute";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tolerations {
    pub list: Vec<Toleration>,
    /// For each taint whose toleration is extended, the seconds that the pod had at first.
    pub original: BTreeMap<String, i64>,
}

fn tolerates(toleration: &Toleration, taint: &str) -> bool {
    let is_or_empty = |field: &Option<String>, value| field.as_deref().is_none_or(|set| set.is_empty() || set == value);
    is_or_empty(&toleration.effect, NO_EXECUTE)
        && is_or_empty(&toleration.key, taint)
        && (toleration.operator.as_deref() == Some("Exists") || is_or_empty(&toleration.value, ""))
}

impl Tolerations {
    /// The longest of the tolerations that were extended, or 0.
    pub fn extended_to(&self) -> i64 {
        let seconds =
            |taint: &String| self.list.iter().find(|toleration| tolerates(toleration, taint))?.toleration_seconds;
        self.original.keys().filter_map(seconds).max().unwrap_or(0)
    }

    /// The tolerations for an outage of `seconds`, but never shorter than the original ones. 0 reverts to those.
    pub fn for_outage(&self, seconds: u32) -> Self {
        let mut planned = self.clone();
        for taint in OUTAGE_TAINTS {
            let original = planned.original.remove(taint);
            // Kubernetes goes by the first toleration that matches, and evicts at once if none does.
            let first = planned.list.iter_mut().find(|toleration| tolerates(toleration, taint));
            let current = match &first {
                None => 0,
                Some(Toleration { toleration_seconds: Some(seconds), .. }) => *seconds,
                // The pod tolerates the taint for ever.
                Some(_) => continue,
            };
            let original = original.unwrap_or(current);
            let desired = if seconds == 0 { original } else { original.max(seconds.into()) };
            if desired != original {
                planned.original.insert(taint.into(), original);
            }
            // A toleration with no key also matches other taints, so it is left alone, and a new one goes before it.
            match first.filter(|first| first.key.as_deref() == Some(taint)) {
                Some(first) => first.toleration_seconds = Some(desired),
                None if desired == current => {}
                None => planned.list.insert(
                    0,
                    Toleration {
                        key: Some(taint.into()),
                        operator: Some("Exists".into()),
                        effect: Some(NO_EXECUTE.into()),
                        toleration_seconds: Some(desired),
                        value: None,
                    },
                ),
            }
        }
        planned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(tolerations: &[(Option<&str>, Option<i64>)]) -> Tolerations {
        let toleration = |(key, seconds): &(Option<&str>, Option<i64>)| Toleration {
            key: key.map(String::from),
            operator: Some("Exists".into()),
            effect: Some(NO_EXECUTE.into()),
            toleration_seconds: *seconds,
            value: None,
        };
        Tolerations { list: tolerations.iter().map(toleration).collect(), original: BTreeMap::new() }
    }

    fn seconds(tolerations: &Tolerations) -> Vec<Option<i64>> {
        tolerations.list.iter().map(|toleration| toleration.toleration_seconds).collect()
    }

    #[test]
    fn extending_can_be_undone() {
        let usual = pod(&OUTAGE_TAINTS.map(|taint| (Some(taint), Some(300))));
        let extended = usual.for_outage(9000);
        assert_eq!(seconds(&extended), [Some(9000); 2]);
        assert_eq!(extended.for_outage(9000), extended);
        assert_eq!(seconds(&extended.for_outage(600)), [Some(600); 2]);
        assert_eq!(extended.for_outage(600).for_outage(0), usual);
    }

    #[test]
    fn a_longer_toleration_is_left_alone() {
        for tolerant in [pod(&[(None, None)]), pod(&[(None, Some(99_999))])] {
            assert_eq!(tolerant.for_outage(9000), tolerant);
        }
    }

    #[test]
    fn a_wildcard_toleration_is_not_extended() {
        let extended = pod(&[(None, Some(60))]).for_outage(9000);
        assert_eq!(seconds(&extended), [Some(9000), Some(9000), Some(60)]);
        assert_eq!(seconds(&extended.for_outage(0)), [Some(60); 3]);
    }
}
