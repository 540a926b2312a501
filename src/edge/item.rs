//! An object together with its references, and the traversal of those that finds a node's own objects.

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
    references::{self, checked_id},
    resource::{CSI_NODE, VOLUME, VOLUME_ATTACHMENT, VOLUME_CLAIM},
    site::{self, SITE_POD},
};
use crate::k8s::{
    key::ObjectKey,
    kind::{self, Kind},
};

pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// The annotation with the original values of a pod's extended tolerations.
pub const ORIGINAL_TOLERATIONS: &str = "moorline.dev/original-tolerations";

/// Roughly the memory that the hub's indexes spend on one object, or on one reference.
const INDEX_BYTES: usize = 512;
const MAX_STUB_LABELS: usize = 16;

pub type Items = BTreeMap<Id, Arc<Item>>;

pub struct Item {
    pub object: Object,
    /// The node of a Pod or of a VolumeAttachment.
    pub node: Option<Arc<str>>,
    /// The objects that a node needs along with this one. For an RBAC binding, its subjects.
    pub references: Vec<Id>,
    /// The Service of an EndpointSlice, the claim of a PersistentVolume, or the role of an RBAC binding.
    pub parent: Option<Id>,
    /// Whether this is a Service of which edge nodes use only their own site's endpoints.
    pub is_site_local: bool,
    /// The difference from the previous version. It is computed once for all nodes that have that version.
    pub delta: OnceLock<Delta>,
    /// Set only on the hub, and only for a namespaced object.
    charge: Option<Charge>,
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.object.hash == other.object.hash && self.is_stub() == other.is_stub()
    }
}

impl From<Object> for Item {
    fn from(object: Object) -> Self {
        Self {
            object,
            node: None,
            references: Vec::new(),
            parent: None,
            is_site_local: false,
            delta: OnceLock::new(),
            charge: None,
        }
    }
}

impl Item {
    pub fn decode(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        Self::new(kind, serde_json::from_str(json)?)
    }

    /// Whether the object is over its namespace's memory limit. The hub then keeps only its hash, name and labels. It
    /// is not sent, so a node keeps the version that it has.
    pub fn is_stub(&self) -> bool {
        self.charge.as_ref().is_some_and(|charge| charge.is_refused)
    }

    /// The size of the whole object, if this is a stub.
    pub fn stub_bytes(&self) -> Option<usize> {
        self.charge.as_ref().filter(|charge| charge.is_refused).map(|charge| charge.bytes)
    }

    /// Charges the object to its namespace's budget, or turns it into a stub if it does not fit.
    pub fn charge_to(mut self, budget: &Budget, kind: &Kind, key: &ObjectKey, replaced: Option<&Self>) -> Self {
        // An unchanged object needs no charge, since the cache discards it and keeps the one that it has.
        if key.namespace.is_empty() || replaced == Some(&self) {
            return self;
        }
        let mut links = self.references.len();
        if *kind == *kind::ENDPOINT_SLICE {
            // An estimate for the index of backend pods, which saves decoding the slice.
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

    /// Charges an object that was made from this one to the same budget.
    pub fn charge_derived(&self, derived: Self, kind: &Kind, key: &ObjectKey, replaced: Option<&Self>) -> Self {
        match &self.charge {
            Some(charge) => derived.charge_to(charge.budget(), kind, key, replaced),
            None => derived,
        }
    }

    pub fn has_patched_tolerations(&self) -> bool {
        str::from_utf8(self.object.json()).is_ok_and(|json| json.contains(ORIGINAL_TOLERATIONS))
    }

    pub fn new(kind: &Kind, value: Value) -> serde_json::Result<Self> {
        let (metadata, spec) = (&value["metadata"], &value["spec"]);
        let (references, parent) = if *kind == *kind::POD {
            (references::of_pod(&value), None)
        } else if *kind == VOLUME_CLAIM {
            (Vec::from_iter(checked_id(&VOLUME, "", text(&spec["volumeName"]))), None)
        } else if *kind == VOLUME {
            let claim = &spec["claimRef"];
            (references::of_volume(&value), checked_id(&VOLUME_CLAIM, text(&claim["namespace"]), text(&claim["name"])))
        } else if *kind == *kind::ENDPOINT_SLICE {
            let service = text(&metadata["labels"][SERVICE_NAME_LABEL]);
            (Vec::new(), checked_id(&kind::SERVICE, text(&metadata["namespace"]), service))
        } else {
            (Vec::new(), None)
        };
        let is_assigned = *kind == *kind::POD || *kind == SITE_POD || *kind == VOLUME_ATTACHMENT;
        let is_site_local = *kind == *kind::SERVICE && site::is_site_local(&value);
        let node = if is_assigned { spec["nodeName"].as_str().map(Arc::from) } else { None };
        let object = Object::new(kind, value).ok_or_else(|| serde_json::Error::missing_field("metadata.name"))?;
        Ok(Self { node, references, parent, is_site_local, ..object.into() })
    }
}

#[derive(Default)]
pub struct Reached {
    /// Every id that was looked up, whether or not the object exists.
    pub sought: BTreeSet<Id>,
    pub found: Items,
}

/// Follows references from a node's Node and CSINode, and from the pods and VolumeAttachments `assigned` to it.
pub fn reach(node: &str, assigned: impl Iterator<Item = Id>, find: impl Fn(&Id) -> Option<Arc<Item>>) -> Reached {
    let mut reached = Reached::default();
    let roots = assigned.chain([&kind::NODE, &CSI_NODE].map(|kind| Id::new(kind, "", node)));
    let mut to_visit: Vec<(Option<Id>, Id)> = roots.map(|root| (None, root)).collect();
    while let Some((referrer, id)) = to_visit.pop() {
        reached.sought.insert(id.clone());
        let Some(item) = find(&id) else { continue };
        // Anyone can write a volume's name into a claim. That grants access only if the volume names the claim too.
        if id.is(&VOLUME) && item.parent != referrer {
            continue;
        }
        if reached.found.insert(id.clone(), item.clone()).is_none() {
            to_visit.extend(item.references.iter().map(|next| (Some(id.clone()), next.clone())));
        }
    }
    reached
}
