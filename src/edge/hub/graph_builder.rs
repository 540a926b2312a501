//! Keeps the graph in step with the EdgeSyncs and the Nodes, and fetches the objects that the graph comes to need.
//!
//! It runs on every replica and writes nothing to the cluster, so it is not a controller.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Hub, Name,
    catalog::{ShareRules, Table},
    extra::{self, ExtraSource, Outcome},
    graph::{CacheState, Membership},
    rbac::RbacSources,
    readiness::{self, HubProblems, Readiness, Ready},
    sources::Sources,
};
use crate::{
    api::reasons::edge::EdgeSyncReason,
    edge::{
        budget::DEFAULT_LIMIT_MIB,
        item::Item,
        object::{Id, Object},
        origin::Origin,
        pod_access::COVERAGE,
        site::Member,
        spec::{ValidSpec, may_change_selection, spec_changed},
    },
    k8s::{
        cache::{Cache, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind,
        selector::Selector,
        view,
    },
};

/// Bounds how long a failing watch goes unnoticed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// An API server answers 429 for a while after each start, which is not worth a change of `Ready`.
const REPORT_THROTTLING_AFTER: Duration = Duration::from_secs(30);

pub struct GraphBuilder {
    /// The pods on edge nodes, and any others whose tolerations are still to be restored.
    pub pods: Cache<Item>,
    hub: Arc<Hub>,
    sources: Sources,
    syncs: BTreeMap<Name, SyncEntry>,
    extras: Vec<ExtraSource>,
    last_extra_table: u64,
    /// Runs while some EdgeSync has `inClusterAPI`.
    rbac: Option<RbacSources>,
    throttled_since: Option<Instant>,
    pending: Arc<Mutex<PendingChanges>>,
    _subscriptions: [Subscription; 2],
}

struct SyncEntry {
    uid: String,
    generation: i64,
    /// The last valid spec, so that a bad edit takes no node's copy away.
    spec: Option<ValidSpec>,
    /// Why the present spec is invalid.
    error: Option<String>,
}

#[derive(Default)]
struct PendingChanges {
    syncs_changed: bool,
    nodes: BTreeSet<Name>,
}

impl GraphBuilder {
    pub async fn start(hub: Arc<Hub>) -> Self {
        // Clear the previous builder's objects, because their caches have stopped.
        hub.graph.lock().clear(CacheState::Stale);
        hub.readiness.send_replace(BTreeMap::new());
        tokio::join!(hub.nodes().all.synced(), hub.deleted_syncs().synced());
        let pending = Arc::<Mutex<PendingChanges>>::default();
        let on_sync = hub.syncs.subscribe({
            let (hub, pending) = (hub.clone(), pending.clone());
            move |change| {
                if spec_changed(&change) {
                    pending.lock().syncs_changed = true;
                    hub.wake_graph_builder.notify_one();
                }
            }
        });
        let on_node = hub.nodes().all.subscribe({
            let (hub, pending) = (hub.clone(), pending.clone());
            move |change| {
                let member = |node: &Arc<view::Node>| Member::of(node);
                if may_change_selection(&change) || change.old.map(member) != change.new.map(member) {
                    pending.lock().nodes.insert(change.key.name.clone());
                    hub.wake_graph_builder.notify_one();
                }
            }
        });
        let mut sources = Sources::start(hub.clone());
        Self {
            pods: sources.cache(&kind::POD),
            hub,
            sources,
            syncs: BTreeMap::new(),
            extras: Vec::new(),
            last_extra_table: 0,
            rbac: None,
            throttled_since: None,
            pending,
            _subscriptions: [on_sync, on_node],
        }
    }

    /// Calls `on_ready` once, as soon as every selected node could be served.
    pub async fn run(mut self, mut on_ready: impl FnMut()) {
        let mut is_ready = false;
        let mut tasks = FuturesUnordered::new();
        loop {
            self.update();
            tasks.extend(self.sources.new_tasks.drain(..));
            if !is_ready && self.sources.is_synced() && self.hub.graph.lock().is_complete() {
                is_ready = true;
                on_ready();
            }
            tokio::select! {
                () = self.hub.wake_graph_builder.notified() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
                Some(mut fetched) = tasks.next() => {
                    while let Some(Some(more)) = tasks.next().now_or_never() {
                        fetched.extend(more);
                    }
                    let mut graph = self.hub.graph.lock();
                    fetched.iter().for_each(|fetch| graph.mark_fetched(fetch));
                }
            }
        }
    }

    fn update(&mut self) {
        let mut pending = std::mem::take(&mut *self.pending.lock());
        if pending.syncs_changed {
            self.load_syncs();
            pending.nodes.extend(self.hub.nodes().all.all().iter().map(|node| node.name.clone()));
        }
        let mut problems = self.check_watches();
        let cache_state = self.cache_state(&problems);
        if cache_state == CacheState::Stale {
            // An outage of the whole API server does not count against an extra kind's timeout.
            self.extras.iter_mut().for_each(|extra| extra.waiting_since = Instant::now());
        }

        let mut graph = self.hub.graph.lock();
        graph.set_cache_state(cache_state);
        graph.is_throttled = self.throttled_since.is_some();
        let mut selection_changed = false;
        for node in &pending.nodes {
            let (syncs, origins) = self.selection(node);
            selection_changed |= graph.set_selection(node, syncs);
            graph.set_origins(node, origins);
            graph.set_membership(node, self.membership(node));
        }
        graph.update_sites();
        problems.over_limit = problems.over_limit.or_else(|| readiness::sites_too_large(&graph.sites.too_large));
        let mut readiness = BTreeMap::new();
        for (name, sync) in &self.syncs {
            let (rules, sources) = sync.spec.as_ref().and_then(|spec| self.share_rules(name, spec)).unzip();
            if let Some(rules) = rules {
                graph.set_share_rules(name, rules);
            }
            if let Some(condition) = readiness::ready_condition(sync.error.as_deref(), &problems, sources) {
                readiness.insert(name.clone(), Readiness { generation: sync.generation, condition });
            }
        }
        let rules_in_use = graph.prune_shared_sets(|name| self.syncs.contains_key(name));
        graph.recompute_outdated();
        let (to_fetch, to_forget) = graph.needed.take_work();
        drop(graph);

        to_forget.iter().for_each(|id| self.sources.forget(id));
        self.sources.fetch(to_fetch);
        self.start_and_stop_sources(&rules_in_use);
        self.hub.readiness.send_if_modified(|published| {
            let readiness_changed = *published != readiness;
            *published = readiness;
            // The EdgeSync controller also relies on this channel to count the selected nodes again.
            readiness_changed || selection_changed
        });
    }

    fn load_syncs(&mut self) {
        let mut previous = std::mem::take(&mut self.syncs);
        let mut limit_mib = None;
        for sync in self.hub.syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            let (name, meta) = (sync.meta.key.name.clone(), &sync.meta);
            let (spec, error) = match ValidSpec::parse(sync) {
                Ok(spec) => (Some(spec), None),
                Err(error) => (previous.remove(&name).and_then(|entry| entry.spec), Some(error)),
            };
            self.syncs.insert(name, SyncEntry { uid: meta.uid.clone(), generation: meta.generation, spec, error });
            let requested = sync.spec.as_ref().ok().and_then(|spec| spec.namespace_limit_mib);
            limit_mib = limit_mib.max(Some(requested.unwrap_or(DEFAULT_LIMIT_MIB)));
        }
        self.hub.budget.set_limit(limit_mib.unwrap_or(DEFAULT_LIMIT_MIB));
    }

    fn check_watches(&mut self) -> HubProblems {
        let errors = [self.hub.nodes().all.last_error(), self.hub.syncs.last_error()].map(|last| last.borrow().clone());
        // EdgeSyncs that were deleted with their CRD stay in the cache, and are still served.
        let errors = errors.into_iter().flatten().filter(|error| *error != ApiError::CrdsMissing);
        // Throttling does not invalidate a cache, and nodes that lost their sessions would only add to the load.
        let (throttled, failures): (Vec<_>, Vec<_>) =
            self.sources.errors().chain(errors).partition(|error| matches!(error, ApiError::Throttled { .. }));
        if throttled.is_empty() {
            self.throttled_since = None;
        } else {
            self.throttled_since.get_or_insert_with(Instant::now);
        }
        HubProblems {
            // The same errors always give the same message, so the status does not flap.
            watch_error: failures.into_iter().min_by_key(ApiError::to_string),
            is_long_throttled: self.throttled_since.is_some_and(|since| since.elapsed() > REPORT_THROTTLING_AFTER),
            over_limit: readiness::over_limit(&self.hub.budget),
        }
    }

    fn cache_state(&self, problems: &HubProblems) -> CacheState {
        if problems.watch_error.is_some() || !self.sources.is_synced() {
            CacheState::Stale
        } else if self.throttled_since.is_some() || self.syncs.values().any(|sync| sync.spec.is_none()) {
            CacheState::Uncertain
        } else {
            CacheState::Current
        }
    }

    /// The EdgeSyncs that select a node, and the origins that record them in its copy.
    fn selection(&self, node: &Name) -> (BTreeSet<Name>, Vec<(Id, Arc<Item>)>) {
        let (mut syncs, mut origins) = (BTreeSet::new(), Vec::new());
        let Some(node) = self.hub.nodes().all.get(&ObjectKey::global(node.clone())) else { return (syncs, origins) };
        for (name, sync) in &self.syncs {
            if sync.spec.as_ref().is_some_and(|spec| spec.nodes.matches(&node.labels)) {
                syncs.insert(name.clone());
                let origin = Origin { sync: name.to_string(), sync_uid: sync.uid.clone(), node_uid: node.uid.clone() };
                origins.extend(origin.object().map(|(id, object)| (id, Arc::new(object.into()))));
            }
        }
        origins.shrink_to_fit();
        (syncs, origins)
    }

    /// The node's place in a site. If several EdgeSyncs would put it into one, the first by name decides.
    fn membership(&self, node: &Name) -> Option<Membership> {
        let node = self.hub.nodes().all.get(&ObjectKey::global(node.clone()))?;
        let specs = self.syncs.values().filter_map(|sync| sync.spec.as_ref());
        let site = specs.filter(|spec| spec.nodes.matches(&node.labels)).find_map(|spec| {
            let label = spec.site_label.as_ref()?;
            node.labels.get(label).filter(|value| !value.is_empty()).map(|value| format!("{label}={value}"))
        })?;
        let (_, member) = Member::of(&node).object(&node.name)?;
        Some(Membership { site: site.into(), node_created: node.created, member: Arc::new(member.into()) })
    }

    /// A spec's rules, and the condition of its sources. `None` until each of those has synced or failed.
    fn share_rules(&self, name: &Name, spec: &ValidSpec) -> Option<(ShareRules, Ready)> {
        if !self.sources.is_synced() || (spec.backend_pods && !self.sources.are_backend_pods_synced()) {
            return None;
        }
        let mut rules = ShareRules {
            namespaces: spec.namespaces.clone(),
            services: spec.services.clone(),
            backend_pods: spec.backend_pods,
            ..ShareRules::default()
        };
        let (mut first_failure, mut coverage) = (None, spec.coverage.clone());
        for entry in spec.extra.iter().chain(&extra::implicit_entries()) {
            let source = self.extras.iter().find(|source| source.entry == *entry)?;
            let failure = match source.outcome()? {
                Outcome::Served(collection) => {
                    let is_whole =
                        entry.name.is_none() && Selector::new(entry.selector.as_ref()) == Ok(Selector::default());
                    if let Some(coverage) = coverage.as_mut().filter(|_| is_whole) {
                        coverage.extra.push(collection);
                    }
                    None
                }
                Outcome::Rejected(failure) => Some(failure),
                Outcome::Unreadable(failure) => {
                    rules.unreadable.push(entry.clone());
                    Some(failure)
                }
            };
            // An implicit entry is allowed to fail.
            if first_failure.is_none() && spec.extra.contains(entry) {
                first_failure = failure;
            }
            rules.extras.push(source.table);
        }
        if let Some(coverage) = coverage {
            let rbac_failure = self.rbac.as_ref()?.outcome()?.err();
            let coverage = Object::internal(&COVERAGE, &ObjectKey::global(name.clone()), &coverage);
            rules.coverage = coverage.map(|(id, object)| (id, Arc::new(object.into())));
            rules.read_rules = rbac_failure.is_none();
            first_failure = first_failure.or(rbac_failure);
        }
        let serving = || Ready::new_true(EdgeSyncReason::Serving, "The hub serves the selected nodes.");
        Some((rules, first_failure.unwrap_or_else(serving)))
    }

    /// Starts the sources that the specs ask for, and stops those that neither a spec nor a shared set still uses.
    fn start_and_stop_sources(&mut self, rules_in_use: &[ShareRules]) {
        let specs = || self.syncs.values().filter_map(|sync| sync.spec.as_ref());
        let needs_backend_pods =
            specs().any(|spec| spec.backend_pods) || rules_in_use.iter().any(|rules| rules.backend_pods);
        self.sources.watch_backend_pods(needs_backend_pods);
        let needs_rbac =
            specs().any(|spec| spec.coverage.is_some()) || rules_in_use.iter().any(|rules| rules.read_rules);
        if needs_rbac && self.rbac.is_none() {
            self.rbac = Some(RbacSources::start(&self.hub));
        } else if !needs_rbac && self.rbac.take().is_some() {
            self.hub.graph.lock().drop_rbac();
        }
        let implicit = extra::implicit_entries();
        for entry in specs().flat_map(|spec| &spec.extra).chain(&implicit) {
            if !self.extras.iter().any(|source| source.entry == *entry) {
                self.last_extra_table += 1;
                let table = Table::Extra(self.last_extra_table);
                self.extras.push(ExtraSource::start(self.hub.clone(), entry.clone(), table));
            }
        }
        let is_unused = |source: &mut ExtraSource| {
            !implicit.contains(&source.entry)
                && !specs().any(|spec| spec.extra.contains(&source.entry))
                && !rules_in_use.iter().any(|rules| rules.extras.contains(&source.table))
        };
        for source in self.extras.extract_if(.., is_unused) {
            self.hub.graph.lock().catalog.drop_table(source.table);
        }
    }
}
