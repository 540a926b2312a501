//! The controller that generates DnsBindings for other objects: for the annotations of kops and external-dns, and
//! for the `syncServices` of a Consul provider. The object is the parent, and its generated bindings are its children.
//!
//! - Watches: the kinds that the [`Rules`] read; its own DnsBindings; whether any Node has an ExternalIP; and, for a
//!   provider's `sources`, Namespaces and Gateways.
//! - Owns: the generated DnsBindings.
//! - Writes: those DnsBindings, and Warning Events on a parent whose annotations cannot be used.

mod plan;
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
use plan::{DesiredChild, Observed, StaleChild, plan};
pub use restart::run;

use crate::{
    api::{AddressType, DnsBinding},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        writer::{MetadataPatch, Writer},
    },
    dns::{
        budget::BudgetedCache,
        context::Context,
        sources::{
            Rules, Surroundings,
            children::{self, ROLE_ANNOTATION},
            gateway::Gateway,
            parent::{Details, Parent, ParentKey, ParentKind},
        },
        views::{Namespace, is_routable},
    },
    k8s::{
        cache::{Cache, View},
        error::ApiError,
        key::ObjectKey,
        kind,
        owner::{self, Identity},
        view,
    },
    util::multimap::MultiMap,
};

const MISSING_CRD_RETRY: Duration = Duration::from_secs(2);

struct DnsAnnotationsReconciler<'a> {
    context: &'a Context,
    writer: &'a Writer,
    rules: &'a Rules,
    /// A synced cache for each kind that the rules read.
    parents: &'a BTreeMap<ParentKind, BudgetedCache<Parent>>,
    /// Synced too. It is needed only for external-dns's annotations.
    nodes: Option<Cache<view::Node>>,
    /// Synced too. They are needed only for a provider's `sources`.
    namespaces: Option<Cache<Namespace>>,
    gateways: Option<Cache<Gateway>>,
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
        let dependants = Arc::<Mutex<MultiMap<Dependency, ParentKey>>>::default();
        for (&kind, parents) in self.parents {
            let dependants = self.namespaces.is_some().then(|| dependants.clone());
            watches.push(Watch::mapped(&parents.cache, queue, move |change, queue| {
                let key = ParentKey { kind, object: change.key.clone() };
                if let Some(mut dependants) = dependants.as_ref().map(|dependants| dependants.lock()) {
                    change
                        .old
                        .into_iter()
                        .flat_map(|old| dependencies(old))
                        .for_each(|on| dependants.remove(&on, &key));
                    change
                        .new
                        .into_iter()
                        .flat_map(|new| dependencies(new))
                        .for_each(|on| dependants.insert(on, key.clone()));
                }
                queue.add(key);
            }));
        }
        watches.extend(
            self.namespaces.iter().map(|cache| watch_dependency(cache, queue, &dependants, Dependency::Namespace)),
        );
        watches
            .extend(self.gateways.iter().map(|cache| watch_dependency(cache, queue, &dependants, Dependency::Gateway)));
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
        let around = &parent.as_deref().map(|parent| self.surroundings(parent)).unwrap_or_default();
        let observed = Observed { kind: key.kind, parent: parent.as_deref(), children: &children, around };
        let plan = plan(self.rules, &observed, &context.operator.cluster.namespace);

        let mut result = Ok(Action::AwaitChange);
        if let Some(parent) = &parent {
            let identity = parent.identity();
            for (reason, note) in &plan.warnings {
                writer.warn(identity, *reason, note).await;
            }
            for child in &plan.ensure {
                if let Err(error) = self.ensure_child(identity, child).await {
                    result = match error {
                        ApiError::CrdsMissing => Ok(Action::Requeue(MISSING_CRD_RETRY)),
                        error => Err(error.into()),
                    };
                }
            }
        }
        for StaleChild { binding, is_orphan } in plan.prune {
            if context.bindings.was_deleted_with_crd(&binding.meta.key) {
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

/// Another object on which a parent's bindings depend.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Dependency {
    Namespace(ObjectKey),
    Gateway(ObjectKey),
}

fn gateways_of(parent: &Parent) -> Vec<ObjectKey> {
    if let Details::Route(route) = &parent.details { route.gateways().cloned().collect() } else { Vec::new() }
}

fn dependencies(parent: &Parent) -> impl Iterator<Item = Dependency> + use<> {
    let namespace = Dependency::Namespace(ObjectKey::global(parent.key.namespace.clone()));
    gateways_of(parent).into_iter().map(Dependency::Gateway).chain([namespace])
}

/// Queues the parents that depend on a changed object.
fn watch_dependency<'a, T: View>(
    cache: &Cache<T>,
    queue: &Queue<ParentKey>,
    dependants: &Arc<Mutex<MultiMap<Dependency, ParentKey>>>,
    dependency: fn(ObjectKey) -> Dependency,
) -> Watch<'a> {
    let dependants = dependants.clone();
    Watch::mapped(cache, queue, move |change, queue| {
        dependants.lock().get(&dependency(change.key.clone())).for_each(|parent| queue.add(parent.clone()));
    })
}

impl DnsAnnotationsReconciler<'_> {
    fn surroundings(&self, parent: &Parent) -> Surroundings {
        let has_external_ips = self.nodes_with_external_ip.load(Ordering::Relaxed) > 0;
        let namespace =
            self.namespaces.as_ref().and_then(|all| all.get(&ObjectKey::global(parent.key.namespace.clone())));
        let gateway = |key: ObjectKey| self.gateways.as_ref()?.get(&key).map(|gateway| (key, gateway));
        Surroundings {
            node_addresses: if has_external_ips { AddressType::External } else { AddressType::Internal },
            namespace_labels: namespace.map(|namespace| namespace.metadata.labels.clone()).unwrap_or_default(),
            gateways: gateways_of(parent).into_iter().filter_map(gateway).collect(),
        }
    }

    /// Queues every Service when the first node gains an ExternalIP, and when the last node loses its own.
    fn watch_external_ips<'a>(&self, queue: &Queue<ParentKey>) -> Option<Watch<'a>> {
        let services = self.parents.get(&ParentKind::Service)?.cache.clone();
        let count = self.nodes_with_external_ip.clone();
        Some(Watch::mapped(self.nodes.as_ref()?, queue, move |change, queue| {
            let has_external_ip =
                |node: Option<&Arc<view::Node>>| node.is_some_and(|n| n.external_ips.iter().any(is_routable));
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
