//! What the unit tests of the DNS component share.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    controllers::{dns_binding::DnsBindingReconciler, dns_provider::DnsProviderReconciler},
    leftovers::Clock,
    model::{Inputs, Model},
    providers::Task,
    records::ProviderError,
    sync::{provider_state::Health, tracker::SyncTracker},
    views::CachedBinding,
};
use crate::{
    controller::Reconciler,
    daemon::metrics::Metrics,
    k8s::{
        key::ObjectKey,
        view::{DnsProvider, Node},
    },
};

pub const CLOCK: Clock = Clock { now: Timestamp::UNIX_EPOCH, crd_installed_at: Some(Timestamp::UNIX_EPOCH) };

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..Config::default() }
}

/// Decodes an object as a cache would.
pub fn view<T: DeserializeOwned>(object: &Value) -> Arc<T> {
    serde_json::from_str(&object.to_string()).unwrap()
}

/// One changed object in the model's inputs.
pub type Entry<T> = (ObjectKey, Option<Arc<T>>);

pub fn edited<T: Clone>((key, object): Entry<T>, edit: impl FnOnce(&mut T)) -> Entry<T> {
    let mut object = Arc::unwrap_or_clone(object.unwrap());
    edit(&mut object);
    (key, Some(Arc::new(object)))
}

/// In the namespace `shop`.
pub fn binding(name: &str, spec: Value) -> Entry<CachedBinding> {
    let metadata = json!({"namespace": "shop", "name": name, "uid": name});
    (ObjectKey::new("shop", name), Some(view(&json!({"metadata": metadata, "spec": spec}))))
}

/// The spec of a binding with one fixed target.
pub fn pointing(names: &[&str], target: &str) -> Value {
    json!({"names": names, "source": {"targets": [target]}})
}

pub fn provider(name: &str, spec: Value) -> Entry<DnsProvider> {
    let mut object = json!({"metadata": {"name": name}, "spec": {"namespaceSelector": {}}});
    json_patch::merge(&mut object["spec"], &spec);
    (ObjectKey::global(name), Some(view(&object)))
}

/// For the zone `example.com`.
pub fn external_provider(name: &str) -> Entry<DnsProvider> {
    provider(name, json!({"zones": ["example.com"], "rfc2136": {"server": "192.0.2.53"}}))
}

/// `n<number>`, at `10.0.0.<number>`.
pub fn node(number: u8, ready: bool, site: &str) -> Entry<Node> {
    let name: Arc<str> = format!("n{number}").into();
    let (labels, internal_ips) =
        ([("site".into(), site.into())].into_iter().collect(), vec![[10, 0, 0, number].into()]);
    (ObjectKey::global(name.clone()), Some(Arc::new(Node { name, labels, internal_ips, ready, ..Node::default() })))
}

/// The leader's model and tracker. The test plays the publishers, so nothing is sent anywhere.
pub struct Leader {
    pub model: Model,
    pub tracker: SyncTracker,
}

impl Leader {
    /// With the built-in zone `test`, and the external provider `corp`.
    pub fn new() -> Self {
        let mut model = Model::default();
        let providers = [external_provider("corp")].into();
        model.apply(Inputs { default_zone: Some("test".into()), providers, ..Inputs::default() });
        Self::take_over(model)
    }

    /// Starts a new term.
    pub fn take_over(model: Model) -> Self {
        let metrics = Metrics::default();
        let (bindings, providers) =
            (DnsBindingReconciler::new_queue(&metrics), DnsProviderReconciler::new_queue(&metrics));
        Self { tracker: SyncTracker::new(&model, bindings, providers, Box::new(|_| None)), model }
    }

    fn apply(&mut self, inputs: Inputs) {
        let delta = self.model.apply(Inputs { is_leader: true, ..inputs });
        self.tracker.apply_delta(&self.model, delta);
    }

    pub fn set_binding(&mut self, binding: Entry<CachedBinding>) {
        self.apply(Inputs { bindings: [binding].into(), ..Inputs::default() });
    }

    pub fn set_provider(&mut self, provider: Entry<DnsProvider>) {
        self.apply(Inputs { providers: [provider].into(), ..Inputs::default() });
    }

    pub fn report_health(&mut self, provider: &str, health: Health) {
        self.tracker.report_health(&self.model, &provider.into(), health);
    }

    pub fn begin_round(&mut self, provider: &str) -> Vec<Task> {
        self.tracker.begin_round(&self.model, &provider.into(), usize::MAX, CLOCK)
    }

    pub fn end_round(&mut self, provider: &str, tasks: &[Task], result: Result<(), ProviderError>) {
        let results: Vec<_> = tasks.iter().map(|task| (task.name.clone(), result.clone())).collect();
        self.tracker.end_round(&self.model, &provider.into(), &results, true);
    }

    /// Runs a round in which every name has the same result. Returns `set <name>` or `delete <name>` for each.
    pub fn send(&mut self, provider: &str, result: Result<(), ProviderError>) -> Vec<String> {
        let tasks = self.begin_round(provider);
        self.end_round(provider, &tasks, result);
        let line = |task: &Task| format!("{} {}", if task.wanted.is_some() { "set" } else { "delete" }, task.name);
        tasks.iter().map(line).collect()
    }
}
