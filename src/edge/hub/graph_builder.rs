//! Keeps the graph true to the EdgeSyncs and the Nodes, and fetches what it comes to want.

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
    catalog::{Rules, Table},
    extra,
    extra::{Extra, Outcome},
    graph::Footing,
    sources::Sources,
};
use crate::{
    api::{EdgeSyncSpec, ExtraObjects},
    controller::conditions::ConditionUpdate,
    edge::{budget::DEFAULT_LIMIT_MIB, item::Item, object::Id, origin::Origin},
    k8s::{
        cache::{Cache, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind,
        selector::Selector,
        view,
    },
};

/// How soon a failing watch is noticed.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// An API server answers 429 for a while after each start, which is not worth a change of `Ready`.
const NOTABLE_THROTTLING: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Caches {
    pub syncs: Cache<view::EdgeSync>,
    pub nodes: Cache<view::Node>,
    /// Those on edge nodes, and those whose tolerations are still to be taken back.
    pub pods: Cache<Item>,
}

/// A spec that can be used.
#[derive(Clone)]
struct Plan {
    nodes: Selector,
    /// Without the extras, which get their tables later.
    rules: Rules,
    extra: Vec<ExtraObjects>,
}

pub fn node_selector(sync: &view::EdgeSync) -> Result<Selector, String> {
    Plan::of(sync).map(|plan| plan.nodes)
}

/// Whether two versions of an EdgeSync ask for the same. After a restore of etcd a generation may have another spec.
pub fn is_same_order(old: Option<&Arc<view::EdgeSync>>, new: Option<&Arc<view::EdgeSync>>) -> bool {
    let gist = |sync: &Arc<view::EdgeSync>| (sync.meta.uid.clone(), sync.meta.generation, sync.meta.deleting);
    old.map(gist) == new.map(gist) && old.map(|old| &old.spec) == new.map(|new| &new.spec)
}

/// Whether a change of a Node can alter which EdgeSyncs select it, or the origins of its copy.
pub fn may_change_selection(old: Option<&Arc<view::Node>>, new: Option<&Arc<view::Node>>) -> bool {
    old.map(|old| (&old.uid, &old.labels)) != new.map(|new| (&new.uid, &new.labels))
}

impl Plan {
    fn of(sync: &view::EdgeSync) -> Result<Self, String> {
        let EdgeSyncSpec { node_selector, services, extra, .. } = sync.spec.as_ref().map_err(Clone::clone)?;
        let rules = Rules {
            namespaces: Selector::new(services.namespace_selector.as_ref())?,
            services: Selector::new(services.selector.as_ref())?,
            backend_pods: services.backend_pods,
            ..Rules::default()
        };
        Ok(Self { nodes: Selector::new(Some(node_selector))?, rules, extra: extra.clone() })
    }
}

struct Entry {
    uid: String,
    generation: i64,
    /// The last one that could be used, so that a bad edit takes no node's copy away.
    plan: Option<Plan>,
    fault: Option<String>,
}

#[derive(Default)]
struct News {
    syncs: bool,
    nodes: BTreeSet<Name>,
}

pub struct Engine {
    pub caches: Caches,
    hub: Arc<Hub>,
    sources: Sources,
    entries: BTreeMap<Name, Entry>,
    extras: Vec<Extra>,
    tables_made: u64,
    throttled_since: Option<Instant>,
    news: Arc<Mutex<News>>,
    _subscriptions: [Subscription; 2],
}

impl Engine {
    pub async fn start(hub: Arc<Hub>, syncs: Cache<view::EdgeSync>) -> Self {
        // What an earlier engine left there has no cache behind it.
        hub.graph.lock().clear(false);
        hub.verdicts.send_replace(BTreeMap::new());
        let nodes = hub.nodes().all.clone();
        tokio::join!(nodes.synced(), hub.deleted().synced());
        let news = Arc::<Mutex<News>>::default();
        let on_sync = syncs.subscribe({
            let (hub, news) = (hub.clone(), news.clone());
            move |change| {
                if !is_same_order(change.old, change.new) {
                    news.lock().syncs = true;
                    hub.work.notify_one();
                }
            }
        });
        let on_node = nodes.subscribe({
            let (hub, news) = (hub.clone(), news.clone());
            move |change| {
                if may_change_selection(change.old, change.new) {
                    news.lock().nodes.insert(change.key.name.clone());
                    hub.work.notify_one();
                }
            }
        });
        let mut sources = Sources::start(hub.clone());
        let caches = Caches { syncs, nodes, pods: sources.cache(&kind::POD) };
        let (entries, extras) = Default::default();
        Self {
            caches,
            hub,
            sources,
            entries,
            extras,
            tables_made: 0,
            throttled_since: None,
            news,
            _subscriptions: [on_sync, on_node],
        }
    }

    /// Calls `on_whole` once, when every node could be served.
    pub async fn run(mut self, on_whole: impl FnOnce()) {
        let mut on_whole = Some(on_whole);
        let mut running = FuturesUnordered::new();
        loop {
            self.pass();
            running.extend(self.sources.started.drain(..));
            if on_whole.is_some() && self.sources.can_share(false) && self.hub.graph.lock().is_whole() {
                on_whole.take().into_iter().for_each(|call| call());
            }
            tokio::select! {
                () = self.hub.work.notified() => {}
                () = tokio::time::sleep(CHECK_EVERY) => {}
                Some(mut done) = running.next() => {
                    while let Some(Some(more)) = running.next().now_or_never() {
                        done.extend(more);
                    }
                    let mut graph = self.hub.graph.lock();
                    done.iter().for_each(|fetch| graph.fetched(fetch));
                }
            }
        }
    }

    fn pass(&mut self) {
        let mut news = std::mem::take(&mut *self.news.lock());
        if news.syncs {
            self.read_syncs();
            news.nodes.extend(self.caches.nodes.all().iter().map(|node| node.name.clone()));
        }
        let own =
            [self.caches.nodes.last_error(), self.caches.syncs.last_error()].map(|trouble| trouble.borrow().clone());
        // EdgeSyncs that went with their CRD are still in the cache, and still served.
        let own = own.into_iter().flatten().filter(|error| *error != ApiError::CrdsMissing);
        let troubles = self.sources.troubles().chain(own);
        // A busy API server has not changed what is known, and nodes that lost their sessions would only add to its load.
        let (throttled, failures): (Vec<_>, Vec<_>) =
            troubles.partition(|error| matches!(error, ApiError::Throttled { .. }));
        let trouble = failures.into_iter().min_by_key(ApiError::to_string);
        self.throttled_since = (!throttled.is_empty()).then(|| self.throttled_since.unwrap_or_else(Instant::now));
        let is_long_throttled = self.throttled_since.is_some_and(|since| since.elapsed() > NOTABLE_THROTTLING);
        let shortfall = self.shortfall(is_long_throttled);
        let footing = if trouble.is_some() || !self.sources.can_share(false) {
            Footing::Stale
        } else if throttled.is_empty() && self.entries.values().all(|entry| entry.plan.is_some()) {
            Footing::Sure
        } else {
            Footing::Unsure
        };
        if footing == Footing::Stale {
            self.extras.iter_mut().for_each(|extra| extra.waiting_since = tokio::time::Instant::now());
        }

        let mut graph = self.hub.graph.lock();
        graph.set_footing(footing);
        graph.is_throttled = self.throttled_since.is_some();
        let mut moved = false;
        for name in &news.nodes {
            let (syncs, origins) = self.selection(name);
            moved |= graph.select(name, syncs);
            graph.set_origins(name, origins);
        }
        let mut verdicts = BTreeMap::new();
        for (name, entry) in &self.entries {
            let served = entry.plan.as_ref().and_then(|plan| self.rules_if_whole(plan));
            let verdict = match (&entry.fault, &trouble, &served) {
                (Some(fault), ..) => Some(ConditionUpdate::new_false("Invalid", fault)),
                (_, Some(trouble), _) => Some(ConditionUpdate::new_false("WatchFailed", trouble.to_string())),
                (.., None) if is_long_throttled => shortfall.clone(),
                (.., served) => served.as_ref().map(|(_, verdict)| match &shortfall {
                    Some(shortfall) if verdict.is_true => shortfall.clone(),
                    _ => verdict.clone(),
                }),
            };
            verdicts.extend(verdict.map(|verdict| (name.clone(), (entry.generation, verdict))));
            served.into_iter().for_each(|(rules, _)| graph.share(name, rules));
        }
        let in_use = graph.retain_shares(|name| self.entries.contains_key(name));
        graph.settle();
        let (to_fetch, to_forget) = graph.wants.take_work();
        drop(graph);

        to_forget.iter().for_each(|id| self.sources.forget(id));
        self.sources.fetch(to_fetch);
        self.keep_sources(&in_use);
        self.hub.verdicts.send_if_modified(|known| (std::mem::replace(known, verdicts) != *known) || moved);
    }

    fn read_syncs(&mut self) {
        let (mut earlier, mut limit) = (std::mem::take(&mut self.entries), None);
        for sync in self.caches.syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            let name = sync.meta.key.name.clone();
            let (plan, fault) = match Plan::of(sync) {
                Ok(plan) => (Some(plan), None),
                Err(fault) => (earlier.remove(&name).and_then(|entry| entry.plan), Some(fault)),
            };
            self.entries
                .insert(name, Entry { uid: sync.meta.uid.clone(), generation: sync.meta.generation, plan, fault });
            let asked = sync.spec.as_ref().ok().and_then(|spec| spec.namespace_limit_mib);
            limit = limit.max(Some(asked.unwrap_or(DEFAULT_LIMIT_MIB)));
        }
        self.hub.budget.set_limit(limit.unwrap_or(DEFAULT_LIMIT_MIB));
    }

    /// The EdgeSyncs that select a node, and the origins that stand for them in its copy.
    fn selection(&self, node: &Name) -> (BTreeSet<Name>, Vec<(Id, Arc<Item>)>) {
        let (mut syncs, mut origins) = (BTreeSet::new(), Vec::new());
        let Some(node) = self.caches.nodes.get(&ObjectKey::global(node.clone())) else { return (syncs, origins) };
        for (name, entry) in &self.entries {
            if entry.plan.as_ref().is_some_and(|plan| plan.nodes.matches(&node.labels)) {
                syncs.insert(name.clone());
                let origin = Origin { sync: name.to_string(), sync_uid: entry.uid.clone(), node_uid: node.uid.clone() };
                origins.extend(origin.object().map(|(id, object)| (id, Arc::new(object.into()))));
            }
        }
        origins.shrink_to_fit();
        (syncs, origins)
    }

    /// Why the hub serves less than it is asked to, whatever the EdgeSync.
    fn shortfall(&self, is_long_throttled: bool) -> Option<ConditionUpdate> {
        if is_long_throttled {
            let why = "The API server keeps answering the operator's watches with 429, so changes reach the nodes late. \
                       Their sessions and copies stay. Check the API server's load, and its priority and fairness settings.";
            return Some(ConditionUpdate::new_false("Throttled", why));
        }
        let namespaces = self.hub.budget.exceeded_by();
        if namespaces.is_empty() {
            return None;
        }
        let why = format!(
            "These namespaces have more for the edge than the hub holds ({} MiB for one namespace, and twice that for all): \
             {}. Their objects beyond that are not sent, nor are the pods that need those. The rest is served. Mount \
             less, or raise spec.namespaceLimitMiB and the operator's memory limit.",
            self.hub.budget.limit_mib(),
            namespaces.join(", ")
        );
        Some(ConditionUpdate::new_false("NamespaceOverLimit", why))
    }

    /// A plan's rules and its `Ready` condition, once all that it reads has synced or has been refused.
    fn rules_if_whole(&self, plan: &Plan) -> Option<(Rules, ConditionUpdate)> {
        let mut rules = plan.rules.clone();
        let mut failure = None;
        for rule in plan.extra.iter().chain(&extra::optional()) {
            let extra = self.extras.iter().find(|extra| extra.rule == *rule)?;
            let verdict = match extra.outcome()? {
                Outcome::Served => None,
                Outcome::Refused(verdict) => Some(verdict),
                Outcome::Unread(verdict) => {
                    rules.unread.push(rule.clone());
                    Some(verdict)
                }
            };
            if failure.is_none() && plan.extra.contains(rule) {
                failure = verdict;
            }
            rules.extras.push(extra.table);
        }
        let verdict =
            failure.unwrap_or_else(|| ConditionUpdate::new_true("Serving", "The hub serves the selected nodes."));
        self.sources.can_share(rules.backend_pods).then_some((rules, verdict))
    }

    /// Starts the sources that the plans ask for, and stops those that neither they nor a share still read.
    fn keep_sources(&mut self, in_use: &[Rules]) {
        let plans = || self.entries.values().filter_map(|entry| entry.plan.as_ref());
        self.sources.keep_backends(plans().map(|plan| &plan.rules).chain(in_use).any(|rules| rules.backend_pods));
        let optional = extra::optional();
        for rule in plans().flat_map(|plan| &plan.extra).chain(&optional) {
            if !self.extras.iter().any(|extra| extra.rule == *rule) {
                self.tables_made += 1;
                self.extras.push(Extra::start(self.hub.clone(), rule.clone(), Table::Extra(self.tables_made)));
            }
        }
        let is_unused = |extra: &mut Extra| {
            !optional.contains(&extra.rule)
                && !plans().any(|plan| plan.extra.contains(&extra.rule))
                && !in_use.iter().any(|rules| rules.extras.contains(&extra.table))
        };
        for extra in self.extras.extract_if(.., is_unused) {
            self.hub.graph.lock().catalog.close(extra.table);
        }
    }
}
