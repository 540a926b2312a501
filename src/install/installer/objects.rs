//! The objects of an installation, in the order in which they are applied.

use ipnet::IpNet;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{ConfigMap, Namespace, ResourceQuota, Service, ServiceAccount},
    policy::v1::PodDisruptionBudget,
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};
use kube::Resource;
use serde::Serialize;
use serde_json::Value;

use super::{Error, Options, deployment, survey::Survey};
use crate::{
    api::{self, EdgeSync, SubnetPool, SubnetPoolSpec},
    install::{
        manifests::{operator, protected_from_pruning, roles},
        rbac,
    },
    k8s::{
        key::ObjectKey,
        kind::{self, Kind},
    },
    util::defaults::with_defaults,
};

/// On everything that `moorline install` has applied, and that `moorline uninstall` therefore deletes.
pub const INSTALLED_LABEL: &str = "moorline.dev/installed";
/// The name of the SubnetPool and of the EdgeSync that an installation may start with.
const FIRST_NAME: &str = "default";
/// flannel's, and so the one that most guides use.
const DEFAULT_POD_CIDR: &str = "10.244.0.0/16";

/// The kinds that can have [`INSTALLED_LABEL`], apart from Moorline's own, in the order in which to delete them.
pub fn installed_kinds() -> [Kind; 13] {
    [
        Kind::of::<Deployment>(),
        Kind::of::<DaemonSet>(),
        Kind::of::<Service>(),
        Kind::of::<ConfigMap>(),
        Kind::of::<PodDisruptionBudget>(),
        Kind::of::<ResourceQuota>(),
        Kind::of::<RoleBinding>(),
        Kind::of::<Role>(),
        Kind::of::<ClusterRoleBinding>(),
        Kind::of::<ClusterRole>(),
        Kind::of::<ServiceAccount>(),
        kind::CRD.clone(),
        Kind::of::<Namespace>(),
    ]
}

pub struct Manifest {
    /// What the user is told is being applied.
    pub group: &'static str,
    pub kind: Kind,
    pub key: ObjectKey,
    /// It is only passed on, to the API server or to the user.
    pub object: Value,
}

impl Manifest {
    pub fn new<K: Resource<DynamicType = ()> + Serialize>(group: &'static str, object: &K) -> Result<Self, Error> {
        let [namespace, name] =
            [&object.meta().namespace, &object.meta().name].map(|text| text.clone().unwrap_or_default());
        Ok(Self {
            group,
            kind: Kind::of::<K>(),
            key: ObjectKey::new(namespace, name),
            object: serde_json::to_value(object)?,
        })
    }

    pub fn in_namespace<K: Resource<DynamicType = ()> + Serialize>(
        group: &'static str,
        namespace: &str,
        mut object: K,
    ) -> Result<Self, Error> {
        object.meta_mut().namespace = Some(namespace.into());
        Self::new(group, &object)
    }

    pub fn mark_as_installed(&mut self) {
        self.object["metadata"]["labels"][INSTALLED_LABEL] = "true".into();
    }
}

/// The ranges for the SubnetPool. Empty if none is to be applied.
pub fn new_pool_ranges(survey: &Survey, options: &Options) -> Vec<IpNet> {
    let needs_pool = options.network && survey.pools.is_empty() && !survey.has_other_allocator();
    if !options.pod_cidrs.is_empty() || !needs_pool {
        options.pod_cidrs.iter().map(IpNet::trunc).collect()
    } else if !survey.kubeadm_pod_cidrs.is_empty() {
        survey.kubeadm_pod_cidrs.clone()
    } else {
        super::survey::ranges(DEFAULT_POD_CIDR)
    }
}

pub fn all(survey: &Survey, options: &Options) -> Result<Vec<Manifest>, Error> {
    let (namespace, mut manifests) = (&*options.namespace, Vec::new());
    for definition in api::definitions() {
        manifests.push(Manifest::new("the CRDs", &protected_from_pruning(&definition))?);
    }

    let group = "the namespace, accounts and roles";
    // A namespace that is shared with others is neither made privileged nor deleted by an uninstall.
    if survey.owns_namespace() {
        let mut object = operator::namespace();
        object.metadata.name = Some(namespace.into());
        manifests.push(Manifest::new(group, &object)?);
    }
    for account in operator::service_accounts() {
        manifests.push(Manifest::in_namespace(group, namespace, account)?);
    }
    let flags = deployment::flags(survey, options);
    let components = rbac::components().into_iter().filter(|(component, _)| deployment::runs(&flags, component));
    for grant in components.flat_map(|(_, grants)| grants) {
        if let Some((role, binding)) = roles::cluster_wide(&grant, namespace) {
            manifests.extend([Manifest::new(group, &role)?, Manifest::new(group, &binding)?]);
        }
        if let Some((role, binding)) = roles::namespaced(&grant, Some(namespace)) {
            manifests.extend([Manifest::new(group, &role)?, Manifest::new(group, &binding)?]);
        }
    }
    for role in roles::aggregated() {
        manifests.push(Manifest::new(group, &role)?);
    }

    let group = "the operator";
    manifests.extend([
        Manifest::in_namespace(group, namespace, operator::priority_quota())?,
        Manifest::in_namespace(group, namespace, operator::disruption_budget(None))?,
        Manifest::in_namespace(group, namespace, deployment::desired(survey, options))?,
    ]);

    let ranges = new_pool_ranges(survey, options);
    // A GitOps tool would prune what an earlier dry run printed and this one does not.
    let has_first_pool = survey.pools.iter().any(|pool| *pool.meta.key.name == *FIRST_NAME && pool.spec.is_ok());
    if !ranges.is_empty() || (options.dry_run && has_first_pool) {
        manifests.push(pool(survey, &ranges)?);
    }
    let first_sync = survey.edge_syncs.iter().find(|sync| *sync.meta.key.name == *FIRST_NAME);
    let spec = match first_sync.and_then(|sync| sync.spec.clone().ok()) {
        Some(spec) if options.dry_run => Some(spec),
        _ if options.edge && survey.edge_syncs.is_empty() => Some(with_defaults(serde_json::Map::new())?),
        _ => None,
    };
    if let Some(spec) = spec {
        manifests.push(Manifest::new("the EdgeSync default", &EdgeSync::new(FIRST_NAME, spec))?);
    }
    Ok(manifests)
}

/// A pool that exists keeps its other settings, and the ranges that its nodes may be using.
fn pool(survey: &Survey, ranges: &[IpNet]) -> Result<Manifest, Error> {
    #[derive(Serialize)]
    struct NewSpec<'a> {
        cidrs: &'a [IpNet],
    }
    let new: SubnetPoolSpec = with_defaults(NewSpec { cidrs: ranges })?;
    let existing = survey.pools.iter().find(|pool| *pool.meta.key.name == *FIRST_NAME);
    let mut spec = existing.and_then(|pool| pool.spec.clone().ok()).unwrap_or(new.clone());
    let added: Vec<_> = new.cidrs.into_iter().filter(|range| !spec.cidrs.contains(range)).collect();
    spec.cidrs.extend(added);
    Manifest::new("the SubnetPool default", &SubnetPool::new(FIRST_NAME, spec))
}
