//! Collects changes from the caches, and hands them over only when every cache that they need is whole.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::{
    budget::{self, Budgeted, LiveSettings, Weigh},
    model::{Changed, Inputs, recorded_spec},
};
use crate::k8s::{
    cache::{Cache, CacheFactory, Scope, Subscription, View},
    kind,
    selector::Selector,
    view,
};

#[derive(Default)]
struct Inbox {
    inputs: Mutex<Inputs>,
    filled: Notify,
}

/// The kinds that are watched only once something asks for them.
#[derive(Clone, Copy, Default)]
struct Needs {
    nodes: bool,
    services: bool,
    namespaces: bool,
}

impl Needs {
    fn of(inputs: &Inputs) -> Self {
        let earlier: Vec<_> = inputs.bindings.values().flatten().filter_map(|binding| recorded_spec(binding)).collect();
        let bindings = || inputs.bindings.values().flatten().filter_map(|b| b.spec.as_ref().ok()).chain(&earlier);
        let mut providers = inputs.providers.values().flatten().filter_map(|provider| provider.spec.as_ref().ok());
        Self {
            nodes: bindings().any(|spec| spec.source.targets.is_none()),
            services: bindings().any(|spec| spec.source.service.is_some()),
            namespaces: providers.any(|spec| Selector::new(Some(&spec.namespace_selector)) != Ok(Selector::default())),
        }
    }
}

pub struct Gatherer {
    pub bindings: Cache<view::DnsBinding>,
    pub providers: Cache<view::DnsProvider>,
    cache_factory: CacheFactory,
    inbox: Arc<Inbox>,
    watched: Needs,
    settings: LiveSettings,
    subscriptions: Vec<Subscription>,
    budgets: Vec<Box<dyn Any + Send + Sync>>,
}

impl Gatherer {
    /// Only the operator `retains` what goes with a CRD, since that needs the right to read CRDs.
    pub async fn start(cache_factory: &CacheFactory, settings: LiveSettings, retains: bool) -> Self {
        let [bindings, providers] = [&kind::DNS_BINDING, &kind::DNS_PROVIDER]
            .map(|kind| if retains { Scope::all(kind).retaining() } else { Scope::all(kind) });
        let bindings = Budgeted::new(cache_factory, bindings, &settings, budget::decode_binding);
        let mut gatherer = Self {
            bindings: bindings.cache.clone(),
            providers: cache_factory.cache(providers),
            cache_factory: cache_factory.clone(),
            inbox: Arc::default(),
            watched: Needs::default(),
            settings,
            subscriptions: Vec::new(),
            budgets: vec![Box::new(bindings)],
        };
        gatherer.follow(gatherer.bindings.clone(), |inputs| &mut inputs.bindings).await;
        gatherer.follow(gatherer.providers.clone(), |inputs| &mut inputs.providers).await;
        gatherer
    }

    /// A cache of a kind that tenants write.
    fn budgeted<T: Weigh + DeserializeOwned>(&mut self, scope: Scope) -> Cache<T> {
        let budgeted =
            Budgeted::new(&self.cache_factory, scope, &self.settings, |json| serde_json::from_str(json).map(Some));
        let cache = budgeted.cache.clone();
        self.budgets.push(Box::new(budgeted));
        cache
    }

    async fn follow<T: View>(&mut self, cache: Cache<T>, tray: fn(&mut Inputs) -> &mut Changed<T>) {
        let inbox = self.inbox.clone();
        cache.synced().await;
        self.subscriptions.push(cache.subscribe(move |change| {
            tray(&mut inbox.inputs.lock()).insert(change.key.clone(), change.new.cloned());
            inbox.filled.notify_one();
        }));
    }

    pub async fn changed(&self) {
        self.inbox.filled.notified().await;
    }

    /// All changes since the last call.
    pub async fn take(&mut self) -> Inputs {
        loop {
            let needs = {
                let mut inputs = self.inbox.inputs.lock();
                let (needs, watched) = (Needs::of(&inputs), self.watched);
                if needs.nodes <= watched.nodes
                    && needs.services <= watched.services
                    && needs.namespaces <= watched.namespaces
                {
                    return std::mem::take(&mut inputs);
                }
                needs
            };
            if needs.nodes && !std::mem::replace(&mut self.watched.nodes, true) {
                self.follow(self.cache_factory.cache(Scope::all(&kind::NODE)), |inputs| &mut inputs.nodes).await;
            }
            if needs.services && !std::mem::replace(&mut self.watched.services, true) {
                let services = self.budgeted(Scope::all(&kind::SERVICE));
                let slices = self.budgeted(Scope::all(&kind::ENDPOINT_SLICE));
                self.follow(services, |inputs| &mut inputs.services).await;
                self.follow(slices, |inputs| &mut inputs.slices).await;
            }
            if needs.namespaces && !std::mem::replace(&mut self.watched.namespaces, true) {
                self.follow(self.cache_factory.cache(Scope::all(&kind::NAMESPACE)), |inputs| &mut inputs.namespaces)
                    .await;
            }
        }
    }
}
