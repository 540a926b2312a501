//! Keeps the cluster's own kube-proxy, which needs the API server, off the edge nodes.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, DaemonSetSpec},
    core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm},
};
use serde::Serialize;

use super::survey::KUBE_SYSTEM;
use crate::{install::manifests::operator::EDGE, k8s::key::ObjectKey};

/// On the cluster's kube-proxy while its affinity has Moorline's requirement.
const PATCHED_ANNOTATION: &str = "moorline.dev/kept-off-edge-nodes";

pub fn key() -> ObjectKey {
    ObjectKey::new(KUBE_SYSTEM, "kube-proxy")
}

/// A merge patch for the cluster's own kube-proxy.
#[derive(Serialize)]
pub struct KubeProxyPatch {
    metadata: PatchedMetadata,
    spec: PatchedSpec,
}

#[derive(Serialize)]
struct PatchedMetadata {
    annotations: BTreeMap<&'static str, Option<&'static str>>,
}

#[derive(Serialize)]
struct PatchedSpec {
    template: PatchedTemplate,
}

#[derive(Serialize)]
struct PatchedTemplate {
    spec: PatchedPod,
}

#[derive(Serialize)]
struct PatchedPod {
    affinity: PatchedAffinity,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PatchedAffinity {
    node_affinity: PatchedNodeAffinity,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PatchedNodeAffinity {
    /// `None` removes it.
    required_during_scheduling_ignored_during_execution: Option<NodeSelector>,
}

fn not_edge() -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: EDGE.into(), operator: "DoesNotExist".into(), values: None }
}

/// The alternatives of a DaemonSet's required node affinity.
fn terms(spec: Option<DaemonSetSpec>) -> Vec<NodeSelectorTerm> {
    let affinity = spec.and_then(|spec| spec.template.spec?.affinity?.node_affinity);
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
    required.map(|required| required.node_selector_terms).unwrap_or_default()
}

impl KubeProxyPatch {
    /// `None` if it is already kept off them.
    pub fn keeping_off_edge_nodes(kube_proxy: DaemonSet) -> Option<Self> {
        let old = terms(kube_proxy.spec);
        let mut new = if old.is_empty() { vec![NodeSelectorTerm::default()] } else { old.clone() };
        for requirements in new.iter_mut().map(|term| term.match_expressions.get_or_insert_default()) {
            if !requirements.contains(&not_edge()) {
                requirements.push(not_edge());
            }
        }
        (new != old).then(|| Self::new(new, Some("true")))
    }

    /// `None` unless an installation has patched it.
    pub fn undoing(kube_proxy: DaemonSet) -> Option<Self> {
        kube_proxy.metadata.annotations?.get(PATCHED_ANNOTATION)?;
        let mut terms = terms(kube_proxy.spec);
        for term in &mut terms {
            term.match_expressions.iter_mut().for_each(|requirements| requirements.retain(|each| *each != not_edge()));
            term.match_expressions.take_if(|requirements| requirements.is_empty());
        }
        // An empty term would match no node.
        terms.retain(|term| *term != NodeSelectorTerm::default());
        Some(Self::new(terms, None))
    }

    fn new(node_selector_terms: Vec<NodeSelectorTerm>, annotation: Option<&'static str>) -> Self {
        let required = (!node_selector_terms.is_empty()).then_some(NodeSelector { node_selector_terms });
        let node_affinity = PatchedNodeAffinity { required_during_scheduling_ignored_during_execution: required };
        Self {
            metadata: PatchedMetadata { annotations: [(PATCHED_ANNOTATION, annotation)].into() },
            spec: PatchedSpec {
                template: PatchedTemplate { spec: PatchedPod { affinity: PatchedAffinity { node_affinity } } },
            },
        }
    }
}
