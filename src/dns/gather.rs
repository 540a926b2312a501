//! Collects changes from the caches, and hands them over only when every cache that they need is whole.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::model::{Changed, Inputs};
use crate::runtime::{
    cache::{Cache, Scope, Subscription, View, Watches},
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
        let bindings = || inputs.bindings.values().flatten().filter_map(|binding| binding.spec.as_ref().ok());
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
    watches: Watches,
    inbox: Arc<Inbox>,
    watched: Needs,
    subscriptions: Vec<Subscription>,
}

impl Gatherer {
    pub async fn start(watches: &Watches) -> Self {
        let mut gatherer = Self {
            bindings: watches.cache(Scope::all(&kind::DNS_BINDING)),
            providers: watches.cache(Scope::all(&kind::DNS_PROVIDER)),
            watches: watches.clone(),
            inbox: Arc::default(),
            watched: Needs::default(),
            subscriptions: Vec::new(),
        };
        gatherer.follow(Scope::all(&kind::DNS_BINDING), |inputs| &mut inputs.bindings).await;
        gatherer.follow(Scope::all(&kind::DNS_PROVIDER), |inputs| &mut inputs.providers).await;
        gatherer
    }

    async fn follow<T: View + DeserializeOwned>(&mut self, scope: Scope, tray: fn(&mut Inputs) -> &mut Changed<T>) {
        let (cache, inbox) = (self.watches.cache::<T>(scope), self.inbox.clone());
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
                self.follow(Scope::all(&kind::NODE), |inputs| &mut inputs.nodes).await;
            }
            if needs.services && !std::mem::replace(&mut self.watched.services, true) {
                self.follow(Scope::all(&kind::SERVICE), |inputs| &mut inputs.services).await;
                self.follow(Scope::all(&kind::ENDPOINT_SLICE), |inputs| &mut inputs.slices).await;
            }
            if needs.namespaces && !std::mem::replace(&mut self.watched.namespaces, true) {
                self.follow(Scope::all(&kind::NAMESPACE), |inputs| &mut inputs.namespaces).await;
            }
        }
    }
}
