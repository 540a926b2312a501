//! Owner references: which object a child belongs to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::{
    key::ObjectKey,
    kind::{Kind, group_of},
    selector::Labels,
};

/// The label on everything that Moorline makes.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "moorline");

pub fn has_our_label(labels: &Labels) -> bool {
    labels.get(MANAGED_BY.0).is_some_and(|manager| manager == MANAGED_BY.1)
}

/// The owner reference that is marked `controller`. Other references give no rights over a child.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerRef {
    pub group: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
}

impl ControllerRef {
    pub fn among(references: Vec<OwnerReference>) -> Option<Self> {
        let OwnerReference { api_version, kind, name, uid, .. } =
            references.into_iter().find(|reference| reference.controller == Some(true))?;
        Some(Self { group: group_of(&api_version).into(), kind, name, uid })
    }

    /// The owner's name, if it is of this kind. Use it to queue the owner; only [`Identity::controls`] proves ownership.
    pub fn name_if(&self, kind: &Kind) -> Option<&str> {
        (self.group == kind.group() && self.kind == kind.name).then_some(&self.name)
    }
}

/// Identifies one particular object. A later object of the same name has another UID.
#[derive(Clone, Copy, Debug)]
pub struct Identity<'a> {
    pub kind: &'a Kind,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
    pub uid: &'a str,
}

impl Identity<'_> {
    /// The start of the name, short enough to be the prefix of a child's name.
    pub fn stem(&self) -> &str {
        self.name[..self.name.floor_char_boundary(200)].trim_end_matches(['-', '.'])
    }

    pub fn controls(&self, child: Option<&ControllerRef>) -> bool {
        child.is_some_and(|controller| controller.name_if(self.kind) == Some(self.name) && controller.uid == self.uid)
    }

    /// The metadata of a child that this object controls.
    pub fn child(&self, key: &ObjectKey) -> ObjectMeta {
        let reference = OwnerReference {
            api_version: self.kind.api_version.to_string(),
            kind: self.kind.name.to_string(),
            name: self.name.into(),
            uid: self.uid.into(),
            controller: Some(true),
            block_owner_deletion: None,
        };
        ObjectMeta { owner_references: Some(vec![reference]), ..labelled(key) }
    }
}

/// The metadata of an object that Moorline makes and nothing owns.
pub fn labelled(key: &ObjectKey) -> ObjectMeta {
    ObjectMeta {
        name: Some(key.name.to_string()),
        namespace: key.namespace().map(String::from),
        labels: Some([(MANAGED_BY.0.into(), MANAGED_BY.1.into())].into()),
        ..ObjectMeta::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::kind::SUBNET_LEASE;

    #[test]
    fn a_child_belongs_only_to_its_controller() {
        let parent = Identity { kind: &SUBNET_LEASE, namespace: None, name: "a", uid: "1" };
        let is_own = |edit: fn(&mut OwnerReference)| {
            let mut references = parent.child(&ObjectKey::global("child")).owner_references.unwrap();
            edit(&mut references[0]);
            parent.controls(ControllerRef::among(references).as_ref())
        };
        assert!(is_own(|_| {}));
        assert!(is_own(|reference| reference.api_version = "moorline.dev/v2".into()));
        assert!(!is_own(|reference| reference.api_version = "example.com/v1alpha1".into()));
        assert!(!is_own(|reference| reference.kind = "SubnetPool".into()));
        assert!(!is_own(|reference| reference.name = "b".into()));
        assert!(!is_own(|reference| reference.uid = "2".into()));
        assert!(!is_own(|reference| reference.controller = None));
    }
}
