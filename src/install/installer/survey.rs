//! Reads what the cluster already has.

use ipnet::IpNet;
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Pod},
    },
    apimachinery::pkg::version::Info,
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    install::{OPERATOR, pod},
    k8s::{
        cache::{Scope, ViewOf, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
        view::{self, Meta, MetadataOnly},
    },
};

pub const KUBE_SYSTEM: &str = "kube-system";

/// The default stands for an empty cluster.
#[derive(Default)]
pub struct Survey {
    pub namespace: Option<Meta>,
    /// The operator's Deployments, in any namespace.
    pub operators: Vec<Deployment>,
    pub daemon_sets: Vec<ObjectKey>,
    pub nodes: Vec<view::Node>,
    /// Whether kube-controller-manager allocates podCIDRs. `None` if it is not a pod of this cluster.
    pub controller_manager_allocates: Option<bool>,
    pub kubeadm_pod_cidrs: Vec<IpNet>,
    pub config: Option<view::MoorlineConfig>,
    pub pools: Vec<view::SubnetPool>,
    pub edge_syncs: Vec<view::EdgeSync>,
}

pub async fn version(cluster: &Cluster) -> Result<Info, ApiError> {
    Ok(serde_json::from_str(&cluster.get_path(&kind::NAMESPACE, "/version").await?)?)
}

async fn list_ours<T: ViewOf<K> + DeserializeOwned, K>(cluster: &Cluster, scope: Scope<K>) -> Result<Vec<T>, ApiError> {
    match list(cluster, &scope).await {
        Err(ApiError::CrdsMissing) => Ok(Vec::new()),
        objects => objects,
    }
}

/// Parses one key of a ConfigMap in kube-system. `None` if it is absent, or is not what `T` expects.
pub async fn setting<T: DeserializeOwned>(cluster: &Cluster, name: &str, key: &str) -> Result<Option<T>, ApiError> {
    let config_map = cluster.get::<ConfigMap>(&kind::CONFIG_MAP, &ObjectKey::new(KUBE_SYSTEM, name)).await?;
    Ok(config_map.and_then(|config_map| serde_yaml::from_str(config_map.data?.get(key)?).ok()))
}

impl Survey {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let namespace = ObjectKey::global(cluster.namespace.clone());
        let namespace = cluster.get::<MetadataOnly>(&kind::NAMESPACE, &namespace).await?;
        let operators = Scope::all(&kind::DEPLOYMENT).with_field("metadata.name", OPERATOR);
        let daemon_sets: Vec<MetadataOnly> = list(cluster, &Scope::all(&kind::DAEMON_SET).metadata_only()).await?;
        let managers = Scope::all(&kind::POD).in_namespace(Some(KUBE_SYSTEM));
        let managers: Vec<Pod> = list(cluster, &managers.with_labels("component=kube-controller-manager")).await?;
        let kubeadm: Option<KubeadmConfig> = setting(cluster, "kubeadm-config", "ClusterConfiguration").await?;
        Ok(Self {
            namespace: namespace.map(|namespace| namespace.metadata),
            operators: list(cluster, &operators).await?,
            daemon_sets: daemon_sets.into_iter().map(|daemon_set| daemon_set.metadata.key).collect(),
            nodes: list(cluster, &Scope::all(&kind::NODE)).await?,
            controller_manager_allocates: managers.iter().map(allocates).max(),
            kubeadm_pod_cidrs: kubeadm.map(|config| ranges(&config.networking.pod_subnet)).unwrap_or_default(),
            config: list_ours(cluster, Scope::all(&kind::MOORLINE_CONFIG)).await?.pop(),
            pools: list_ours(cluster, Scope::all(&kind::SUBNET_POOL)).await?,
            edge_syncs: list_ours(cluster, Scope::all(&kind::EDGE_SYNC)).await?,
        })
    }

    /// Whether something other than Moorline gives the nodes their podCIDRs.
    pub fn has_other_allocator(&self) -> bool {
        let has_foreign_subnets = self.pools.is_empty() && self.nodes.iter().any(|node| !node.pod_cidrs.is_empty());
        self.controller_manager_allocates.unwrap_or(has_foreign_subnets)
    }

    /// Whether the namespace is Moorline's own, or is yet to be created.
    pub fn owns_namespace(&self) -> bool {
        let is_ours =
            |namespace: &Meta| pod::app_label().iter().all(|(key, app)| namespace.labels.get(key) == Some(app));
        self.namespace
            .as_ref()
            .is_none_or(|namespace| is_ours(namespace) || *namespace.key.name == *crate::install::NAMESPACE)
    }
}

/// The ranges in a list that is separated by commas.
pub fn ranges(list: &str) -> Vec<IpNet> {
    list.split(',').filter_map(|range| range.trim().parse().ok()).collect()
}

fn allocates(manager: &Pod) -> bool {
    let containers = manager.spec.iter().flat_map(|spec| &spec.containers);
    let words = containers.flat_map(|container| container.command.iter().chain(&container.args).flatten());
    words
        .filter_map(|word| word.strip_prefix("--allocate-node-cidrs"))
        .next_back()
        .is_some_and(|value| value != "=false")
}

#[derive(Deserialize)]
struct KubeadmConfig {
    networking: Networking,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Networking {
    pod_subnet: String,
}
