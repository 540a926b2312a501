//! The controller that generates DnsBindings for other objects: for the annotations of kops and external-dns, and
//! for the `syncServices` of a Consul provider. The object is the parent, and its generated bindings are its children.
//!
//! - Watches: the Services, Ingresses, Pods and Nodes that the [`Rules`] read; its own DnsBindings; and whether any
//!   Node has an ExternalIP.
//! - Owns: the generated DnsBindings.
//! - Writes: those DnsBindings, and Warning Events on a parent whose annotations cannot be used.

mod restart;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use json_patch::{AddOperation, PatchOperation, jsonptr::PointerBuf};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;
use parking_lot::Mutex;
pub use restart::run;

use crate::{
    api::{AddressType, DnsBinding, DnsBindingSpec, reasons::dns::DnsReason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        writer::{MetadataPatch, Writer},
    },
    dns::{
        budget::{self, BudgetedCache},
        context::Context,
        sources::{
            Rules,
            children::{self, ROLE_ANNOTATION},
            parent::{Details, Parent, ParentKey, ParentKind},
        },
        views::CachedBinding,
    },
    k8s::{
        cache::Cache,
        error::ApiError,
        key::ObjectKey,
        kind,
        owner::{self, Identity},
        view,
    },
    util::multimap::MultiMap,
};

/// Each warning is an Event, and one annotation can hold thousands of bad names.
const MAX_WARNINGS: usize = 8;
const MISSING_CRD_RETRY: Duration = Duration::from_secs(2);

struct DnsAnnotationsReconciler<'a> {
    context: &'a Context,
    writer: &'a Writer,
    rules: &'a Rules,
    /// A synced cache for each kind that the rules read.
    parents: &'a BTreeMap<ParentKind, BudgetedCache<Parent>>,
    /// Synced too. It is needed only for external-dns's annotations.
    nodes: Option<Cache<view::Node>>,
    children: Arc<Mutex<MultiMap<ParentKey, ObjectKey>>>,
    /// external-dns publishes the external addresses of nodes if any node has one, and otherwise the internal ones.
    nodes_with_external_ip: Arc<AtomicUsize>,
}

impl Reconciler for DnsAnnotationsReconciler<'_> {
    const NAME: &'static str = "dnsannotations";
    const CONCURRENCY: usize = 4;
    type Key = ParentKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ParentKey>) -> Vec<Watch<'a>> {
        let mut watches = Vec::from_iter(self.watch_external_ips(queue));
        for (&kind, parents) in self.parents {
            watches.push(Watch::mapped(&parents.cache, queue, move |change, queue| {
                queue.add(ParentKey { kind, object: change.key.clone() });
            }));
        }
        let index = self.children.clone();
        watches.push(Watch::mapped(&self.context.bindings, queue, move |change, queue| {
            let [old_parent, new_parent] = [change.old, change.new].map(|child| children::parent_of(child?));
            if let Some(parent) = &old_parent {
                index.lock().remove(parent, change.key);
            }
            if let Some(parent) = &new_parent {
                index.lock().insert(parent.clone(), change.key.clone());
            }
            old_parent.into_iter().chain(new_parent).for_each(|parent| queue.add(parent));
        }));
        watches
    }

    async fn reconcile(&self, key: ParentKey) -> Result<Action, ReconcileError> {
        let Self { context, writer, .. } = self;
        let parent = self.parents.get(&key.kind).and_then(|parents| parents.cache.get(&key.object));
        let children: Vec<_> = self.children.lock().get(&key).filter_map(|child| context.bindings.get(child)).collect();
        let has_external_ips = self.nodes_with_external_ip.load(Ordering::Relaxed) > 0;
        let observed = Observed { kind: key.kind, parent: parent.as_deref(), children: &children, has_external_ips };
        let plan = plan(self.rules, &observed, &context.operator.cluster.namespace);

        let mut result = Ok(Action::AwaitChange);
        let mut names_without_child = Vec::new();
        if let Some(parent) = &parent {
            let identity = parent.identity(key.kind);
            for (reason, note) in &plan.warnings {
                writer.warn(identity, *reason, note).await;
            }
            for child in &plan.ensure {
                if let Err(error) = self.ensure_child(identity, child).await {
                    names_without_child.extend(&child.spec.names);
                    result = match error {
                        ApiError::CrdsMissing => Ok(Action::Requeue(MISSING_CRD_RETRY)),
                        error => Err(error.into()),
                    };
                }
            }
        }
        // Old children go only after their successors exist, so that a name that both have is never missing.
        for StaleChild { binding, is_orphan } in plan.prune {
            let mut names = binding.readable_spec().into_iter().flat_map(|spec| &spec.names);
            if names.any(|name| names_without_child.contains(&name))
                || context.bindings.was_deleted_with_crd(&binding.meta.key)
            {
                continue;
            }
            if is_orphan {
                writer.warn_of_orphan(&kind::DNS_BINDING, &binding.meta).await;
            }
            writer.delete(&kind::DNS_BINDING, &binding.meta).await?;
        }
        result
    }

    fn fairness_group(key: &ParentKey) -> Arc<str> {
        key.object.namespace.clone()
    }
}

impl DnsAnnotationsReconciler<'_> {
    /// Queues every Service when the first node gains an ExternalIP, and when the last node loses its own.
    fn watch_external_ips<'a>(&self, queue: &Queue<ParentKey>) -> Option<Watch<'a>> {
        let services = self.parents.get(&ParentKind::Service)?.cache.clone();
        let count = self.nodes_with_external_ip.clone();
        Some(Watch::mapped(self.nodes.as_ref()?, queue, move |change, queue| {
            let has_external_ip = |node: Option<&Arc<view::Node>>| node.is_some_and(|n| !n.external_ips.is_empty());
            let is_first_or_last = match (has_external_ip(change.old), has_external_ip(change.new)) {
                (false, true) => count.fetch_add(1, Ordering::Relaxed) == 0,
                (true, false) => count.fetch_sub(1, Ordering::Relaxed) == 1,
                _ => false,
            };
            if is_first_or_last {
                for service in services.all() {
                    queue.add(ParentKey { kind: ParentKind::Service, object: service.key.clone() });
                }
            }
        }))
    }

    /// Creates the child, or puts back its label, its owner reference and its spec.
    async fn ensure_child(&self, parent: Identity<'_>, desired: &DesiredChild) -> Result<(), ApiError> {
        let DesiredChild { key, role, spec } = desired;
        let cache = &self.context.bindings;
        let was_deleted_with_crd = cache.was_deleted_with_crd(key);
        if was_deleted_with_crd && cache.crd_installed_at().is_none() {
            return Err(ApiError::CrdsMissing);
        }
        let existing = if was_deleted_with_crd { None } else { cache.get(key) };
        let Some(existing) = existing else {
            let binding = DnsBinding { metadata: parent.child(key), spec: spec.clone(), status: None };
            return self.writer.create(cache, key, &binding).await;
        };
        if existing.meta.deleting {
            return Ok(());
        }
        if !(owner::has_our_label(&existing.meta.labels) && parent.controls(existing.meta.controller.as_ref())) {
            let mut metadata = ObjectMeta { name: None, namespace: None, ..parent.child(key) };
            if *key.name != children::generated_name(parent, role) {
                metadata.annotations = Some([(ROLE_ANNOTATION.into(), role.clone())].into());
            }
            self.writer.patch(cache, key, &Patch::Merge(MetadataPatch { metadata })).await?;
        }
        if existing.readable_spec() != Some(spec) {
            // A JSON patch replaces the whole spec, where a merge patch would keep fields that someone has added.
            let value = serde_json::to_value(spec)?;
            let replace_spec = PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(["spec"]), value });
            self.writer.patch(cache, key, &Patch::<()>::Json(json_patch::Patch(vec![replace_spec]))).await?;
        }
        Ok(())
    }
}

struct Observed<'a> {
    kind: ParentKind,
    /// `None` if the object is gone, or asks for nothing.
    parent: Option<&'a Parent>,
    children: &'a [Arc<CachedBinding>],
    /// Some node has an ExternalIP.
    has_external_ips: bool,
}

#[derive(Default)]
struct Plan<'a> {
    warnings: Vec<(DnsReason, String)>,
    ensure: Vec<DesiredChild>,
    prune: Vec<StaleChild<'a>>,
}

struct DesiredChild {
    key: ObjectKey,
    role: String,
    spec: DnsBindingSpec,
}

struct StaleChild<'a> {
    binding: &'a CachedBinding,
    /// Its owner was an earlier object with the parent's name.
    is_orphan: bool,
}

/// The children of a Node, which has no namespace, go into `operator_namespace`.
fn plan<'a>(rules: &Rules, observed: &Observed<'a>, operator_namespace: &str) -> Plan<'a> {
    let Observed { kind, parent, children, has_external_ips } = *observed;
    let mut plan = Plan::default();
    let mut kept = Vec::new();
    if let Some(parent) = parent {
        if parent.details == Details::Stub {
            let cause = budget::exceeded_message(kind.kind().plural.as_ref());
            plan.warnings
                .push((DnsReason::LimitExceeded, format!("This object's DnsBindings are not updated. {cause}")));
            return plan;
        }
        let node_addresses = if has_external_ips { AddressType::External } else { AddressType::Internal };
        let desired = rules.desired_bindings(parent, node_addresses);
        let warnings = desired.warnings.into_iter().take(MAX_WARNINGS);
        plan.warnings.extend(warnings.map(|warning| (DnsReason::BadAnnotation, warning)));
        let identity = parent.identity(kind);
        for (role, spec) in desired.bindings {
            let name = children::name_for_role(identity, &role, spec.as_ref(), children, &kept);
            let key = ObjectKey::new(identity.namespace.unwrap_or(operator_namespace), name);
            kept.push(key.clone());
            if let Some(spec) = spec {
                plan.ensure.push(DesiredChild { key, role, spec });
            }
        }
    }
    for child in children.iter().filter(|child| !kept.contains(&child.meta.key) && !child.meta.deleting) {
        let owner = child.meta.controller.as_ref();
        // A restored child has no owner. It waits for its parent to be restored, and for an Ingress to get an address.
        let awaits_parent = owner.is_none() && kept.is_empty();
        if awaits_parent || rules.unmanaged_roles().any(|role| children::has_role(child, kind, role)) {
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
        dns::{budget::Budgeted, testing::view},
    };

    fn external_dns() -> Rules {
        Rules { styles: vec![AnnotationStyle::ExternalDns], ..Rules::default() }
    }

    /// The Service shop/web.
    fn service(uid: &str, hostname: &str) -> Parent {
        let annotations = json!({"external-dns.kubernetes.io/hostname": hostname});
        let metadata = json!({"namespace": "shop", "name": "web", "uid": uid, "annotations": annotations});
        let object = json!({"metadata": metadata, "spec": {"type": "NodePort"}});
        ParentKind::Service.decode(&object.to_string()).unwrap().unwrap()
    }

    /// The child that the controller creates for `parent`.
    fn child_of(parent: &Parent) -> Arc<CachedBinding> {
        let desired = plan_for(&external_dns(), Some(parent), &[]).ensure.remove(0);
        view(&json!({"metadata": parent.identity(ParentKind::Service).child(&desired.key), "spec": desired.spec}))
    }

    fn restored(child: Arc<CachedBinding>) -> Arc<CachedBinding> {
        let mut child = Arc::unwrap_or_clone(child);
        child.meta.controller = None;
        Arc::new(child)
    }

    fn plan_for<'a>(rules: &Rules, parent: Option<&'a Parent>, children: &'a [Arc<CachedBinding>]) -> Plan<'a> {
        plan(rules, &Observed { kind: ParentKind::Service, parent, children, has_external_ips: false }, "operator")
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
            let rules = Rules { styles_are_configured, ..Rules::default() };
            assert_eq!(plan_for(&rules, None, &children).prune.len(), pruned);
        }
    }
}
