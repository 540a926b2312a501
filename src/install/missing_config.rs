//! Builds the MoorlineConfig to create when the cluster has none.

use std::collections::BTreeSet;

use crate::{
    api::{DnsConfig, MoorlineConfig, MoorlineConfigSpec},
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        kind, view,
    },
    settings::{LiveSettings, OWNER_ID_ANNOTATION, config_key, is_valid_owner_id},
};

/// A MoorlineConfig that is empty except for the DNS owner ID of its deleted predecessor. Under another ID, every
/// published name would be in conflict.
pub async fn empty(cluster: &Cluster, live: &LiveSettings, runs_dns: bool) -> Result<MoorlineConfig, ApiError> {
    let dns = live.current.borrow().dns.clone();
    let mut owner_id = dns.owner_id;
    // After a restart, only the DnsProviders remember the ID.
    if dns.owner_id_is_default
        && runs_dns
        && let Some(recorded) = owner_id_of_providers(cluster).await?
    {
        owner_id = recorded;
    }
    let mut spec = MoorlineConfigSpec::default();
    if owner_id != live.flags.dns.owner_id {
        spec.dns = Some(DnsConfig { owner_id: Some(owner_id), ..DnsConfig::default() });
    }
    Ok(MoorlineConfig::new(&config_key().name, spec))
}

/// The owner ID in the DnsProviders' annotations, if they agree on one that is valid.
async fn owner_id_of_providers(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    let providers = match list::<view::MetadataOnly, _>(cluster, &Scope::all(&kind::DNS_PROVIDER).metadata_only()).await
    {
        Err(ApiError::CrdsMissing) => return Ok(None),
        providers => providers?,
    };
    let ids: BTreeSet<_> =
        providers.iter().filter_map(|provider| provider.metadata.annotations.get(OWNER_ID_ANNOTATION)).collect();
    Ok(match ids.first() {
        Some(&id) if ids.len() == 1 && is_valid_owner_id(id) => Some(id.clone()),
        _ => None,
    })
}

/// A copy of a MoorlineConfig that was deleted along with its CRD.
pub fn restored(deleted: &view::MoorlineConfig, live: &LiveSettings) -> MoorlineConfig {
    let spec = deleted.spec.clone().unwrap_or_else(|_| live.current.borrow().to_spec());
    let mut config = MoorlineConfig::new(&deleted.meta.key.name, spec);
    config.metadata.labels = Some(deleted.meta.labels.clone().into_iter().collect());
    config.metadata.annotations = Some(deleted.meta.annotations.clone().into_iter().collect());
    config
}
