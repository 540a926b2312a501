//! Patches the pods of selected nodes so that an outage evicts none, and takes that back.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::RwLock;

use super::tolerations::Tolerations;
use crate::{
    edge::{
        hub::{Caches, Hub, node_selector},
        item::{Item, ORIGINAL_TOLERATIONS},
        object::{Id, is_finished, text},
        references::is_mirror,
    },
    runtime::{
        key::ObjectKey,
        kind::POD,
        queue::{Outcome, Queue},
        view,
        writer::{PatchType, Writer},
    },
};

/// Holds an EdgeSync until its nodes' pods have their own tolerations again.
pub const FINALIZER: &str = "moorline.dev/tolerations";
const CONCURRENCY: usize = 4;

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
                if change.old.is_some_and(|old| Some(&old.labels) != change.new.map(|new| &new.labels)) {
                    let _ = moved.send(change.key.name.clone());
                }
            }),
            syncs.subscribe(move |change| {
                let gist = |sync: &view::EdgeSync| (sync.meta.generation, sync.meta.has_finalizer(FINALIZER));
                if change.old.is_some_and(|old| Some(gist(old)) != change.new.map(|new| gist(new))) {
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
        if let Some(patch) = self.caches.pods.get(&key).and_then(|pod| self.plan(&pod)) {
            self.writer.patch(&self.caches.pods, &key, PatchType::Merge, &patch).await?;
        }
        Ok(None)
    }

    /// Whether no patched pod is still to be changed.
    pub async fn is_taken_back(&self) -> bool {
        let _no_patches = self.patching.write().await;
        let is_in_doubt = |pod: &Item| pod.node.as_deref().is_some_and(|node| !self.asked_for(node).1);
        let is_pending = |pod: &Item| pod.has_patched_tolerations() && (is_in_doubt(pod) || self.plan(pod).is_some());
        self.caches.pods.is_synced() && !self.caches.pods.all().iter().any(|pod| is_pending(pod))
    }

    /// The longest toleration that is asked for on a node, and whether every EdgeSync could be counted.
    fn asked_for(&self, node: &str) -> (u32, bool) {
        let node = self.caches.nodes.get(&ObjectKey::global(node));
        let (mut longest, mut is_sure) = (0, true);
        for sync in self.caches.syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            match (node_selector(sync), &sync.spec) {
                (Ok(selector), _) if !node.as_ref().is_some_and(|node| selector.matches(&node.labels)) => {}
                (Ok(_), Ok(spec)) if sync.meta.has_finalizer(FINALIZER) => {
                    longest = spec.autonomy.toleration_seconds.max(longest);
                }
                _ => is_sure = false,
            }
        }
        (longest, is_sure)
    }

    fn plan(&self, item: &Item) -> Option<Patch> {
        let (seconds, is_sure) = self.asked_for(item.node.as_deref()?);
        let mut pod: Value = item.object.read();
        let noted = text(&pod["metadata"]["annotations"][ORIGINAL_TOLERATIONS]);
        let original = serde_json::from_str(noted).unwrap_or_default();
        let list = pod.pointer_mut("/spec/tolerations").and_then(|list| serde_json::from_value(list.take()).ok());
        let present = Tolerations { list: list.unwrap_or_default(), original };
        let is_ending = is_finished(&pod["status"]) || !pod["metadata"]["deletionTimestamp"].is_null();
        let is_patched = !present.original.is_empty();
        // An EdgeSync that cannot be counted may be the one that keeps a cut-off node's pods.
        if is_mirror(&pod) || (is_ending && !is_patched) || (is_patched && !is_sure) {
            return None;
        }
        let planned = Some(present.lasting(seconds)).filter(|planned| *planned != present)?;
        let note = serde_json::to_string(&planned.original).ok().filter(|_| !planned.original.is_empty());
        Some(Patch {
            metadata: PatchMetadata {
                uid: text(&pod["metadata"]["uid"]).into(),
                annotations: [(ORIGINAL_TOLERATIONS, note)].into(),
            },
            spec: PatchSpec { tolerations: planned.list },
        })
    }
}
