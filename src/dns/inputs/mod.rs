//! Collects changes from the caches for the model.
//!
//! Nodes, Services, Ingresses, Gateways and Namespaces are watched only once a DnsBinding or a DnsProvider needs them. Changes are handed
//! over only when every cache that they need has synced, because a missing object would look like a deleted one.

pub mod binding_cache;

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    budget::{Budgeted, BudgetedCache, SettingsReceiver},
    model::{Changed, Inputs, last_admitted_spec},
    sources::{gateway, ingress},
    views::CachedBinding,
};
use crate::{
    api::DnsBindingSpec,
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription, View},
        kind,
        selector::Selector,
        view,
    },
};

/// The changes that have not been taken yet.
#[derive(Default)]
struct Pending {
    inputs: Mutex<Inputs>,
    changed: Notify,
}

/// A set of the kinds that are watched only on demand.
#[derive(Clone, Copy, Default, PartialEq)]
struct OptionalKinds {
    nodes: bool,
    /// Services and their EndpointSlices.
    services: bool,
    ingresses: bool,
    gateways: bool,
    namespaces: bool,
}

impl OptionalKinds {
    /// Adds the kinds that the changed bindings and providers need.
    fn add_needs_of(&mut self, inputs: &Inputs) {
        let mut add_source = |spec: &DnsBindingSpec| {
            let source = &spec.source;
            self.nodes |= source.nodes.is_some() || source.alias.is_some() || source.service.is_some();
            self.services |= source.service.is_some();
            self.ingresses |= source.ingress.is_some();
            self.gateways |= source.gateway.is_some();
        };
        for binding in inputs.bindings.values().flatten() {
            binding.readable_spec().into_iter().chain(&last_admitted_spec(binding)).for_each(&mut add_source);
        }
        for spec in inputs.providers.values().flatten().filter_map(|provider| provider.spec.as_ref().ok()) {
            self.namespaces |= Selector::new(Some(&spec.namespace_selector)) != Ok(Selector::default());
        }
    }
}

pub struct InputCollector {
    pub bindings: Cache<CachedBinding>,
    pub providers: Cache<view::DnsProvider>,
    cache_factory: CacheFactory,
    pending: Arc<Pending>,
    watched: OptionalKinds,
    settings: SettingsReceiver,
    subscriptions: Vec<Subscription>,
    /// The [`BudgetedCache`]s, which enforce their budgets for as long as they are kept.
    budgets: Vec<Box<dyn Any + Send + Sync>>,
}

impl InputCollector {
    /// With `retain`, bindings and providers that are deleted with their CRD stay in the caches. Only the operator
    /// sets it, because it needs permission to read CRDs.
    pub async fn start(cache_factory: &CacheFactory, settings: SettingsReceiver, retain: bool) -> Self {
        let (mut bindings, mut providers) = (Scope::all(&kind::DNS_BINDING), Scope::all(&kind::DNS_PROVIDER));
        if retain {
            (bindings, providers) = (bindings.retaining(), providers.retaining());
        }
        let bindings = BudgetedCache::new(cache_factory, bindings, &settings, binding_cache::decode);
        let mut collector = Self {
            bindings: bindings.cache.clone(),
            providers: cache_factory.cache(providers),
            cache_factory: cache_factory.clone(),
            pending: Arc::default(),
            watched: OptionalKinds::default(),
            settings,
            subscriptions: Vec::new(),
            budgets: vec![Box::new(bindings)],
        };
        collector.subscribe(collector.bindings.clone(), |inputs| &mut inputs.bindings).await;
        collector.subscribe(collector.providers.clone(), |inputs| &mut inputs.providers).await;
        collector
    }

    pub async fn changed(&self) {
        self.pending.changed.notified().await;
    }

    /// Returns all changes since the last call. It first starts, and waits for, any watch that they need.
    pub async fn take(&mut self) -> Inputs {
        // More changes can arrive while a new cache syncs, and they may need further kinds.
        loop {
            let mut needed = self.watched;
            {
                let mut inputs = self.pending.inputs.lock();
                needed.add_needs_of(&inputs);
                if needed == self.watched {
                    return std::mem::take(&mut inputs);
                }
            }
            self.start_watches(needed).await;
        }
    }

    async fn start_watches(&mut self, needed: OptionalKinds) {
        let watched = std::mem::replace(&mut self.watched, needed);
        if needed.nodes && !watched.nodes {
            let nodes = self.cache_factory.cache(Scope::all(&kind::NODE));
            self.subscribe(nodes, |inputs| &mut inputs.nodes).await;
        }
        if needed.services && !watched.services {
            let services = self.budgeted_cache(Scope::all(&kind::SERVICE), |json| serde_json::from_str(json));
            let slices = self.budgeted_cache(Scope::all(&kind::ENDPOINT_SLICE), |json| serde_json::from_str(json));
            self.subscribe(services, |inputs| &mut inputs.services).await;
            self.subscribe(slices, |inputs| &mut inputs.slices).await;
        }
        if needed.ingresses && !watched.ingresses {
            let ingresses = self.budgeted_cache(Scope::all(&ingress::KIND), ingress::decode_as_source);
            self.subscribe(ingresses, |inputs| &mut inputs.ingresses).await;
        }
        if needed.gateways && !watched.gateways {
            let gateways = self.budgeted_cache(Scope::all(&gateway::KIND).optional(), gateway::decode_as_source);
            self.subscribe(gateways, |inputs| &mut inputs.gateways).await;
        }
        if needed.namespaces && !watched.namespaces {
            let namespaces = self.cache_factory.cache(Scope::all(&kind::NAMESPACE));
            self.subscribe(namespaces, |inputs| &mut inputs.namespaces).await;
        }
    }

    /// For a kind that tenants write, and can therefore make large.
    fn budgeted_cache<T: Budgeted, K>(
        &mut self,
        scope: Scope<K>,
        decode: fn(&str) -> serde_json::Result<T>,
    ) -> Cache<T> {
        let decode = move |json: &str| decode(json).map(Some);
        let budgeted = BudgetedCache::new(&self.cache_factory, scope, &self.settings, decode);
        let cache = budgeted.cache.clone();
        self.budgets.push(Box::new(budgeted));
        cache
    }

    /// Waits for the cache to sync, and from then on records its changes in one `field` of the pending inputs.
    async fn subscribe<T: View>(&mut self, cache: Cache<T>, field: fn(&mut Inputs) -> &mut Changed<T>) {
        let pending = self.pending.clone();
        cache.synced().await;
        self.subscriptions.push(cache.subscribe(move |change| {
            field(&mut pending.inputs.lock()).insert(change.key.clone(), change.new.cloned());
            pending.changed.notify_one();
        }));
    }
}
