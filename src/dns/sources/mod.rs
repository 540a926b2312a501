//! The leader's loop that makes DnsBindings for annotated objects and for `syncServices`, and keeps them so.

mod children;
pub mod parent;
pub mod wishes;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

pub use children::ROLE_ANNOTATION;
use children::{child_for, has_role, parent_of};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parent::{Parent, ParentKey, ParentKind, Shape};
use parking_lot::Mutex;
use serde::Serialize;
use wishes::{Rules, ServiceSync, Wishes};

use super::{Shared, budget, budget::Budgeted, model::Provider};
use crate::{
    api::{AddressType, AnnotationStyle, DnsBinding, DnsBindingSpec, reasons::dns::DnsReason},
    controller::{
        Queue,
        queue::Outcome,
        writer::{MetadataPatch, PatchType, Writer},
    },
    k8s::{
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind, owner,
        owner::Identity,
        selector::Selector,
        view,
    },
    settings::config_key,
    util::multimap::MultiMap,
};

const CONCURRENT_WRITES: usize = 4;
/// Each is an Event, and one annotation can hold thousands of bad names.
const MAX_WARNINGS: usize = 8;
const CRD_PAUSE: Duration = Duration::from_secs(2);

/// Runs for one term, and starts afresh whenever the rules change.
pub async fn run(shared: &Shared, writer: &Writer) {
    let (mut settings, mut rerouted) = (shared.operator.settings.clone(), shared.rerouted.subscribe());
    let configs = shared.operator.cache_factory.cache(Scope::one(&kind::MOORLINE_CONFIG, &config_key()));
    let (sender, mut reconfigured) = tokio::sync::watch::channel(());
    let _subscription = configs.subscribe(move |_| sender.send_replace(()));
    let mut parents = BTreeMap::new();
    loop {
        let rules = current_rules(shared, &configs);
        parents.retain(|kind, _| rules.reads(*kind));
        for kind in ParentKind::ALL.into_iter().filter(|kind| rules.reads(*kind)) {
            let (cache_factory, scope) = (&shared.operator.cache_factory, Scope::all(kind.kind()));
            let watch = || Budgeted::new(cache_factory, scope, &settings, move |json| kind.decode(json));
            parents.entry(kind).or_insert_with(watch);
        }
        let outdated = async {
            while current_rules(shared, &configs) == rules {
                tokio::select! { Ok(()) = settings.changed() => {}, _ = rerouted.changed() => {}, _ = reconfigured.changed() => {} }
            }
        };
        let (children, external_nodes) = Default::default();
        let deriver = Deriver { shared, writer, rules: &rules, parents: &parents, children, external_nodes };
        tokio::select! { () = deriver.run() => {}, () = outdated => {} }
    }
}

fn current_rules(shared: &Shared, configs: &Cache<view::MoorlineConfig>) -> Rules {
    let sync = |provider: &Arc<Provider>| {
        let sync = provider.spec.consul.as_ref()?.sync_services.as_ref().filter(|_| !provider.deleting)?;
        Some(ServiceSync {
            provider: provider.name.clone(),
            selector: Selector::new(sync.selector.as_ref()).ok()?,
            template: format!("{}.{}", sync.name_template.trim().to_ascii_lowercase(), provider.zones.first()?),
        })
    };
    let styles = shared.operator.settings.borrow().dns.annotations.clone();
    // The settings follow the config a moment later, so it counts only once they say the same.
    let lists_them = |config: Arc<view::MoorlineConfig>| {
        Some(config.spec.as_ref().ok()?.dns.as_ref()?.annotations.as_ref()? == &styles)
    };
    let is_explicit = configs.get(&config_key()).and_then(lists_them) == Some(true);
    Rules { styles, is_explicit, syncs: shared.state.lock().model.providers.iter().filter_map(sync).collect() }
}

struct Deriver<'a> {
    shared: &'a Shared,
    writer: &'a Writer,
    rules: &'a Rules,
    parents: &'a BTreeMap<ParentKind, Budgeted<Parent>>,
    children: Arc<Mutex<MultiMap<ParentKey, ObjectKey>>>,
    /// How many nodes have an ExternalIP. external-dns uses those if any node has one.
    external_nodes: Arc<AtomicUsize>,
}

impl Deriver<'_> {
    async fn run(&self) {
        let queue =
            Queue::fair_by("dnsannotations", &self.shared.operator.metrics, |key: &ParentKey| key.1.namespace.clone());
        let mut subscriptions = Vec::from_iter(self.count_external_nodes(&queue).await);
        for (&kind, Budgeted { cache, .. }) in self.parents {
            cache.synced().await;
            let queue = queue.clone();
            subscriptions.push(cache.subscribe(move |change| queue.add(ParentKey(kind, change.key.clone()))));
        }
        let (children, waker) = (self.children.clone(), queue.clone());
        subscriptions.push(self.shared.bindings.subscribe(move |change| {
            let [old, new] = [change.old, change.new].map(|child| parent_of(child?));
            old.iter().for_each(|parent| children.lock().remove(parent, change.key));
            new.iter().for_each(|parent| children.lock().insert(parent.clone(), change.key.clone()));
            old.into_iter().chain(new).for_each(|parent| waker.add(parent));
        }));
        queue.run(CONCURRENT_WRITES, |key| self.reconcile(key)).await;
    }

    async fn count_external_nodes(&self, queue: &Queue<ParentKey>) -> Option<Subscription> {
        let services = self.parents.get(&ParentKind::Service)?.cache.clone();
        self.rules.styles.contains(&AnnotationStyle::ExternalDns).then_some(())?;
        let nodes = self.shared.operator.cache_factory.cache::<view::Node>(Scope::all(&kind::NODE));
        nodes.synced().await;
        let (count, queue) = (self.external_nodes.clone(), queue.clone());
        Some(nodes.subscribe(move |change| {
            let [old, new] =
                [change.old, change.new].map(|node| node.is_some_and(|node| !node.external_ips.is_empty()));
            let flipped = match (old, new) {
                (false, true) => count.fetch_add(1, Ordering::Relaxed) == 0,
                (true, false) => count.fetch_sub(1, Ordering::Relaxed) == 1,
                _ => false,
            };
            for service in flipped.then(|| services.all()).into_iter().flatten() {
                queue.add(ParentKey(ParentKind::Service, service.key.clone()));
            }
        }))
    }

    async fn reconcile(&self, key: ParentKey) -> Outcome {
        let Self { shared, writer, .. } = self;
        let parent = self.parents.get(&key.0).and_then(|parents| parents.cache.get(&key.1));
        let children: Vec<_> = self.children.lock().get(&key).filter_map(|child| shared.bindings.get(child)).collect();
        let (mut wanted, mut unplaced, mut outcome) = (Vec::new(), Vec::new(), Ok(None));
        if let Some(parent) = &parent {
            let identity =
                Identity { kind: key.0.kind(), namespace: key.1.namespace(), name: &key.1.name, uid: &parent.uid };
            if parent.shape == Shape::Unread {
                let note = budget::explanation(key.0.kind().plural.as_ref());
                writer
                    .warn(identity, DnsReason::LimitExceeded, &format!("Its DnsBindings are not kept current. {note}"))
                    .await;
                return Ok(None);
            }
            let any_external = self.external_nodes.load(Ordering::Relaxed) > 0;
            let node_addresses = if any_external { AddressType::External } else { AddressType::Internal };
            let Wishes { bindings, warnings } = self.rules.wishes(parent, node_addresses);
            for warning in warnings.iter().take(MAX_WARNINGS) {
                writer.warn(identity, DnsReason::BadAnnotation, warning).await;
            }
            for (role, spec) in bindings {
                let name = child_for(identity, &role, spec.as_ref(), &children, &wanted);
                let child = ObjectKey::new(identity.namespace.unwrap_or(&shared.operator.cluster.namespace), name);
                if let Some(spec) = spec
                    && let Err(error) = self.put(identity, &role, &child, spec.clone()).await
                {
                    unplaced.extend(spec.names);
                    outcome = if error == ApiError::CrdsMissing { Ok(Some(CRD_PAUSE)) } else { Err(error.into()) };
                }
                wanted.push(child);
            }
        }
        // Only now that their successors exist, so that a name that both have is never missing.
        for child in children.iter().filter(|child| !wanted.contains(&child.meta.key) && !child.meta.deleting) {
            let is_unplaced =
                child.spec.as_ref().is_ok_and(|spec| spec.names.iter().any(|name| unplaced.contains(name)));
            // A restored child waits for its parent, and a restored Ingress for its address.
            let awaits_parent = child.meta.controller.is_none() && wanted.is_empty();
            let is_spared = self.rules.spared_roles().any(|role| has_role(child, key.0, role));
            if is_unplaced || awaits_parent || is_spared || shared.bindings.is_retained(&child.meta.key) {
                continue;
            }
            if parent
                .as_ref()
                .zip(child.meta.controller.as_ref())
                .is_some_and(|(parent, owner)| parent.uid != owner.uid)
            {
                writer.warn_of_orphan(&kind::DNS_BINDING, &child.meta).await;
            }
            writer.delete(&kind::DNS_BINDING, &child.meta).await?;
        }
        outcome
    }

    async fn put(
        &self,
        parent: Identity<'_>,
        role: &str,
        key: &ObjectKey,
        spec: DnsBindingSpec,
    ) -> Result<(), ApiError> {
        #[derive(Serialize)]
        struct Edit {
            op: &'static str,
            path: &'static str,
            value: DnsBindingSpec,
        }
        let (cache, mut metadata) = (&self.shared.bindings, parent.child(key));
        let Some(child) = cache.get(key).filter(|_| !cache.is_retained(key)) else {
            if cache.is_retained(key) && cache.crd_installed_at().is_none() {
                return Err(ApiError::CrdsMissing);
            }
            return self.writer.create(cache, key, &DnsBinding { metadata, spec, status: None }).await;
        };
        if child.meta.deleting {
            return Ok(());
        }
        if !(owner::has_our_label(&child.meta.labels) && parent.controls(child.meta.controller.as_ref())) {
            if *key.name != children::usual_name(parent, role) {
                metadata.annotations = Some([(ROLE_ANNOTATION.into(), role.into())].into());
            }
            let metadata = ObjectMeta { name: None, namespace: None, ..metadata };
            self.writer.patch(cache, key, PatchType::Merge, &MetadataPatch { metadata }).await?;
        }
        if child.spec.as_ref() == Ok(&spec) {
            return Ok(());
        }
        self.writer.patch(cache, key, PatchType::Json, &[Edit { op: "add", path: "/spec", value: spec }]).await
    }
}
