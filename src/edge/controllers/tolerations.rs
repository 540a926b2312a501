//! The controller that extends the tolerations of pods on edge nodes, so that an outage does not evict them. It
//! reverts them to their original values when no EdgeSync asks for more.
//!
//! - Watches: the pods that the hub caches, the Nodes' labels and the EdgeSyncs.
//! - Writes: a pod's `spec.tolerations`, and two annotations with the original values and who asked for the change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1::Toleration, jiff::Timestamp};
use kube::api::Patch;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::RwLock;

use crate::{
    controller::{Action, Queue, ReconcileError, Reconciler, Watch, writer::Writer},
    edge::{
        hub::{Hub, OriginState},
        item::{Item, ORIGINAL_TOLERATIONS},
        object::{is_finished, text},
        origin::{Origin, is_in_restore_grace},
        references::is_mirror,
        spec::{may_change_selection, node_selector, spec_changed},
        tolerations::Tolerations,
    },
    k8s::{cache::Cache, key::ObjectKey, kind::POD, view},
};

/// Blocks the deletion of an EdgeSync until its nodes' pods have their original tolerations again.
pub const FINALIZER: &str = "moorline.dev/tolerations";
/// The annotation with the [`Origin`] that asked for a pod's tolerations to be extended.
const TOLERATIONS_ORIGIN: &str = "moorline.dev/tolerations-origin";
/// The grace period for a restore ends without any event, so a pod that waits for it is polled.
const RESTORE_POLL_INTERVAL: Duration = Duration::from_secs(60);

pub struct TolerationsReconciler {
    hub: Arc<Hub>,
    pods: Cache<Item>,
    writer: Writer,
    /// Each reconcile holds a read lock, so that [`Self::has_finished_reverting`] cannot miss a patch in flight.
    patching: RwLock<()>,
}

impl Reconciler for TolerationsReconciler {
    const NAME: &'static str = "tolerations";
    const CONCURRENCY: usize = 4;
    /// The key of a pod.
    type Key = ObjectKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        let (hub, pods) = (self.hub.clone(), self.pods.clone());
        vec![
            Watch::objects(&self.pods, queue),
            Watch::mapped(&self.hub.nodes().all, queue, move |change, queue| {
                if may_change_selection(&change) {
                    for pod in hub.graph.lock().catalog.on_node(&change.key.name).filter(|id| id.is(&POD)) {
                        queue.add(pod.key());
                    }
                }
            }),
            Watch::mapped(&self.hub.syncs, queue, move |change, queue| {
                let has_finalizer = |sync: &Arc<view::EdgeSync>| sync.meta.has_finalizer(FINALIZER);
                if spec_changed(&change) || change.old.map(has_finalizer) != change.new.map(has_finalizer) {
                    pods.all().iter().for_each(|pod| queue.add(pod.object.key()));
                }
            }),
        ]
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let _patching = self.patching.read().await;
        let Some(pod) = self.pods.get(&key) else { return Ok(Action::AwaitChange) };
        match self.plan_for(&pod) {
            Plan::Keep => {}
            Plan::AwaitRestore => return Ok(Action::Requeue(RESTORE_POLL_INTERVAL)),
            Plan::Patch(patch) => self.writer.patch(&self.pods, &key, &Patch::Merge(&patch)).await?,
        }
        Ok(Action::AwaitChange)
    }
}

impl TolerationsReconciler {
    pub fn new(hub: Arc<Hub>, pods: Cache<Item>, writer: Writer) -> Self {
        Self { hub, pods, writer, patching: RwLock::default() }
    }

    /// Whether no pod with extended tolerations still needs a patch, or might need one.
    pub async fn has_finished_reverting(&self) -> bool {
        let _no_patches = self.patching.write().await;
        let is_uncertain = |pod: &Item| pod.node.as_deref().is_some_and(|node| self.request_for(node).is_uncertain);
        let is_pending = |pod: &Arc<Item>| {
            pod.has_patched_tolerations() && (is_uncertain(pod) || matches!(self.plan_for(pod), Plan::Patch(_)))
        };
        self.pods.is_synced() && !self.pods.all().iter().any(is_pending)
    }

    fn plan_for(&self, item: &Item) -> Plan {
        match item.node.as_deref() {
            Some(node) if !item.is_stub() => {
                let pod = Pod::new(item.object.read());
                let request = self.request_for(node);
                // Few reconciles would shorten anything, so the others skip the look-up of the pod's origin.
                let may_shorten = request.shortens(&pod) && self.may_shorten(&pod, node);
                plan(&pod, &request, may_shorten)
            }
            _ => Plan::Keep,
        }
    }

    fn request_for(&self, node: &str) -> Request {
        let syncs = &self.hub.syncs;
        let node = self.hub.nodes().all.get(&ObjectKey::global(node));
        let mut request = Request::default();
        for sync in syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            let (Ok(selector), Ok(spec)) = (node_selector(sync), &sync.spec) else {
                request.is_uncertain = true;
                continue;
            };
            let Some(node) = node.as_ref().filter(|node| selector.matches(&node.labels)) else { continue };
            // Until it has the finalizer, an EdgeSync could be deleted before its patches were undone.
            if !sync.meta.has_finalizer(FINALIZER) && !syncs.was_deleted_with_crd(&sync.meta.key) {
                request.is_uncertain = true;
                continue;
            }
            let seconds = spec.autonomy.toleration_seconds;
            if seconds > request.seconds {
                request.seconds = seconds;
                request.origins.clear();
            }
            if seconds == request.seconds {
                let (name, sync_uid) = (sync.meta.key.name.to_string(), sync.meta.uid.clone());
                request.origins.push(Origin { sync: name, sync_uid, node_uid: node.uid.clone() });
            }
        }
        request
    }

    /// Whether the EdgeSync that extended a pod's tolerations is known to ask for less, rather than merely absent.
    fn may_shorten(&self, pod: &Pod, node: &str) -> bool {
        if let Some(origin) = &pod.origin {
            return OriginState::of(&self.hub, node, origin) != OriginState::Missing;
        }
        // Release 0.1 recorded no origin. A pod that it patched is new only if it has just been restored from a backup.
        let is_restored = pod.created.is_some_and(is_in_restore_grace);
        !is_restored || self.hub.syncs.all().iter().any(|sync| sync.meta.deleting)
    }
}

/// What the EdgeSyncs that select a node ask for.
#[derive(Default)]
struct Request {
    /// The longest `spec.autonomy.tolerationSeconds` among them.
    seconds: u32,
    /// The EdgeSyncs that ask for that long.
    origins: Vec<Origin>,
    /// An EdgeSync was left out, because it is invalid or lacks its finalizer.
    is_uncertain: bool,
}

impl Request {
    fn shortens(&self, pod: &Pod) -> bool {
        pod.tolerations.extended_to() > self.seconds.into()
    }
}

/// The parts of a pod that the plan depends on.
struct Pod {
    uid: String,
    created: Option<Timestamp>,
    tolerations: Tolerations,
    origin: Option<Origin>,
    is_mirror: bool,
    /// The pod has finished or is being deleted.
    is_ending: bool,
}

impl Pod {
    fn new(mut pod: Value) -> Self {
        let list = pod.pointer_mut("/spec/tolerations").and_then(|list| serde_json::from_value(list.take()).ok());
        let metadata = &pod["metadata"];
        let original = serde_json::from_str(text(&metadata["annotations"][ORIGINAL_TOLERATIONS])).unwrap_or_default();
        Self {
            uid: text(&metadata["uid"]).into(),
            created: text(&metadata["creationTimestamp"]).parse().ok(),
            tolerations: Tolerations { list: list.unwrap_or_default(), original },
            origin: Origin::parse(text(&metadata["annotations"][TOLERATIONS_ORIGIN])),
            is_mirror: is_mirror(&pod),
            is_ending: is_finished(&pod["status"]) || !metadata["deletionTimestamp"].is_null(),
        }
    }
}

enum Plan {
    Keep,
    /// Keep the extended tolerations, since the EdgeSync that asked for them may be about to be restored from a backup.
    AwaitRestore,
    Patch(PodPatch),
}

#[derive(Serialize)]
struct PodPatch {
    metadata: PatchMetadata,
    spec: PatchSpec,
}

#[derive(Serialize)]
struct PatchMetadata {
    /// The UID is immutable, so the patch fails on another pod of the same name.
    uid: String,
    annotations: BTreeMap<&'static str, Option<String>>,
}

#[derive(Serialize)]
struct PatchSpec {
    tolerations: Vec<Toleration>,
}

fn plan(pod: &Pod, request: &Request, may_shorten: bool) -> Plan {
    let is_patched = !pod.tolerations.original.is_empty();
    if pod.is_mirror || (pod.is_ending && !is_patched) {
        return Plan::Keep;
    }
    // The EdgeSync that was left out may be the one that keeps an offline node's pods from being evicted.
    if is_patched && request.is_uncertain {
        return Plan::Keep;
    }
    if request.shortens(pod) && !may_shorten {
        return Plan::AwaitRestore;
    }

    let desired = pod.tolerations.for_outage(request.seconds);
    let (mut original, mut origin) = (None, None);
    if !desired.original.is_empty() {
        original = serde_json::to_string(&desired.original).ok();
        // Keeping the recorded origin for as long as it applies saves a patch.
        origin = pod.origin.as_ref().filter(|recorded| request.origins.contains(recorded)).or(request.origins.first());
    }
    if desired == pod.tolerations && origin == pod.origin.as_ref() {
        return Plan::Keep;
    }
    let annotations = [(ORIGINAL_TOLERATIONS, original), (TOLERATIONS_ORIGIN, origin.map(Origin::to_string))].into();
    Plan::Patch(PodPatch {
        metadata: PatchMetadata { uid: pod.uid.clone(), annotations },
        spec: PatchSpec { tolerations: desired.list },
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn request(seconds: u32) -> Request {
        Request { seconds, origins: Vec::from_iter(Origin::parse("shops:1:2")), is_uncertain: false }
    }

    fn new_pod() -> Pod {
        Pod::new(json!({"metadata": {"uid": "3"}}))
    }

    /// A patch holds all that the controller reads of a pod, so it can stand for the patched pod.
    fn patched(pod: &Pod, request: &Request) -> Pod {
        let Plan::Patch(patch) = plan(pod, request, true) else { panic!("no patch") };
        Pod::new(serde_json::to_value(patch).unwrap())
    }

    #[test]
    fn extends_once() {
        let pod = patched(&new_pod(), &request(900));
        assert_eq!((pod.tolerations.extended_to(), pod.origin.as_ref()), (900, request(900).origins.first()));
        assert!(matches!(plan(&pod, &request(900), true), Plan::Keep));
    }

    #[test]
    fn reverting_removes_the_annotations() {
        let pod = patched(&patched(&new_pod(), &request(900)), &Request::default());
        assert!(pod.tolerations.original.is_empty() && pod.origin.is_none());
    }

    #[test]
    fn an_absent_edge_sync_shortens_nothing() {
        let pod = patched(&new_pod(), &request(900));
        assert!(matches!(plan(&pod, &Request::default(), false), Plan::AwaitRestore));
    }

    #[test]
    fn an_invalid_edge_sync_shortens_nothing() {
        let pod = patched(&new_pod(), &request(900));
        assert!(matches!(plan(&pod, &Request { is_uncertain: true, ..request(60) }, true), Plan::Keep));
    }

    #[test]
    fn skips_mirror_and_ending_pods() {
        for pod in [Pod { is_mirror: true, ..new_pod() }, Pod { is_ending: true, ..new_pod() }] {
            assert!(matches!(plan(&pod, &request(900), true), Plan::Keep));
        }
    }
}
