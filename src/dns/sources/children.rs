//! Which binding stands for which object.
//!
//! A restore gives an object a new UID, and takes the owner reference off its binding. That binding is taken on
//! again under its old name, so that it keeps the DNS names that it holds.

use std::sync::Arc;

use super::parent::{ParentKey, ParentKind};
use crate::{
    api::DnsBindingSpec,
    dns::hash::stable_hash,
    k8s::{key::ObjectKey, owner, owner::Identity, view},
};

/// On a binding that was taken on after a restore, whose name no longer tells which annotation it stands for.
pub const ROLE_ANNOTATION: &str = "moorline.dev/derived-from";

/// The hash covers the UID, so an object that is made anew never gets the children of its predecessor.
pub fn usual_name(parent: Identity, role: &str) -> String {
    let stem = parent.stem();
    let hash = stable_hash(format!("{}/{role}", parent.uid)) as u32;
    format!("{}-{stem}-{hash:08x}", parent.kind.name.to_ascii_lowercase())
}

/// By its owner reference, or if it has none by its name.
pub fn parent_of(child: &view::DnsBinding) -> Option<ParentKey> {
    if !owner::has_our_label(&child.meta.labels) {
        return None;
    }
    let mut kinds = ParentKind::ALL.into_iter();
    let (kind, name) = match &child.meta.controller {
        Some(controller) => (kinds.find(|kind| controller.name_if(kind.kind()).is_some())?, &*controller.name),
        None => {
            let (prefix, rest) = child.meta.key.name.split_once('-')?;
            let is_hash = |text: &str| text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let (name, _) = rest.rsplit_once('-').filter(|(_, hash)| is_hash(hash))?;
            (kinds.find(|kind| kind.kind().name.eq_ignore_ascii_case(prefix))?, name)
        }
    };
    let namespace = if kind == ParentKind::Node { "" } else { &child.meta.key.namespace };
    Some(ParentKey(kind, ObjectKey::new(namespace, name)))
}

/// Whether the object that controls `child` made it for `role`.
pub fn has_role(child: &view::DnsBinding, kind: ParentKind, role: &str) -> bool {
    let Some(owner) = &child.meta.controller else { return false };
    let owner = Identity { kind: kind.kind(), namespace: None, name: &owner.name, uid: &owner.uid };
    let annotated = child.meta.annotations.get(ROLE_ANNOTATION);
    annotated.is_some_and(|annotated| annotated == role) || usual_name(owner, role) == *child.meta.key.name
}

/// The name of the binding that is to fill a role. Those in `taken` fill other roles.
pub fn child_for(
    parent: Identity,
    role: &str,
    spec: Option<&DnsBindingSpec>,
    children: &[Arc<view::DnsBinding>],
    taken: &[ObjectKey],
) -> String {
    let usual = usual_name(parent, role);
    if children.iter().any(|child| *child.meta.key.name == usual) {
        return usual;
    }
    let free = || children.iter().filter(|child| !child.meta.deleting && !taken.contains(&child.meta.key));
    let taken_on = free().find(|child| {
        parent.controls(child.meta.controller.as_ref())
            && child.meta.annotations.get(ROLE_ANNOTATION).is_some_and(|annotated| annotated == role)
    });
    let restored = free().find(|child| {
        let is_alike =
            |(old, new): (&DnsBindingSpec, &DnsBindingSpec)| old.names == new.names && old.provider == new.provider;
        child.meta.controller.is_none() && child.spec.as_ref().ok().zip(spec).is_some_and(is_alike)
    });
    taken_on.or(restored).map_or(usual, |child| child.meta.key.name.to_string())
}
