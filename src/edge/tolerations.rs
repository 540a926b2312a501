//! Plans a pod's tolerations. Kubernetes lets none be removed, so they are lengthened and shortened again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;

const OUTAGE_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
const NO_EXECUTE: &str = "NoExecute";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tolerations {
    pub list: Vec<Toleration>,
    /// For each taint whose toleration is lengthened, the seconds that the pod came with.
    pub original: BTreeMap<String, i64>,
}

fn tolerates(toleration: &Toleration, taint: &str) -> bool {
    let is_or_empty = |field: &Option<String>, value| field.as_deref().is_none_or(|set| set.is_empty() || set == value);
    is_or_empty(&toleration.effect, NO_EXECUTE)
        && is_or_empty(&toleration.key, taint)
        && (toleration.operator.as_deref() == Some("Exists") || is_or_empty(&toleration.value, ""))
}

impl Tolerations {
    /// The longest of the tolerations that were lengthened, or 0.
    pub fn lengthened_to(&self) -> i64 {
        let seconds =
            |taint: &String| self.list.iter().find(|toleration| tolerates(toleration, taint))?.toleration_seconds;
        self.original.keys().filter_map(seconds).max().unwrap_or(0)
    }

    /// What makes the pod outlast an outage of `seconds`, and never less than it came with.
    pub fn lasting(&self, seconds: u32) -> Self {
        let mut planned = self.clone();
        for taint in OUTAGE_TAINTS {
            // Eviction goes by the first that matches, and is at once if none does.
            let first = planned.list.iter_mut().find(|toleration| tolerates(toleration, taint));
            let original = planned.original.remove(taint);
            let Some(present) = first.as_ref().map_or(Some(0), |first| first.toleration_seconds) else { continue };
            let original = original.unwrap_or(present);
            let wanted = if seconds == 0 { original } else { original.max(seconds.into()) };
            if wanted != original {
                planned.original.insert(taint.into(), original);
            }
            match first.filter(|first| first.key.as_deref() == Some(taint)) {
                Some(first) => first.toleration_seconds = Some(wanted),
                None if wanted == present => {}
                None => planned.list.insert(
                    0,
                    Toleration {
                        key: Some(taint.into()),
                        operator: Some("Exists".into()),
                        effect: Some(NO_EXECUTE.into()),
                        toleration_seconds: Some(wanted),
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
    fn tolerations_are_lengthened_changed_and_given_back_as_they_were() {
        let usual = pod(&OUTAGE_TAINTS.map(|taint| (Some(taint), Some(300))));
        let lengthened = usual.lasting(9000);
        assert_eq!(seconds(&lengthened), [Some(9000); 2]);
        assert_eq!(lengthened.lasting(9000), lengthened);
        assert_eq!(seconds(&lengthened.lasting(600)), [Some(600); 2]);
        assert_eq!(lengthened.lasting(600).lasting(0), usual);
    }

    #[test]
    fn a_pod_that_lasts_longer_by_itself_is_left_alone() {
        for patient in [pod(&[(None, None)]), pod(&[(None, Some(99_999))])] {
            assert_eq!(patient.lasting(9000), patient);
        }
    }

    #[test]
    fn a_toleration_of_every_taint_is_not_lengthened_for_the_others() {
        let lengthened = pod(&[(None, Some(60))]).lasting(9000);
        assert_eq!(seconds(&lengthened), [Some(9000), Some(9000), Some(60)]);
        assert_eq!(seconds(&lengthened.lasting(0)), [Some(60); 3]);
    }
}
