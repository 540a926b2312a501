//! Publishes what nodes and other replicas need to reach and trust the hub: its CA and its addresses.
//!
//! - Watches: the ConfigMap `moorline-hub`, the MoorlineConfig, the settings and the hub's TLS identity.
//! - Owns: that ConfigMap, on behalf of the MoorlineConfig. It gives nodes the CA and the hub's addresses.
//! - Writes: the ConfigMap, and the Secret `moorline-hub-ca` with the CA and the leader's address.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::api::Patch;
use serde::Deserialize;

use super::{HubServer, identity, tls::Authority};
use crate::{
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        writer::{MetadataPatch, Writer},
    },
    k8s::{
        cache::{Cache, Scope, ViewOf},
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        kind::{CONFIG_MAP, MOORLINE_CONFIG, SECRET},
        owner,
        request::ApiRequest,
        view::{self, Meta},
    },
    settings::config_key,
    wellknown::hub::{CA_SECRET, TRUST_CONFIG_MAP, Trust},
};

pub struct HubTrustReconciler {
    hub: Arc<HubServer>,
    writer: Writer,
    config_maps: Cache<TrustConfigMap>,
    configs: Cache<view::MoorlineConfig>,
}

#[derive(PartialEq, Deserialize)]
struct TrustConfigMap {
    metadata: Meta,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl ViewOf<ConfigMap> for TrustConfigMap {}

impl Reconciler for HubTrustReconciler {
    const NAME: &'static str = "hub-trust";
    const CONCURRENCY: usize = 1;
    /// Always the key of the ConfigMap.
    type Key = ObjectKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        let operator = &self.hub.operator;
        let key = operator.cluster.own_key(TRUST_CONFIG_MAP);
        let enqueue = || queue.add(operator.cluster.own_key(TRUST_CONFIG_MAP));
        vec![
            Watch::objects(&self.config_maps, queue),
            Watch::mapped(&self.configs, queue, move |_, queue| queue.add(key.clone())),
            Watch::channel(self.hub.identity.subscribe(), enqueue),
            Watch::channel(operator.settings.clone(), enqueue),
        ]
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let secret_key = self.hub.operator.cluster.own_key(CA_SECRET);
        let secret = self.get_or_create_secret(&secret_key).await?;
        let config = self.configs.get(&config_key());
        let current = self.config_maps.get(&key);
        let plan = plan(Observed {
            key: &key,
            config: config.as_ref().map(|config| &config.meta),
            current: current.as_deref(),
            trust: identity::trust(&secret, &self.hub.operator.settings.borrow()),
            recorded_address: identity::leader_address(&secret),
            own_address: self.hub.address.get().copied(),
            is_hub_active: *self.hub.is_active.borrow(),
        });

        if let Some(address) = plan.leader_address {
            self.record_leader_address(&secret_key, address).await?;
        }
        match (plan.config_map, current) {
            (None, _) => {}
            (Some(desired), None) => self.writer.create(&self.config_maps, &key, &desired).await?,
            (Some(desired), Some(current)) => {
                if plan.is_orphan {
                    self.writer.warn_of_orphan(&CONFIG_MAP, &current.metadata).await;
                }
                self.writer.replace(&self.config_maps, &key, &desired).await?;
            }
        }
        Ok(Action::AwaitChange)
    }
}

impl HubTrustReconciler {
    /// Starts the controller's caches, and waits until they have synced.
    pub async fn new(hub: Arc<HubServer>, writer: Writer) -> Self {
        let (factory, key) = (&hub.operator.cache_factory, hub.operator.cluster.own_key(TRUST_CONFIG_MAP));
        let config_maps = factory.cache(Scope::one(&CONFIG_MAP, &key));
        let configs = factory.cache(Scope::one(&MOORLINE_CONFIG, &config_key()));
        tokio::join!(config_maps.synced(), configs.synced());
        Self { hub, writer, config_maps, configs }
    }

    /// Reads from the API server, because the operator watches no Secret while the hub is not active.
    async fn get_or_create_secret(&self, key: &ObjectKey) -> Result<Secret, ReconcileError> {
        if let Some(secret) = self.hub.operator.cluster.get(&SECRET, key).await? {
            return Ok(secret);
        }
        let authority = Authority::generate("Moorline hub CA")
            .map_err(|error| ReconcileError::new(ErrorClass::Transient, format!("cannot generate a CA: {error}")))?;
        let data = [("tls.crt", authority.certificate), ("tls.key", authority.key)];
        let secret = Secret {
            metadata: owner::labelled(key),
            type_: Some("kubernetes.io/tls".into()),
            data: Some(data.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into()),
            ..Secret::default()
        };
        let request = ApiRequest::create(&SECRET, key.namespace(), &secret)?;
        Ok(serde_json::from_str(&self.writer.send(request).await?).map_err(ApiError::from)?)
    }

    async fn record_leader_address(&self, key: &ObjectKey, address: String) -> Result<(), ApiError> {
        let annotations = Some([(identity::LEADER_ADDRESS.into(), address)].into());
        let patch = MetadataPatch { metadata: ObjectMeta { annotations, ..ObjectMeta::default() } };
        self.writer.send(ApiRequest::patch(&SECRET, key, &Patch::Merge(&patch))?).await.map(drop)
    }
}

struct Observed<'a> {
    key: &'a ObjectKey,
    config: Option<&'a Meta>,
    current: Option<&'a TrustConfigMap>,
    trust: Trust,
    /// The leader's address as the Secret has it.
    recorded_address: Option<&'a str>,
    own_address: Option<SocketAddr>,
    is_hub_active: bool,
}

#[derive(Debug, Default, PartialEq)]
struct Plan {
    /// The address to record on the Secret.
    leader_address: Option<String>,
    /// The ConfigMap to create, or to replace the current one with.
    config_map: Option<ConfigMap>,
    /// The current ConfigMap is controlled by something other than the MoorlineConfig.
    is_orphan: bool,
}

fn plan(observed: Observed) -> Plan {
    let mut plan = Plan::default();
    // An inactive hub still replaces an earlier leader's address, since another replica may have a node to report.
    if observed.is_hub_active || observed.recorded_address.is_some() {
        let own_address = observed.own_address.map(|address| address.to_string());
        if own_address.as_deref() != observed.recorded_address {
            plan.leader_address = own_address;
        }
    }

    let Some(config) = observed.config else { return plan };
    let owner = config.identity(&MOORLINE_CONFIG);
    let data = observed.trust.to_data();
    let mut metadata = owner.child(observed.key);
    if let Some(current) = observed.current {
        let is_owned = owner.controls(current.metadata.controller.as_ref());
        if is_owned && current.data == data && owner::has_our_label(&current.metadata.labels) {
            return plan;
        }
        plan.is_orphan = !is_owned && current.metadata.controller.is_some();
        metadata.resource_version = Some(current.metadata.resource_version.clone());
    }
    plan.config_map = Some(ConfigMap { metadata, data: Some(data), ..ConfigMap::default() });
    plan
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    static KEY: LazyLock<ObjectKey> = LazyLock::new(|| ObjectKey::new("moorline", TRUST_CONFIG_MAP));
    static CONFIG: LazyLock<Meta> = LazyLock::new(|| Meta { key: config_key(), uid: "1".into(), ..Meta::default() });

    fn observed(current: Option<&TrustConfigMap>) -> Observed<'_> {
        Observed {
            key: &KEY,
            config: Some(&CONFIG),
            current,
            trust: Trust { authorities: "ca".into(), urls: Vec::new() },
            recorded_address: None,
            own_address: "192.0.2.1:10443".parse().ok(),
            is_hub_active: false,
        }
    }

    /// The ConfigMap that the first plan creates, as the cache would return it.
    fn created() -> TrustConfigMap {
        let mut config_map = plan(observed(None)).config_map.unwrap();
        config_map.metadata.resource_version = Some("7".into());
        serde_json::from_value(serde_json::to_value(config_map).unwrap()).unwrap()
    }

    #[test]
    fn writes_nothing_at_rest() {
        assert_eq!(plan(observed(Some(&created()))), Plan::default());
    }

    #[test]
    fn publishes_nothing_without_a_config() {
        assert_eq!(plan(Observed { config: None, ..observed(None) }), Plan::default());
    }

    #[test]
    fn reverts_an_edit() {
        let edited = TrustConfigMap { data: BTreeMap::new(), ..created() };
        let plan = plan(observed(Some(&edited)));
        let desired = plan.config_map.unwrap();
        assert_eq!(desired.data, Some(created().data));
        assert_eq!((desired.metadata.resource_version.as_deref(), plan.is_orphan), (Some("7"), false));
    }

    #[test]
    fn adopts_an_orphan() {
        let mut orphan = created();
        orphan.metadata.controller.as_mut().unwrap().uid = "2".into();
        let plan = plan(observed(Some(&orphan)));
        assert!(plan.is_orphan && plan.config_map.is_some());
    }

    #[test]
    fn records_its_address_only_when_needed() {
        let own = Some("192.0.2.1:10443");
        for (is_hub_active, recorded_address, expected) in
            [(false, None, None), (true, None, own), (true, own, None), (false, Some("192.0.2.2:10443"), own)]
        {
            let plan = plan(Observed { is_hub_active, recorded_address, ..observed(None) });
            assert_eq!(plan.leader_address.as_deref(), expected, "{is_hub_active} {recorded_address:?}");
        }
    }
}
