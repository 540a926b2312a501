//! Keeps the Secret with the hub's CA, and the ConfigMap from which nodes learn the CA and the hub's addresses.

use std::collections::BTreeMap;

use http::Method;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;

use crate::{
    controller::{
        Queue, ReconcileError,
        queue::Outcome,
        writer::{MetadataPatch, PatchType, Writer},
    },
    edge::{
        hub::{Hub, identity, identity::LEADER_ADDRESS},
        tls::Authority,
    },
    k8s::{
        cache::{Cache, Scope},
        cluster::Call,
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        kind::{CONFIG_MAP, MOORLINE_CONFIG, SECRET},
        owner, view,
        view::Meta,
    },
    settings::config_key,
    wellknown::hub::{CA_SECRET, TRUST_CONFIG_MAP},
};

#[derive(PartialEq, Deserialize)]
struct Published {
    metadata: Meta,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

pub async fn keep_trust(hub: &Hub) {
    let operator = &hub.operator;
    let term = |writer: Writer| async move {
        let key = operator.cluster.own_key(TRUST_CONFIG_MAP);
        let maps = operator.cache_factory.cache::<Published>(Scope::one(&CONFIG_MAP, &key));
        let configs = operator.cache_factory.cache::<view::MoorlineConfig>(Scope::one(&MOORLINE_CONFIG, &config_key()));
        tokio::join!(maps.synced(), configs.synced());
        let queue = Queue::new("hub-trust", &operator.metrics);
        let waker = || {
            let (queue, key) = (queue.clone(), key.clone());
            move || queue.add(key.clone())
        };
        let (on_map, on_config, wake) = (waker(), waker(), waker());
        let _subscriptions = [maps.subscribe(move |_| on_map()), configs.subscribe(move |_| on_config())];
        let follow = async {
            let (mut identity, mut settings) = (hub.identity.subscribe(), operator.settings.clone());
            loop {
                wake();
                tokio::select! {
                    _ = identity.changed() => {}
                    Ok(()) = settings.changed() => {}
                }
            }
        };
        tokio::select! {
            () = queue.run(1, |key| reconcile(hub, &writer, &maps, &configs, key)) => {}
            () = follow => {}
        }
    };
    operator.while_leader(term).await;
}

async fn reconcile(
    hub: &Hub,
    writer: &Writer,
    maps: &Cache<Published>,
    configs: &Cache<view::MoorlineConfig>,
    key: ObjectKey,
) -> Outcome {
    let secret = keep_secret(hub, writer).await?;
    let Some(config) = configs.get(&config_key()) else { return Ok(None) };
    let owner = config.meta.identity(&MOORLINE_CONFIG);
    let data = identity::trust(&secret, &hub.operator.settings.borrow()).to_data();
    let is_right = |map: &Published| {
        map.data == data
            && owner.controls(map.metadata.controller.as_ref())
            && owner::has_our_label(&map.metadata.labels)
    };
    let present = maps.get(&key);
    if present.as_deref().is_some_and(is_right) {
        return Ok(None);
    }
    let mut wanted = ConfigMap { metadata: owner.child(&key), data: Some(data), ..ConfigMap::default() };
    match present {
        None => writer.create(maps, &key, &wanted).await?,
        Some(present) => {
            if present.metadata.controller.is_some() && !owner.controls(present.metadata.controller.as_ref()) {
                writer.warn_of_orphan(&CONFIG_MAP, &present.metadata).await;
            }
            wanted.metadata.resource_version = Some(present.metadata.resource_version.clone());
            let call = Call::with_body(&CONFIG_MAP, Method::PUT, CONFIG_MAP.object_path(&key), &wanted)?;
            maps.observe(&writer.send(call).await?);
        }
    }
    Ok(None)
}

/// Reads past the caches, since a cluster with no EdgeSync has no watch on any Secret.
async fn keep_secret(hub: &Hub, writer: &Writer) -> Result<Secret, ReconcileError> {
    let key = hub.operator.cluster.own_key(CA_SECRET);
    let secret = match hub.operator.cluster.get::<Secret>(&SECRET, &key).await? {
        Some(secret) => secret,
        None => {
            let Authority { certificate, key: private_key } = Authority::generate("Moorline hub CA")
                .map_err(|error| ReconcileError::new(ErrorClass::Transient, format!("cannot make a CA: {error}")))?;
            let data = [("tls.crt", certificate), ("tls.key", private_key)];
            let secret = Secret {
                metadata: owner::labelled(&key),
                type_: Some("kubernetes.io/tls".into()),
                data: Some(data.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into()),
                ..Secret::default()
            };
            let call = Call::with_body(&SECRET, Method::POST, SECRET.collection_path(key.namespace()), &secret)?;
            serde_json::from_str(&writer.send(call).await?).map_err(ApiError::from)?
        }
    };
    // An earlier leader's address is replaced too, since another replica may have a node to report.
    let is_needed = *hub.needed.borrow() || identity::leader_address(&secret).is_some();
    let address = hub.address.filter(|_| is_needed).map(|address| address.to_string());
    if let Some(address) = address.filter(|address| identity::leader_address(&secret) != Some(address)) {
        let metadata =
            ObjectMeta { annotations: Some([(LEADER_ADDRESS.into(), address)].into()), ..ObjectMeta::default() };
        writer.send(PatchType::Merge.call(&SECRET, SECRET.object_path(&key), &MetadataPatch { metadata })?).await?;
    }
    Ok(secret)
}
