//! Matches generated DnsBindings to their parents and roles.
//!
//! A restore from a backup gives the parent a new UID, and removes the child's owner reference. The parent then adopts
//! the child under its old name, so that the child keeps the DNS names that it holds.

use std::sync::Arc;

use super::parent::{ParentKey, ParentKind};
use crate::{
    api::DnsBindingSpec,
    dns::{hash::stable_hash, views::CachedBinding},
    k8s::{
        key::ObjectKey,
        owner::{self, Identity},
    },
};

/// Holds the role of an adopted child, whose name was generated from its parent's old UID.
pub const ROLE_ANNOTATION: &str = "moorline.dev/derived-from";

/// `<kind>-<name>-<hash>`. The hash covers the UID, so a recreated object never gets its predecessor's children.
pub fn generated_name(parent: Identity, role: &str) -> String {
    let stem = parent.stem();
    let hash = stable_hash(format!("{}/{role}", parent.uid)) as u32;
    format!("{}-{stem}-{hash:08x}", parent.kind.name.to_ascii_lowercase())
}

/// Finds the parent by the child's owner reference, or by the child's name if it has no owner.
pub fn parent_of(child: &CachedBinding) -> Option<ParentKey> {
    if !owner::has_our_label(&child.meta.labels) {
        return None;
    }
    let (kind, name) = match &child.meta.controller {
        Some(owner) => (ParentKind::ALL.into_iter().find(|kind| owner.name_if(kind.kind()).is_some())?, &*owner.name),
        None => parse_generated_name(&child.meta.key.name)?,
    };
    let namespace = if kind == ParentKind::Node { "" } else { &child.meta.key.namespace };
    Some(ParentKey { kind, object: ObjectKey::new(namespace, name) })
}

/// Returns the parent's kind and name.
fn parse_generated_name(child_name: &str) -> Option<(ParentKind, &str)> {
    let (prefix, rest) = child_name.split_once('-')?;
    let (name, hash) = rest.rsplit_once('-')?;
    let kind = ParentKind::ALL.into_iter().find(|kind| kind.kind().name.eq_ignore_ascii_case(prefix))?;
    (hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some((kind, name))
}

fn annotated_role(child: &CachedBinding) -> Option<&str> {
    child.meta.annotations.get(ROLE_ANNOTATION).map(String::as_str)
}

/// Whether the object that controls `child` generated or adopted it for `role`.
pub fn has_role(child: &CachedBinding, kind: ParentKind, role: &str) -> bool {
    let Some(owner) = &child.meta.controller else { return false };
    let owner = Identity { kind: kind.kind(), namespace: None, name: &owner.name, uid: &owner.uid };
    annotated_role(child) == Some(role) || generated_name(owner, role) == *child.meta.key.name
}

/// The name of the child for a role. It prefers an existing child with the generated name, then a child that was
/// adopted for the role, then a restored child with the same DNS names. The children in `taken` have other roles.
pub fn name_for_role(
    parent: Identity,
    role: &str,
    spec: Option<&DnsBindingSpec>,
    children: &[Arc<CachedBinding>],
    taken: &[ObjectKey],
) -> String {
    let generated = generated_name(parent, role);
    if children.iter().any(|child| *child.meta.key.name == generated) {
        return generated;
    }
    let available = || children.iter().filter(|child| !child.meta.deleting && !taken.contains(&child.meta.key));
    let adopted = available()
        .find(|child| parent.controls(child.meta.controller.as_ref()) && annotated_role(child) == Some(role));
    let restored = available().find(|child| match (child.readable_spec(), spec) {
        (Some(old), Some(new)) => {
            child.meta.controller.is_none() && old.names == new.names && old.provider == new.provider
        }
        _ => false,
    });
    adopted.or(restored).map_or(generated, |child| child.meta.key.name.to_string())
}
