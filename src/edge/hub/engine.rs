//! Keeps the graph true to the EdgeSyncs and the Nodes, and fetches what it comes to want.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;

use super::{
    Hub, Name,
    catalog::{Rules, Table},
    extra::Extra,
    graph::Footing,
    sources::Sources,
};
use crate::{
    api::{EdgeSyncSpec, ExtraObjects},
    edge::item::Item,
    runtime::{
        cache::{Cache, Scope, Subscription},
        conditions::Verdict,
        key::ObjectKey,
        kind,
        selector::Selector,
        view,
    },
};

/// How soon a failing watch is noticed.
const CHECK_EVERY: Duration = Duration::from_secs(1);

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

impl Plan {
    fn of(sync: &view::EdgeSync) -> Result<Self, String> {
        let EdgeSyncSpec { node_selector, services, extra, .. } = sync.spec.as_ref().map_err(Clone::clone)?;
        let rules = Rules {
            namespaces: Selector::new(services.namespace_selector.as_ref())?,
            services: Selector::new(services.selector.as_ref())?,
            backend_pods: services.backend_pods,
            extras: Vec::new(),
        };
        Ok(Self { nodes: Selector::new(Some(node_selector))?, rules, extra: extra.clone() })
    }
}

struct Entry {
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
    news: Arc<Mutex<News>>,
    _subscriptions: [Subscription; 2],
}

impl Engine {
    pub async fn start(hub: Arc<Hub>, syncs: Cache<view::EdgeSync>) -> Self {
        // What an earlier engine left there has no cache behind it.
        hub.graph.lock().clear(false);
        hub.verdicts.send_replace(BTreeMap::new());
        let nodes = hub.operator.watches.cache::<view::Node>(Scope::all(&kind::NODE));
        nodes.synced().await;
        let news = Arc::<Mutex<News>>::default();
        let on_sync = syncs.subscribe({
            let (hub, news) = (hub.clone(), news.clone());
            move |change| {
                if change.old.map(|old| (old.meta.generation, &old.meta.uid))
                    != change.new.map(|new| (new.meta.generation, &new.meta.uid))
                {
                    news.lock().syncs = true;
                    hub.work.notify_one();
                }
            }
        });
        let on_node = nodes.subscribe({
            let (hub, news) = (hub.clone(), news.clone());
            move |change| {
                if change.old.map(|old| &old.labels) != change.new.map(|new| &new.labels) {
                    news.lock().nodes.insert(change.key.name.clone());
                    hub.work.notify_one();
                }
            }
        });
        let mut sources = Sources::start(hub.clone());
        let caches = Caches { syncs, nodes, pods: sources.cache(&kind::POD) };
        let (entries, extras) = Default::default();
        Self { caches, hub, sources, entries, extras, tables_made: 0, news, _subscriptions: [on_sync, on_node] }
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
        let trouble = (self.sources.trouble())
            .or_else(|| self.caches.nodes.trouble().borrow().clone())
            .or_else(|| self.caches.syncs.trouble().borrow().clone());
        let footing = match &trouble {
            None if self.sources.can_share(false) => {
                if self.entries.values().all(|entry| entry.plan.is_some()) {
                    Footing::Sure
                } else {
                    Footing::Unsure
                }
            }
            _ => Footing::Stale,
        };
        if footing == Footing::Stale {
            self.extras.iter_mut().for_each(|extra| extra.waiting_since = tokio::time::Instant::now());
        }

        let mut graph = self.hub.graph.lock();
        graph.set_footing(footing);
        let mut moved = false;
        for name in &news.nodes {
            moved |= graph.select(name, self.syncs_of(name));
        }
        let mut verdicts = BTreeMap::new();
        for (name, entry) in &self.entries {
            let served = entry.plan.as_ref().and_then(|plan| self.rules_if_whole(plan));
            let verdict = match (&entry.fault, &trouble, &served) {
                (Some(fault), ..) => Some(Verdict::no("Invalid", fault)),
                (_, Some(trouble), _) => Some(Verdict::no("WatchFailed", trouble.to_string())),
                (.., served) => served.as_ref().map(|(_, verdict)| verdict.clone()),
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
        let mut earlier = std::mem::take(&mut self.entries);
        for sync in self.caches.syncs.all().iter().filter(|sync| !sync.meta.deleting) {
            let name = sync.meta.key.name.clone();
            let (plan, fault) = match Plan::of(sync) {
                Ok(plan) => (Some(plan), None),
                Err(fault) => (earlier.remove(&name).and_then(|entry| entry.plan), Some(fault)),
            };
            self.entries.insert(name, Entry { generation: sync.meta.generation, plan, fault });
        }
    }

    fn syncs_of(&self, node: &Name) -> BTreeSet<Name> {
        let Some(node) = self.caches.nodes.get(&ObjectKey::global(node.clone())) else { return BTreeSet::new() };
        let selects = |entry: &Entry| entry.plan.as_ref().is_some_and(|plan| plan.nodes.matches(&node.labels));
        self.entries.iter().filter(|(_, entry)| selects(entry)).map(|(name, _)| name.clone()).collect()
    }

    /// A plan's rules and its `Ready` condition, once all that it reads has synced or has been refused.
    fn rules_if_whole(&self, plan: &Plan) -> Option<(Rules, Verdict)> {
        let mut rules = plan.rules.clone();
        let mut failure = None;
        for rule in &plan.extra {
            let extra = self.extras.iter().find(|extra| extra.rule == *rule)?;
            failure = failure.or(extra.outcome()?.err());
            rules.extras.push(extra.table);
        }
        let verdict = failure.unwrap_or_else(|| Verdict::yes("Serving", "The hub serves the selected nodes."));
        self.sources.can_share(rules.backend_pods).then_some((rules, verdict))
    }

    /// Starts the sources that the plans ask for, and stops those that neither they nor a share still read.
    fn keep_sources(&mut self, in_use: &[Rules]) {
        let plans = || self.entries.values().filter_map(|entry| entry.plan.as_ref());
        self.sources.keep_backends(plans().map(|plan| &plan.rules).chain(in_use).any(|rules| rules.backend_pods));
        for rule in plans().flat_map(|plan| &plan.extra) {
            if !self.extras.iter().any(|extra| extra.rule == *rule) {
                self.tables_made += 1;
                self.extras.push(Extra::start(self.hub.clone(), rule.clone(), Table::Extra(self.tables_made)));
            }
        }
        let is_unused = |extra: &mut Extra| {
            !plans().any(|plan| plan.extra.contains(&extra.rule))
                && !in_use.iter().any(|rules| rules.extras.contains(&extra.table))
        };
        for extra in self.extras.extract_if(.., is_unused) {
            self.hub.graph.lock().catalog.close(extra.table);
        }
    }
}
