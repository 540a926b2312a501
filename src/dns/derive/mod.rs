//! The leader's loop that makes DnsBindings for annotated objects and for `syncServices`, and keeps them so.

pub mod parent;
pub mod wishes;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use parking_lot::Mutex;
use serde::Serialize;

use parent::{Parent, ParentKey, ParentKind};
use wishes::{Rules, ServiceSync, Wishes};

use super::{Shared, hash::stable_hash, model::Provider};
use crate::{
    api::{AddressType, AnnotationStyle, DnsBinding, DnsBindingSpec},
    runtime::{
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind,
        multimap::MultiMap,
        owner::{self, Identity},
        queue::{Outcome, Queue},
        selector::{Labels, Selector},
        settings::config_key,
        view,
        writer::{PatchType, Writer},
    },
};

const CONCURRENT_WRITES: usize = 4;

/// Runs for one term, and starts afresh whenever the rules change.
pub async fn run(shared: &Shared, writer: &Writer) {
    let (mut settings, mut rerouted) = (shared.operator.settings.clone(), shared.rerouted.subscribe());
    let configs = shared.operator.watches.cache(Scope::one(&kind::MOORLINE_CONFIG, &config_key()));
    let (sender, mut reconfigured) = tokio::sync::watch::channel(());
    let _subscription = configs.subscribe(move |_| sender.send_replace(()));
    let mut parents = BTreeMap::new();
    loop {
        let rules = current_rules(shared, &configs);
        parents.retain(|kind, _| rules.reads(*kind));
        for kind in ParentKind::ALL.into_iter().filter(|kind| rules.reads(*kind)) {
            let watch =
                || shared.operator.watches.cache_with(Scope::all(kind.kind()), move |_, json| kind.decode(json));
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
    parents: &'a BTreeMap<ParentKind, Cache<Parent>>,
    children: Arc<Mutex<MultiMap<ParentKey, ObjectKey>>>,
    /// How many nodes have an ExternalIP. external-dns uses those if any node has one.
    external_nodes: Arc<AtomicUsize>,
}

fn parent_of(child: &view::DnsBinding) -> Option<ParentKey> {
    let controller = child.meta.controller.as_ref().filter(|_| owner::has_our_label(&child.meta.labels))?;
    let kind = ParentKind::ALL.into_iter().find(|kind| controller.name_if(kind.kind()).is_some())?;
    let namespace = if kind == ParentKind::Node { "" } else { &child.meta.key.namespace };
    Some(ParentKey(kind, ObjectKey::new(namespace, &*controller.name)))
}

impl Deriver<'_> {
    async fn run(&self) {
        let queue = Queue::new("dnsannotations", &self.shared.operator.metrics);
        let mut subscriptions = Vec::from_iter(self.count_external_nodes(&queue).await);
        for (&kind, cache) in self.parents {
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
        let services = self.parents.get(&ParentKind::Service)?.clone();
        self.rules.styles.contains(&AnnotationStyle::ExternalDns).then_some(())?;
        let nodes = self.shared.operator.watches.cache::<view::Node>(Scope::all(&kind::NODE));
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
        let parent = self.parents.get(&key.0).and_then(|cache| cache.get(&key.1));
        let (mut wanted, mut unplaced, mut outcome) = (Vec::new(), Vec::new(), Ok(None));
        if let Some(parent) = &parent {
            let identity =
                Identity { kind: key.0.kind(), namespace: key.1.namespace(), name: &key.1.name, uid: &parent.uid };
            let any_external = self.external_nodes.load(Ordering::Relaxed) > 0;
            let node_addresses = if any_external { AddressType::External } else { AddressType::Internal };
            let Wishes { bindings, warnings } = self.rules.wishes(parent, node_addresses);
            for warning in warnings {
                writer.warn(identity, "BadAnnotation", &warning).await;
            }
            for (role, spec) in bindings {
                let child = ObjectKey::new(
                    identity.namespace.unwrap_or(&shared.operator.cluster.namespace),
                    child_name(identity, &role),
                );
                if let Some(spec) = spec
                    && let Err(error) = self.put(identity, &child, spec.clone()).await
                {
                    unplaced.extend(spec.names);
                    outcome = Err(error.into());
                }
                wanted.push(child);
            }
        }
        // Only now that their successors exist, so that a name that both have is never missing.
        let unwanted: Vec<_> =
            self.children.lock().get(&key).filter(|child| !wanted.contains(child)).cloned().collect();
        for child in unwanted.iter().filter_map(|child| shared.bindings.get(child)).filter(|child| !child.meta.deleting)
        {
            if child.spec.as_ref().is_ok_and(|spec| spec.names.iter().any(|name| unplaced.contains(name))) {
                continue;
            }
            let owner = child.meta.controller.as_ref().map(|owner| Identity {
                kind: key.0.kind(),
                namespace: None,
                name: &owner.name,
                uid: &owner.uid,
            });
            if self
                .rules
                .spared_roles()
                .any(|role| owner.is_some_and(|owner| child_name(owner, role) == *child.meta.key.name))
            {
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

    async fn put(&self, parent: Identity<'_>, key: &ObjectKey, spec: DnsBindingSpec) -> Result<(), ApiError> {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Field {
            Spec(Box<DnsBindingSpec>),
            Labels(Labels),
            Owners(Option<Vec<OwnerReference>>),
        }
        #[derive(Serialize)]
        struct Edit {
            op: &'static str,
            path: &'static str,
            value: Field,
        }
        let (cache, metadata) = (&self.shared.bindings, parent.child(key));
        let Some(child) = cache.get(key) else {
            return self.writer.create(cache, key, &DnsBinding { metadata, spec, status: None }).await;
        };
        let is_marked = owner::has_our_label(&child.meta.labels) && parent.controls(child.meta.controller.as_ref());
        if child.meta.deleting || (is_marked && child.spec.as_ref() == Ok(&spec)) {
            return Ok(());
        }
        let labels = child.meta.labels.clone().into_iter().chain(metadata.labels.unwrap_or_default()).collect();
        let fields = [
            ("/spec", Field::Spec(Box::new(spec))),
            ("/metadata/labels", Field::Labels(labels)),
            ("/metadata/ownerReferences", Field::Owners(metadata.owner_references)),
        ];
        self.writer
            .patch(cache, key, PatchType::Json, &fields.map(|(path, value)| Edit { op: "add", path, value }))
            .await
    }
}

/// The hash covers the UID, so an object that is made anew never gets the children of its predecessor.
fn child_name(parent: Identity, role: &str) -> String {
    let stem = parent.stem();
    let hash = stable_hash(format!("{}/{role}", parent.uid)) as u32;
    format!("{}-{stem}-{hash:08x}", parent.kind.name.to_ascii_lowercase())
}
