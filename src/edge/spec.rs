//! Validates an EdgeSync's spec, and decides which nodes it selects.

use std::sync::Arc;

use super::pod_access::Coverage;
use crate::{
    api::{EdgeSyncSpec, ExtraObjects},
    k8s::{
        cache::{Cache, Change},
        selector::Selector,
        view,
    },
};

/// A spec that could be decoded, with its selectors parsed.
pub struct ValidSpec {
    pub nodes: Selector,
    pub namespaces: Selector,
    pub services: Selector,
    pub backend_pods: bool,
    pub extra: Vec<ExtraObjects>,
    pub site_label: Option<String>,
    /// Set with `inClusterAPI`. It lacks the extra objects, whose kinds have yet to be discovered.
    pub coverage: Option<Coverage>,
}

impl ValidSpec {
    /// The error is a message for the `Ready` condition.
    pub fn parse(sync: &view::EdgeSync) -> Result<Self, String> {
        let EdgeSyncSpec { node_selector, services, extra, site, in_cluster_api, .. } =
            sync.spec.as_ref().map_err(Clone::clone)?;
        let coverage = in_cluster_api.then(|| Coverage {
            namespace_selector: services.namespace_selector.clone(),
            has_all_services: Selector::new(services.selector.as_ref()) == Ok(Selector::default()),
            extra: Vec::new(),
        });
        Ok(Self {
            namespaces: Selector::new(services.namespace_selector.as_ref())?,
            services: Selector::new(services.selector.as_ref())?,
            nodes: Selector::new(Some(node_selector))?,
            backend_pods: services.backend_pods,
            extra: extra.clone(),
            site_label: site.as_ref().map(|site| site.topology_key.clone()),
            coverage,
        })
    }
}

/// Fails if any part of the spec is invalid.
pub fn node_selector(sync: &view::EdgeSync) -> Result<Selector, String> {
    ValidSpec::parse(sync).map(|spec| spec.nodes)
}

/// Whether any EdgeSync selects a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    Selected,
    NotSelected,
    /// An EdgeSync is invalid, or there is none at all, as during a restore.
    Unknown,
}

impl Selection {
    pub fn of(node: &view::Node, syncs: &Cache<view::EdgeSync>) -> Self {
        let syncs = syncs.all();
        let mut selection = if syncs.is_empty() { Self::Unknown } else { Self::NotSelected };
        for sync in syncs.iter().filter(|sync| !sync.meta.deleting) {
            match node_selector(sync) {
                Ok(selector) if selector.matches(&node.labels) => return Self::Selected,
                Ok(_) => {}
                Err(_) => selection = Self::Unknown,
            }
        }
        selection
    }
}

/// Whether an EdgeSync was created, deleted or given another spec.
pub fn spec_changed(change: &Change<'_, view::EdgeSync>) -> bool {
    let version = |sync: &Arc<view::EdgeSync>| (sync.meta.uid.clone(), sync.meta.generation, sync.meta.deleting);
    // After a restore of etcd, the same generation may have a different spec.
    change.old.map(version) != change.new.map(version)
        || change.old.map(|old| &old.spec) != change.new.map(|new| &new.spec)
}

/// Whether a change to a Node can alter which EdgeSyncs select it, or the origins of its copy.
pub fn may_change_selection(change: &Change<'_, view::Node>) -> bool {
    change.old.map(|old| (&old.uid, &old.labels)) != change.new.map(|new| (&new.uid, &new.labels))
}
