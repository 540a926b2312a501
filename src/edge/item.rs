//! An object with its links to others, and the walk along them that gives a node its own objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use serde::de::Error;
use serde_json::Value;

use super::{
    budget::{Budget, Charge},
    object::{Id, Object, text},
    protocol::Delta,
    references::{self, named},
    resource::{CSI_NODE, VOLUME, VOLUME_ATTACHMENT, VOLUME_CLAIM},
};
use crate::k8s::{key::ObjectKey, kind, kind::Kind};

pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// On a pod whose tolerations were lengthened: what they were before.
pub const ORIGINAL_TOLERATIONS: &str = "moorline.dev/original-tolerations";

/// About what the hub's indexes spend on one object, or on one reference.
const INDEX_BYTES: usize = 512;
const MAX_STUB_LABELS: usize = 16;

pub type Items = BTreeMap<Id, Arc<Item>>;

pub struct Item {
    pub object: Object,
    /// Where a Pod or a VolumeAttachment is.
    pub node: Option<Arc<str>>,
    /// What a node that has this object needs too.
    pub references: Vec<Id>,
    /// The Service of an EndpointSlice, or the claim of a PersistentVolume.
    pub parent: Option<Id>,
    /// Made once, for all the nodes that have the version before this one.
    pub delta: OnceLock<Delta>,
    /// Only at the hub, and only for an object in a namespace.
    charge: Option<Charge>,
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.object.hash == other.object.hash && self.is_stub() == other.is_stub()
    }
}

impl From<Object> for Item {
    fn from(object: Object) -> Self {
        Self { object, node: None, references: Vec::new(), parent: None, delta: OnceLock::new(), charge: None }
    }
}

impl Item {
    pub fn decode(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        Self::new(kind, serde_json::from_str(json)?)
    }

    /// Whether the object is over its namespace's limit. Only its hash, names and labels are known then, so a node
    /// is sent nothing of it, and keeps the version that it has.
    pub fn is_stub(&self) -> bool {
        self.charge.as_ref().is_some_and(|charge| charge.is_refused)
    }

    /// What the whole object would take, if this is a stub.
    pub fn refused_bytes(&self) -> Option<usize> {
        self.charge.as_ref().filter(|charge| charge.is_refused).map(|charge| charge.bytes)
    }

    /// Charges the object to its namespace, or makes a stub of it.
    pub fn within(mut self, budget: &Budget, kind: &Kind, key: &ObjectKey, replaced: Option<&Self>) -> Self {
        // A cache drops an object that equals the one that it has.
        if key.namespace.is_empty() || replaced == Some(&self) {
            return self;
        }
        let mut links = self.references.len();
        if *kind == kind::ENDPOINT_SLICE {
            links += str::from_utf8(self.object.json()).map_or(0, |json| json.matches("targetRef").count()) / 2;
        }
        let bytes = self.object.json().len() + INDEX_BYTES * (1 + links);
        self.charge =
            Some(budget.charge(&key.namespace, bytes, replaced.and_then(|replaced| replaced.charge.as_ref())));
        if self.is_stub() {
            self.references = Vec::new();
            self.object = self.object.stub(kind, key, MAX_STUB_LABELS);
        }
        self
    }

    pub fn has_patched_tolerations(&self) -> bool {
        str::from_utf8(self.object.json()).is_ok_and(|json| json.contains(ORIGINAL_TOLERATIONS))
    }

    pub fn new(kind: &Kind, value: Value) -> serde_json::Result<Self> {
        let (metadata, spec) = (&value["metadata"], &value["spec"]);
        let (references, parent) = if *kind == kind::POD {
            (references::of_pod(&value), None)
        } else if *kind == VOLUME_CLAIM {
            (Vec::from_iter(named(&VOLUME, "", text(&spec["volumeName"]))), None)
        } else if *kind == VOLUME {
            let claim = &spec["claimRef"];
            (references::of_volume(&value), named(&VOLUME_CLAIM, text(&claim["namespace"]), text(&claim["name"])))
        } else if *kind == kind::ENDPOINT_SLICE {
            let service = text(&metadata["labels"][SERVICE_NAME_LABEL]);
            (Vec::new(), named(&kind::SERVICE, text(&metadata["namespace"]), service))
        } else {
            (Vec::new(), None)
        };
        let node =
            spec["nodeName"].as_str().filter(|_| *kind == kind::POD || *kind == VOLUME_ATTACHMENT).map(Arc::from);
        let object = Object::new(kind, value).ok_or_else(|| serde_json::Error::missing_field("metadata.name"))?;
        Ok(Self { node, references, parent, ..object.into() })
    }
}

#[derive(Default)]
pub struct Reached {
    /// All that was looked for, whether or not it exists.
    pub sought: BTreeSet<Id>,
    pub found: Items,
}

/// Follows references from a node's own Node and CSINode, and from what is `placed` on it.
pub fn reach(node: &str, placed: impl Iterator<Item = Id>, find: impl Fn(&Id) -> Option<Arc<Item>>) -> Reached {
    let mut reach = Reached::default();
    let roots = placed.chain([&kind::NODE, &CSI_NODE].map(|kind| Id::new(kind, "", node)));
    let mut open: Vec<(Option<Id>, Id)> = roots.map(|root| (None, root)).collect();
    while let Some((referrer, id)) = open.pop() {
        reach.sought.insert(id.clone());
        // Anyone can write a volume's name into a claim. It counts once the volume names that claim too.
        let is_granted = |item: &Arc<Item>| !id.is(&VOLUME) || item.parent == referrer;
        if let Some(item) = find(&id).filter(is_granted)
            && reach.found.insert(id.clone(), item.clone()).is_none()
        {
            open.extend(item.references.iter().map(|next| (Some(id.clone()), next.clone())));
        }
    }
    reach
}
