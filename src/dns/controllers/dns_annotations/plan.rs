//! Decides which of an object's children to create, update and delete.

use std::{collections::HashSet, sync::Arc};

use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        budget,
        model::status_is_current,
        sources::{
            Rules, Surroundings,
            children::Children,
            desired::DesiredBinding,
            parent::{Details, Parent, ParentKind},
        },
        views::CachedBinding,
    },
    k8s::key::ObjectKey,
};

/// Each warning is an Event, and one annotation can hold thousands of bad names.
const MAX_WARNINGS: usize = 8;

pub struct Observed<'a, 'b> {
    pub kind: ParentKind,
    /// `None` if the object is gone, or asks for nothing.
    pub parent: Option<&'a Parent>,
    pub children: &'a [Arc<CachedBinding>],
    pub around: &'b Surroundings,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub warnings: Vec<(DnsReason, String)>,
    pub ensure: Vec<DesiredChild>,
    pub prune: Vec<StaleChild<'a>>,
}

pub struct DesiredChild {
    pub key: ObjectKey,
    pub role: String,
    pub spec: DnsBindingSpec,
}

pub struct StaleChild<'a> {
    pub binding: &'a CachedBinding,
    /// Its owner was an earlier object with the parent's name.
    pub is_orphan: bool,
}

/// The children of a Node, which has no namespace, go into `operator_namespace`.
pub fn plan<'a>(rules: &Rules, observed: &Observed<'a, '_>, operator_namespace: &str) -> Plan<'a> {
    let Observed { kind, parent, children, around } = *observed;
    let (mut plan, mut kept, mut is_incomplete) = (Plan::default(), HashSet::new(), false);
    // The names whose new binding has no status yet. Until it has, only the old binding holds them against others.
    let mut changing_hands = HashSet::new();
    if let Some(parent) = parent {
        if parent.details == Details::Stub {
            let cause = budget::exceeded_message(kind.kind().plural.as_ref());
            plan.warnings
                .push((DnsReason::LimitExceeded, format!("This object's DnsBindings are not updated. {cause}")));
            return plan;
        }
        let desired = rules.desired_bindings(parent, around);
        for warning in desired.warnings {
            if plan.warnings.len() < MAX_WARNINGS && !plan.warnings.contains(&warning) {
                plan.warnings.push(warning);
            }
        }
        is_incomplete = desired.is_incomplete;
        let identity = parent.identity();
        let index = Children::of(identity, children);
        for DesiredBinding { role, spec, unconfirmed } in desired.bindings {
            let name = index.name_for_role(&role, spec.as_ref(), &kept);
            let key = ObjectKey::new(identity.namespace.unwrap_or(operator_namespace), name);
            let Some(mut spec) = spec else {
                is_incomplete = true;
                kept.insert(key);
                continue;
            };
            let existing = index.get(&key.name).filter(|child| child.meta.key == key);
            let old_names = existing.and_then(|child| child.readable_spec()).map_or(&[][..], |spec| &spec.names);
            spec.names.retain(|name| !unconfirmed.contains(name) || old_names.contains(name));
            is_incomplete |= !unconfirmed.is_empty();
            if spec.names.is_empty() {
                continue;
            }
            if existing.is_none_or(|child| !status_is_current(child)) {
                changing_hands.extend(spec.names.iter().cloned());
            }
            kept.insert(key.clone());
            plan.ensure.push(DesiredChild { key, role, spec });
        }
    }
    for child in children.iter().filter(|child| !kept.contains(&child.meta.key) && !child.meta.deleting) {
        let (owner, spec) = (child.meta.controller.as_ref(), child.readable_spec());
        // A restored child has no owner. It waits for its parent, and for all that the parent refers to.
        let awaits_restore = owner.is_none() && (kept.is_empty() || is_incomplete);
        let awaits_successor = spec.is_some_and(|spec| spec.names.iter().any(|name| changing_hands.contains(name)));
        if awaits_restore || awaits_successor || rules.is_unmanaged(child, kind) {
            continue;
        }
        let is_orphan = parent.zip(owner).is_some_and(|(parent, owner)| parent.uid != owner.uid);
        plan.prune.push(StaleChild { binding: child, is_orphan });
    }
    plan
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::AnnotationStyle,
        dns::{budget::Budgeted, sources::KeptMetadata, testing::view},
    };

    fn external_dns() -> Rules {
        Rules::new(vec![AnnotationStyle::ExternalDns], false, [].iter())
    }

    /// The Service shop/web.
    fn service(uid: &str, hostname: &str) -> Parent {
        let annotations = json!({"external-dns.kubernetes.io/hostname": hostname});
        let metadata = json!({"namespace": "shop", "name": "web", "uid": uid, "annotations": annotations});
        let object = json!({"metadata": metadata, "spec": {"type": "NodePort"}});
        ParentKind::Service.decode(&object.to_string(), &KeptMetadata::default()).unwrap().unwrap()
    }

    /// The child that the controller creates for `parent`.
    fn child_of(parent: &Parent) -> Arc<CachedBinding> {
        let desired = plan_for(&external_dns(), Some(parent), &[]).ensure.remove(0);
        view(&json!({"metadata": parent.identity().child(&desired.key), "spec": desired.spec}))
    }

    fn restored(child: Arc<CachedBinding>) -> Arc<CachedBinding> {
        let mut child = Arc::unwrap_or_clone(child);
        child.meta.controller = None;
        Arc::new(child)
    }

    fn plan_for<'a>(rules: &Rules, parent: Option<&'a Parent>, children: &'a [Arc<CachedBinding>]) -> Plan<'a> {
        plan(
            rules,
            &Observed { kind: ParentKind::Service, parent, children, around: &Surroundings::default() },
            "operator",
        )
    }

    /// The reasons of the warnings, and how many children are ensured and pruned.
    fn summary(plan: &Plan) -> (Vec<DnsReason>, usize, usize) {
        (plan.warnings.iter().map(|(reason, _)| *reason).collect(), plan.ensure.len(), plan.prune.len())
    }

    #[test]
    fn an_edited_annotation_updates_the_same_child() {
        let (children, edited) = ([child_of(&service("1", "old.test"))], service("1", "new.test"));
        let plan = plan_for(&external_dns(), Some(&edited), &children);
        assert_eq!(summary(&plan), (vec![], 1, 0));
        assert_eq!(plan.ensure[0].key, children[0].meta.key);
        assert_eq!(plan.ensure[0].spec.names, ["new.test"]);
    }

    #[test]
    fn a_typo_leaves_the_child_alone() {
        let (children, typo) = ([child_of(&service("1", "web.test"))], service("1", "web..test"));
        assert_eq!(summary(&plan_for(&external_dns(), Some(&typo), &children)), (vec![DnsReason::BadAnnotation], 0, 0));
    }

    #[test]
    fn a_stub_leaves_the_child_alone() {
        let mut parent = service("1", "web.test");
        let children = [child_of(&parent)];
        parent.make_stub();
        let plan = plan_for(&external_dns(), Some(&parent), &children);
        assert_eq!(summary(&plan), (vec![DnsReason::LimitExceeded], 0, 0));
    }

    #[test]
    fn a_recreated_parent_replaces_the_orphan() {
        let (children, recreated) = ([child_of(&service("1", "web.test"))], service("2", "web.test"));
        let plan = plan_for(&external_dns(), Some(&recreated), &children);
        assert_eq!(summary(&plan), (vec![], 1, 0), "the orphan holds the name until its successor has a status");
        let mut successor = Arc::unwrap_or_clone(child_of(&recreated));
        successor.status.observed_generation = Some(successor.meta.generation);
        let children = [children[0].clone(), successor.into()];
        let plan = plan_for(&external_dns(), Some(&recreated), &children);
        assert_eq!(summary(&plan), (vec![], 1, 1));
        assert!(plan.prune[0].is_orphan && plan.ensure[0].key != children[0].meta.key);
    }

    #[test]
    fn a_restored_child_waits_to_be_adopted() {
        let (children, parent) = ([restored(child_of(&service("1", "web.test")))], service("2", "web.test"));
        assert_eq!(summary(&plan_for(&external_dns(), None, &children)), (vec![], 0, 0));
        let plan = plan_for(&external_dns(), Some(&parent), &children);
        assert_eq!((summary(&plan), &plan.ensure[0].key), ((vec![], 1, 0), &children[0].meta.key));
    }

    #[test]
    fn only_the_config_can_turn_a_style_off() {
        let children = [child_of(&service("1", "web.test"))];
        for (styles_are_configured, pruned) in [(false, 0), (true, 1)] {
            let rules = Rules::new(Vec::new(), styles_are_configured, [].iter());
            assert_eq!(plan_for(&rules, None, &children).prune.len(), pruned);
        }
    }
}
