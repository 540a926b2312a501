//! Fits the kube-proxy and the CoreDNS in `config/edge` to the cluster.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::{ConfigMap, PodSpec, Service},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Options,
    kube_proxy::{self, KubeProxyPatch},
    objects::{Manifest, new_pool_ranges},
    survey::{self, KUBE_SYSTEM, Survey},
};
use crate::{
    install::manifests::operator::EDGE,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
    },
    util::{
        error::Error,
        finding::{Findings, Level},
    },
};

const KUBE_PROXY: &str = include_str!("../../../config/edge/kube-proxy.yaml");
const COREDNS: &str = include_str!("../../../config/edge/coredns.yaml");
const KUSTOMIZATION: &str = include_str!("../../../config/edge/kustomization.yaml");
const GROUP: &str = "kube-proxy and CoreDNS for the edge nodes";
/// By convention the tenth address is the cluster's DNS server. Kubernetes gives out the first 16 or more last.
const FIRST_DNS_CANDIDATE: usize = 10;

/// What the add-ons are derived from.
pub struct Source {
    version: String,
    kube_proxy: Option<DaemonSet>,
    proxy_config: ProxyConfig,
    coredns: Option<PodSpec>,
    corefile: String,
    service_ranges: Vec<IpNet>,
    services: Vec<Service>,
    /// What is there from an earlier run or from `config/edge`, with the user's edits.
    existing_proxy: Option<DaemonSet>,
    existing_dns: Option<DaemonSet>,
    existing_corefile: Option<ConfigMap>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ProxyConfig {
    mode: String,
    #[serde(rename = "clusterCIDR")]
    cluster_cidr: String,
}

#[derive(Deserialize)]
struct ServiceCidr {
    spec: ServiceCidrSpec,
}

#[derive(Deserialize)]
struct ServiceCidrSpec {
    cidrs: Vec<IpNet>,
}

#[derive(Deserialize)]
struct Kustomization {
    images: Vec<ShippedImage>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShippedImage {
    name: String,
    new_name: String,
    new_tag: String,
}

fn shipped<T: DeserializeOwned>(file: &str, index: usize) -> Result<T, Error> {
    Ok(T::deserialize(serde_yaml::Deserializer::from_str(file).nth(index).ok_or("config/edge lacks an object")?)?)
}

fn pod_of(daemon_set: &mut DaemonSet) -> &mut PodSpec {
    daemon_set.spec.get_or_insert_default().template.spec.get_or_insert_default()
}

impl Source {
    pub async fn read(cluster: &Cluster, version: &str) -> Result<Self, ApiError> {
        let servers = Scope::all(&kind::DEPLOYMENT).in_namespace(Some(KUBE_SYSTEM)).with_labels("k8s-app=kube-dns");
        let servers: Vec<Deployment> = list(cluster, &servers).await?;
        let is_coredns = |pod: &PodSpec| pod.containers.first().is_some_and(|first| first.name == "coredns");
        let corefile = cluster.get::<ConfigMap>(&kind::CONFIG_MAP, &ObjectKey::new(KUBE_SYSTEM, "coredns")).await?;
        let ranges = cluster.get::<ServiceCidr>(&kind::SERVICE_CIDR, &ObjectKey::global("kubernetes")).await?;
        Ok(Self {
            version: version.split(['+', '-']).next().unwrap_or(version).into(),
            kube_proxy: cluster.get(&kind::DAEMON_SET, &kube_proxy::key()).await?,
            proxy_config: survey::setting(cluster, "kube-proxy", "config.conf").await?.unwrap_or_default(),
            coredns: servers.into_iter().filter_map(|server| server.spec?.template.spec).find(is_coredns),
            corefile: corefile.and_then(|config_map| config_map.data?.remove("Corefile")).unwrap_or_default(),
            service_ranges: ranges.map(|ranges| ranges.spec.cidrs).unwrap_or_default(),
            services: list(cluster, &Scope::all(&kind::SERVICE)).await?,
            existing_proxy: cluster.get(&kind::DAEMON_SET, &ObjectKey::new(KUBE_SYSTEM, "edge-kube-proxy")).await?,
            existing_dns: cluster.get(&kind::DAEMON_SET, &ObjectKey::new(KUBE_SYSTEM, "edge-dns")).await?,
            existing_corefile: cluster.get(&kind::CONFIG_MAP, &ObjectKey::new(KUBE_SYSTEM, "edge-dns")).await?,
        })
    }

    pub fn derive(
        mut self,
        survey: &Survey,
        options: &Options,
        findings: &mut Findings,
    ) -> Result<(Vec<Manifest>, Option<KubeProxyPatch>), Error> {
        let (mut proxy, mut dns): (DaemonSet, DaemonSet) = (shipped(KUBE_PROXY, 0)?, shipped(COREDNS, 2)?);
        let clusters_proxy = self.kube_proxy.as_mut().map(|daemon_set| pod_of(daemon_set).clone());
        self.use_image(pod_of(&mut proxy), clusters_proxy.as_ref(), findings)?;
        self.use_image(pod_of(&mut dns), self.coredns.as_ref(), findings)?;
        // The nodes' kernels are known to support the cluster's own mode. An empty mode means iptables.
        if self.kube_proxy.is_some() && self.proxy_config.mode != "nftables" {
            let words = pod_of(&mut proxy).containers.iter_mut().flat_map(|proxy| proxy.command.iter_mut().flatten());
            words.for_each(|word| *word = word.replace("--proxy-mode=nftables", "--proxy-mode=iptables"));
        }

        let (mut service, mut config_map): (Service, ConfigMap) = (shipped(COREDNS, 0)?, shipped(COREDNS, 1)?);
        let (address, domain) = (self.dns_address()?, cluster_domain(&self.corefile));
        service.spec.get_or_insert_default().cluster_ip = Some(address.to_string());
        let mut ranges = [survey::ranges(&self.proxy_config.cluster_cidr), new_pool_ranges(survey, options)].concat();
        let pools = survey.pools.iter().filter_map(|pool| pool.spec.as_ref().ok());
        ranges.extend(pools.flat_map(|spec| &spec.cidrs).filter_map(|range| range.to_string().parse::<IpNet>().ok()));
        for corefile in config_map.data.iter_mut().flat_map(BTreeMap::values_mut) {
            let allowed: String = IpNet::aggregate(&ranges).iter().map(|range| format!("{range} ")).collect();
            *corefile =
                corefile.replace("cluster.local", domain).replace("allow net ", &format!("allow net {allowed}"));
        }
        let message = match self.existing_corefile {
            Some(existing) => {
                config_map.data = existing.data;
                format!("The edge nodes' DNS server is at {address}, and keeps its Corefile.")
            }
            None => format!("The edge nodes' DNS server answers for {domain} at {address}."),
        };
        findings.add(Level::Ok, "edge", message);
        keep_edits(&mut proxy, self.existing_proxy, self.kube_proxy.is_some());
        keep_edits(&mut dns, self.existing_dns, self.coredns.is_some());

        let patch = self.kube_proxy.and_then(KubeProxyPatch::keeping_off_edge_nodes);
        let labelled = survey.nodes.iter().filter(|node| node.labels.contains_key(EDGE)).count();
        if patch.is_some() && labelled > 0 {
            let message =
                format!("The {labelled} nodes with the edge label have no kube-proxy until they run `moorline edge`.");
            findings.add(Level::Warning, "edge", message);
        }
        let manifests = vec![
            Manifest::in_namespace(GROUP, KUBE_SYSTEM, service)?,
            Manifest::in_namespace(GROUP, KUBE_SYSTEM, config_map)?,
            Manifest::in_namespace(GROUP, KUBE_SYSTEM, dns)?,
            Manifest::in_namespace(GROUP, KUBE_SYSTEM, proxy)?,
        ];
        Ok((manifests, patch))
    }

    /// Takes the image of the cluster's own pod, or else that of the Kubernetes project.
    fn use_image(&self, ours: &mut PodSpec, clusters: Option<&PodSpec>, findings: &mut Findings) -> Result<(), Error> {
        ours.image_pull_secrets = clusters.and_then(|pod| pod.image_pull_secrets.clone());
        let container = ours.containers.first_mut().ok_or("config/edge lacks a container")?;
        let name = &container.name;
        if let Some(image) = clusters.and_then(|pod| pod.containers.first()?.image.clone()) {
            findings.add(Level::Ok, "edge", format!("The edge nodes' {name} runs {image}, as the cluster's does."));
            container.image = Some(image);
            return Ok(());
        }
        let mut images = shipped::<Kustomization>(KUSTOMIZATION, 0)?.images.into_iter();
        let usual = images.find(|image| image.name == *name).ok_or("config/edge lacks an image")?;
        let image = format!("{}:{}", usual.new_name, if name == "kube-proxy" { &self.version } else { &usual.new_tag });
        let message = format!(
            "The cluster has no {name} in kube-system, so a new one for the edge nodes runs {image}. Keep whatever does its job \
             off those nodes."
        );
        findings.add(Level::Warning, "edge", message);
        container.image = Some(image);
        Ok(())
    }

    /// The kubelets hold this address, so one that is in use is kept.
    fn dns_address(&self) -> Result<IpAddr, Error> {
        let addresses = |service: &Service| -> Vec<IpAddr> {
            let all = service.spec.iter().flat_map(|spec| spec.cluster_ips.iter().flatten());
            all.filter_map(|address| address.parse().ok()).collect()
        };
        let is_ours = |service: &&Service| {
            let ObjectMeta { namespace, name, .. } = &service.metadata;
            (namespace.as_deref(), name.as_deref()) == (Some(KUBE_SYSTEM), Some("edge-dns"))
        };
        let current = self.services.iter().filter(is_ours).flat_map(addresses).next();
        let taken: HashSet<IpAddr> = self.services.iter().flat_map(addresses).collect();
        let range = self
            .service_ranges
            .first()
            .ok_or("The cluster has no ServiceCIDR named kubernetes. Apply config/edge by hand")?;
        // An IPv6 range's own address counts as a host.
        let mut candidates = range.hosts().filter(|address| *address != range.network()).skip(FIRST_DNS_CANDIDATE);
        let free = current.or_else(|| candidates.find(|address| !taken.contains(address)));
        Ok(free
            .ok_or_else(|| format!("The Service range {range} has no free address for edge-dns. Delete a Service"))?)
    }
}

/// Keeps a container's command line and resources, and its image too unless that follows the cluster's.
fn keep_edits(new: &mut DaemonSet, existing: Option<DaemonSet>, is_image_derived: bool) {
    let Some(old_pod) = existing.and_then(|existing| existing.spec?.template.spec) else { return };
    let new_pod = pod_of(new);
    if !is_image_derived {
        new_pod.image_pull_secrets = old_pod.image_pull_secrets;
    }
    for (new, old) in new_pod.containers.iter_mut().zip(old_pod.containers) {
        (new.command, new.args, new.resources) = (old.command, old.args, old.resources);
        if !is_image_derived {
            new.image = old.image;
        }
    }
}

/// The first zone of the Corefile's `kubernetes` plugin.
fn cluster_domain(corefile: &str) -> &str {
    let mut zones =
        corefile.lines().filter_map(|line| line.trim().strip_prefix("kubernetes ")).flat_map(str::split_whitespace);
    let domain =
        zones.find(|zone| zone.contains(char::is_alphabetic) && !zone.trim_end_matches('.').ends_with(".arpa"));
    domain.map_or("cluster.local", |domain| domain.trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_domain_is_the_first_forward_zone() {
        for (corefile, expected) in [
            (".:53 {\n  kubernetes corp.example. in-addr.arpa {\n", "corp.example"),
            ("kubernetes ip6.arpa 10.0.0.0/8 shop.local {", "shop.local"),
            ("# kubernetes old.local\nkubernetes {", "cluster.local"),
        ] {
            assert_eq!(cluster_domain(corefile), expected);
        }
    }
}
