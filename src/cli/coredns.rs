//! `moorline coredns`. It runs with the user's rights, so that the operator needs none to the cluster's DNS.

use std::{collections::BTreeMap, process::ExitCode};

use clap::Args;
use k8s_openapi::{
    api::core::v1::{ConfigMap, Service},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::api::Patch;
use serde::Serialize;

use super::{ClusterArgs, Error, print};
use crate::{
    api::{DnsConfig, MoorlineConfig, MoorlineConfigSpec},
    dns::{corefile, name::Name},
    k8s::{cluster::Cluster, key::ObjectKey, kind, request::ApiRequest, view},
    settings::config_key,
    wellknown::DNS_SERVICE,
};

const COREFILE_KEY: &str = "Corefile";
const CUSTOM_CONFIG_MAP: &str = "coredns-custom";
const CUSTOM_KEY: &str = "moorline.server";

#[derive(Args)]
pub struct CorednsArgs {
    /// Further zones of the built-in server to forward, besides its default zone
    #[arg(long, value_name = "ZONES", value_delimiter = ',', value_parser = Name::host)]
    zones: Vec<Name>,
    /// Take the forwarding out again
    #[arg(long, conflicts_with = "zones")]
    remove: bool,
    /// Print the change, and make none
    #[arg(long)]
    dry_run: bool,
    /// CoreDNS's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    coredns_namespace: String,
    /// The ConfigMap with the Corefile
    #[arg(long, value_name = "NAME", default_value = "coredns")]
    config_map: String,
    /// The Service in front of CoreDNS
    #[arg(long, value_name = "NAME", default_value = "kube-dns")]
    service: String,
}

#[derive(Serialize)]
struct DataPatch<'a> {
    metadata: ObjectMeta,
    /// `None` removes the key.
    data: BTreeMap<&'a str, Option<&'a str>>,
}

struct Setup<'a> {
    cluster: &'a Cluster,
    args: &'a CorednsArgs,
}

pub async fn run(args: CorednsArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let setup = Setup { cluster: &cluster.connect().await?.retrying(), args: &args };
    let key = setup.key(&args.config_map);
    let config_map = setup.cluster.get::<ConfigMap>(&kind::CONFIG_MAP, &key).await?;
    let Some(current) = config_map.as_ref().and_then(|config_map| config_map.data.as_ref()?.get(COREFILE_KEY)) else {
        return Err(format!("there is no ConfigMap {key} with a Corefile; name CoreDNS's with --config-map").into());
    };
    let rest = corefile::without_section(current);
    let custom_key = setup.key(CUSTOM_CONFIG_MAP);
    let is_imported = corefile::imports_custom_servers(&rest);
    let custom: Option<ConfigMap> =
        if is_imported { setup.cluster.get(&kind::CONFIG_MAP, &custom_key).await? } else { None };
    let (mut earlier, mut others) = (current.clone(), rest.clone());
    for (data_key, text) in custom.iter().filter_map(|custom| custom.data.as_ref()).flatten() {
        if data_key == CUSTOM_KEY {
            earlier += &format!("\n{text}");
        } else if data_key.ends_with(".server") {
            others += &format!("\n{text}");
        }
    }
    let section = if args.remove { None } else { Some(setup.section(&others).await?) };
    let after = format!("{others}\n{}", section.as_deref().unwrap_or_default());
    for zone in corefile::zones(&earlier).filter(|zone| !corefile::has_zone(&after, zone)) {
        print(&format!("The zone {zone} will no longer be forwarded.\n"));
    }
    if is_imported {
        setup.write(&custom_key, custom.as_ref(), CUSTOM_KEY, section.as_deref()).await?;
    } else {
        let edited = section.as_ref().map_or(rest.clone(), |section| format!("{}\n{section}", rest.trim_end()));
        setup.write(&key, config_map.as_ref(), COREFILE_KEY, Some(&edited)).await?;
    }
    match section {
        Some(section) if args.dry_run => print(&format!("\n{section}")),
        None if args.dry_run => {}
        _ if corefile::reloads(&rest) => print("CoreDNS picks up a change within about two minutes.\n"),
        _ => print("This Corefile has no reload plugin, so restart CoreDNS.\n"),
    }
    Ok(ExitCode::SUCCESS)
}

impl Setup<'_> {
    fn key(&self, name: &str) -> ObjectKey {
        ObjectKey::new(&*self.args.coredns_namespace, name)
    }

    async fn step(&self, description: &str, request: ApiRequest<'_>) -> Result<(), Error> {
        print(&format!("{}{description}\n", if self.args.dry_run { "would " } else { "" }));
        if !self.args.dry_run {
            self.cluster.call(request).await?;
        }
        Ok(())
    }

    async fn cluster_ips(&self, service: &ObjectKey, remedy: &str) -> Result<Vec<String>, Error> {
        let found = self.cluster.get::<Service>(&kind::SERVICE, service).await?;
        let addresses =
            found.and_then(|service| service.spec?.cluster_ips).filter(|all| all.iter().all(|ip| ip != "None"));
        addresses.ok_or_else(|| format!("there is no Service {service} with a cluster IP; {remedy}").into())
    }

    /// Returns the server blocks. It also points the built-in server at CoreDNS for CNAMEs that leave its zones.
    async fn section(&self, rest: &str) -> Result<String, Error> {
        let not_running = "check that the operator runs with its DNS component";
        let config = self.cluster.get::<view::MoorlineConfig>(&kind::MOORLINE_CONFIG, &config_key()).await?;
        let settings = config.and_then(|config| config.status.effective?.dns);
        let settings = settings.ok_or(format!("the MoorlineConfig has no status; {not_running}"))?;
        let servers = self.cluster_ips(&self.cluster.own_key(DNS_SERVICE), not_running).await?;
        let mut zones = self.args.zones.clone();
        zones.push(Name::host(&settings.zone.unwrap_or_default())?);
        zones.sort();
        zones.dedup();
        for zone in zones.extract_if(.., |zone| corefile::has_zone(rest, zone)) {
            print(&format!("CoreDNS already has a block for {zone}, which is left as it is.\n"));
        }
        if settings.upstreams.is_none_or(|upstreams| upstreams.is_empty()) {
            let upstreams = self.cluster_ips(&self.key(&self.args.service), "name CoreDNS's with --service").await?;
            let description = format!("set spec.dns.upstreams of the MoorlineConfig to {}", upstreams.join(", "));
            let dns = Some(DnsConfig { upstreams: Some(upstreams), ..DnsConfig::default() });
            let patch = MoorlineConfig::new(&config_key().name, MoorlineConfigSpec { dns, ..Default::default() });
            self.step(&description, ApiRequest::patch(&kind::MOORLINE_CONFIG, &config_key(), &Patch::Merge(&patch))?)
                .await?;
        }
        Ok(corefile::section(&zones, corefile::port(rest), &servers))
    }

    /// Sets or removes one key of a ConfigMap. It fails if someone has changed the ConfigMap since it was read.
    async fn write(
        &self,
        key: &ObjectKey,
        current: Option<&ConfigMap>,
        data_key: &str,
        text: Option<&str>,
    ) -> Result<(), Error> {
        if current.and_then(|current| current.data.as_ref()?.get(data_key)).map(String::as_str) == text {
            print(&format!("The ConfigMap {key} needs no change.\n"));
            return Ok(());
        }
        let resource_version = current.and_then(|current| current.metadata.resource_version.clone());
        let metadata = ObjectMeta { name: Some(key.name.to_string()), resource_version, ..ObjectMeta::default() };
        let patch = DataPatch { metadata, data: [(data_key, text)].into() };
        let request = match current {
            Some(_) => ApiRequest::patch(&kind::CONFIG_MAP, key, &Patch::Merge(&patch)),
            None => ApiRequest::create(&kind::CONFIG_MAP, key.namespace(), &patch),
        };
        self.step(&format!("update {data_key} in the ConfigMap {key}"), request?).await
    }
}
