//! An object with its links to others, and the walk along them that gives a node its own objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use serde::de::Error;
use serde_json::Value;

use super::{
    object::{Id, Object, text},
    protocol::Delta,
    references::{self, named},
    resource::{CSI_NODE, VOLUME, VOLUME_ATTACHMENT, VOLUME_CLAIM},
};
use crate::runtime::kind::{self, Kind};

pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// On a pod whose tolerations were lengthened: what they were before.
pub const ORIGINAL_TOLERATIONS: &str = "moorline.dev/original-tolerations";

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
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.object.hash == other.object.hash
    }
}

impl From<Object> for Item {
    fn from(object: Object) -> Self {
        Self { object, node: None, references: Vec::new(), parent: None, delta: OnceLock::new() }
    }
}

impl Item {
    pub fn decode(kind: &Kind, json: &str) -> serde_json::Result<Self> {
        Self::new(kind, serde_json::from_str(json)?)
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
