//! Patches the pods of selected nodes so that an outage evicts none, and takes that back.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::Toleration;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::RwLock;

use crate::{
    controller::{
        Queue,
        queue::Outcome,
        writer::{PatchType, Writer},
    },
    edge::{
        hub::{Caches, Fate, Hub, is_same_order, may_change_selection, node_selector},
        item::{Item, ORIGINAL_TOLERATIONS},
        object::{Id, is_finished, text},
        origin::{Origin, is_young},
        references::is_mirror,
        tolerations::Tolerations,
    },
    k8s::{key::ObjectKey, kind::POD, view},
};

/// Holds an EdgeSync until its nodes' pods have their own tolerations again.
pub const FINALIZER: &str = "moorline.dev/tolerations";
/// On a pod whose tolerations were lengthened: the [`Origin`] that asked for it.
const TOLERATIONS_ORIGIN: &str = "moorline.dev/tolerations-origin";
const CONCURRENCY: usize = 4;
/// For a pod that keeps its tolerations in case a restore is under way, since that may end with time alone.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

enum Step {
    Keep,
    AwaitRestore,
    Patch(Patch),
}

/// What the EdgeSyncs ask for on one node.
#[derive(Default)]
struct Asked {
    seconds: u32,
    /// All that ask for that long.
    origins: Vec<Origin>,
    /// An EdgeSync could not be counted.
    is_in_doubt: bool,
}

pub struct Autonomy<'a> {
    hub: &'a Hub,
    caches: &'a Caches,
    writer: &'a Writer,
    /// Held for reading during each patch, so that [`Self::is_taken_back`] overlooks none on its way.
    patching: RwLock<()>,
}

#[derive(Serialize)]
struct Patch {
    metadata: PatchMetadata,
    spec: PatchSpec,
}

#[derive(Serialize)]
struct PatchMetadata {
    /// It cannot be changed, so another pod of the same name refuses the patch.
    uid: String,
    annotations: BTreeMap<&'static str, Option<String>>,
}

#[derive(Serialize)]
struct PatchSpec {
    tolerations: Vec<Toleration>,
}

impl<'a> Autonomy<'a> {
    pub fn new(hub: &'a Hub, caches: &'a Caches, writer: &'a Writer) -> Self {
        Self { hub, caches, writer, patching: RwLock::default() }
    }

    pub async fn run(&self) {
        let Caches { syncs, nodes, pods } = self.caches;
        let queue = Queue::new("tolerations", &self.hub.operator.metrics);
        let (moved, mut moved_nodes) = tokio::sync::mpsc::unbounded_channel();
        let (for_pods, for_syncs, all_pods) = (queue.clone(), queue.clone(), pods.clone());
        let _subscriptions = [
            pods.subscribe(move |change| for_pods.add(change.key.clone())),
            nodes.subscribe(move |change| {
                if may_change_selection(change.old, change.new) {
                    let _ = moved.send(change.key.name.clone());
                }
            }),
            syncs.subscribe(move |change| {
                let gist = |sync: &view::EdgeSync| sync.meta.has_finalizer(FINALIZER);
                if !is_same_order(change.old, change.new)
                    || change.old.map(|old| gist(old)) != change.new.map(|new| gist(new))
                {
                    all_pods.all().iter().for_each(|pod| for_syncs.add(pod.object.key()));
                }
            }),
        ];
        let follow_nodes = async {
            while let Some(node) = moved_nodes.recv().await {
                let graph = self.hub.graph.lock();
                graph.catalog.on_node(&node).filter(|id| id.is(&POD)).map(Id::key).for_each(|pod| queue.add(pod));
            }
        };
        tokio::join!(queue.run(CONCURRENCY, |key| self.reconcile(key)), follow_nodes);
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let _patching = self.patching.read().await;
        match self.caches.pods.get(&key).map_or(Step::Keep, |pod| self.plan(&pod)) {
            Step::Keep => {}
            Step::AwaitRestore => return Ok(Some(LOOK_AGAIN)),
            Step::Patch(patch) => self.writer.patch(&self.caches.pods, &key, PatchType::Merge, &patch).await?,
        }
        Ok(None)
    }

    /// Whether no patched pod is still to be changed.
    pub async fn is_taken_back(&self) -> bool {
        let _no_patches = self.patching.write().await;
        let is_in_doubt = |pod: &Item| pod.node.as_deref().is_some_and(|node| self.asked_for(node).is_in_doubt);
        let is_pending = |pod: &Item| {
            pod.has_patched_tolerations() && (is_in_doubt(pod) || matches!(self.plan(pod), Step::Patch(_)))
        };
        self.caches.pods.is_synced() && !self.caches.pods.all().iter().any(|pod| is_pending(pod))
    }

    fn asked_for(&self, node: &str) -> Asked {
        let (syncs, node) = (&self.caches.syncs, self.caches.nodes.get(&ObjectKey::global(node)));
        let mut asked = Asked::default();
        for sync in syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            let (Ok(selector), Ok(spec)) = (node_selector(sync), &sync.spec) else {
                asked.is_in_doubt = true;
                continue;
            };
            let Some(node) = node.as_ref().filter(|node| selector.matches(&node.labels)) else { continue };
            if !sync.meta.has_finalizer(FINALIZER) && !syncs.is_retained(&sync.meta.key) {
                asked.is_in_doubt = true;
                continue;
            }
            if spec.autonomy.toleration_seconds > asked.seconds {
                (asked.seconds, asked.origins) = (spec.autonomy.toleration_seconds, Vec::new());
            }
            if spec.autonomy.toleration_seconds == asked.seconds {
                let (name, sync_uid) = (sync.meta.key.name.to_string(), sync.meta.uid.clone());
                asked.origins.push(Origin { sync: name, sync_uid, node_uid: node.uid.clone() });
            }
        }
        asked
    }

    /// Whether what lengthened a pod's tolerations is known to ask for less now, rather than being absent.
    fn may_shorten(&self, pod: &Value, node: &str, origin: Option<&Origin>) -> bool {
        if let Some(origin) = origin {
            return Fate::of(self.hub, node, origin) != Fate::Missing;
        }
        // The first release noted no origin. A pod that it patched is young only if it has just been restored.
        let is_restored = text(&pod["metadata"]["creationTimestamp"]).parse().is_ok_and(is_young);
        !is_restored || self.caches.syncs.all().iter().any(|sync| sync.meta.deleting)
    }

    fn plan(&self, item: &Item) -> Step {
        let Some(node) = item.node.as_deref().filter(|_| !item.is_stub()) else { return Step::Keep };
        let asked = self.asked_for(node);
        let mut pod: Value = item.object.read();
        let annotations = &pod["metadata"]["annotations"];
        let original = serde_json::from_str(text(&annotations[ORIGINAL_TOLERATIONS])).unwrap_or_default();
        let noted_origin = Origin::parse(text(&annotations[TOLERATIONS_ORIGIN]));
        let list = pod.pointer_mut("/spec/tolerations").and_then(|list| serde_json::from_value(list.take()).ok());
        let present = Tolerations { list: list.unwrap_or_default(), original };
        let is_ending = is_finished(&pod["status"]) || !pod["metadata"]["deletionTimestamp"].is_null();
        let is_patched = !present.original.is_empty();
        // An EdgeSync that cannot be counted may be the one that keeps a cut-off node's pods.
        if is_mirror(&pod) || (is_ending && !is_patched) || (is_patched && asked.is_in_doubt) {
            return Step::Keep;
        }
        if present.lengthened_to() > asked.seconds.into() && !self.may_shorten(&pod, node, noted_origin.as_ref()) {
            return Step::AwaitRestore;
        }
        let planned = present.lasting(asked.seconds);
        let (mut note, mut origin) = (None, None);
        if !planned.original.is_empty() {
            note = serde_json::to_string(&planned.original).ok();
            origin =
                asked.origins.iter().find(|origin| Some(*origin) == noted_origin.as_ref()).or(asked.origins.first());
        }
        if planned == present && origin == noted_origin.as_ref() {
            return Step::Keep;
        }
        Step::Patch(Patch {
            metadata: PatchMetadata {
                uid: text(&pod["metadata"]["uid"]).into(),
                annotations: [(ORIGINAL_TOLERATIONS, note), (TOLERATIONS_ORIGIN, origin.map(Origin::to_string))].into(),
            },
            spec: PatchSpec { tolerations: planned.list },
        })
    }
}
