//! One selected node in the graph: its set of objects, and its next transaction.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use tokio::time::Instant;

use super::{Membership, RuleResolver, SharedSet, SharedSets, changed_ids};
use crate::{
    edge::{
        hub::{
            Name,
            batch::{self, Backlog, Limits, TRANSACTION_BYTES, Update},
            catalog::{Catalog, Table, is_per_site},
            disk_space::DiskSpace,
            needed::{NeededObjects, pods_of},
            outbox::{Outbox, Retention},
        },
        item::{self, Item, Items, Reached},
        object::{Id, within},
        pod_access::{READ_RULES, subjects_of},
        resource::{DESCRIPTION, SERVICE_ACCOUNT, VOLUME, VOLUME_CLAIM},
        site::SITE_POD,
    },
    k8s::kind::{ENDPOINT_SLICE, POD},
};

#[derive(Default)]
pub struct NodeEntry {
    name: Name,
    /// The EdgeSyncs that select the node.
    pub syncs: BTreeSet<Name>,
    /// The node's entries in [`NeededObjects`].
    pub needed: BTreeSet<Id>,
    /// The node's own objects, once known. A namespace is updated only when all that it needs has been fetched, so
    /// that no pod is sent before what it refers to.
    own: Option<Items>,
    /// Whether `own` is out of date because something is still being fetched.
    is_fetching: bool,
    /// The namespaces in which `own` has the stub of a pod or of a claim. A stub's references are unknown.
    unknown_references: BTreeSet<String>,
    pub origins: Vec<(Id, Arc<Item>)>,
    pub membership: Option<Membership>,
    /// Whether the node is told of the others in its site, and they of it.
    pub is_linked: bool,
    /// This outlives a session, since a node of release 0.1 abandons a transaction only by reconnecting.
    pub disk: Option<DiskSpace>,
    /// Present while the node has a session on this replica.
    pub outbox: Option<Outbox>,
}

/// Changes that a node stores all together or not at all.
pub struct Transaction {
    pub updates: Vec<Update>,
    pub backlog: Backlog,
    /// The node has no copy yet, and must not serve a partial one.
    pub is_first_copy: bool,
    /// When to retry what did not fit on the node's disk.
    pub retry_at: Option<Instant>,
    /// The lists of which the node will still lack an object. See `ToNode::incomplete`.
    pub incomplete: BTreeSet<String>,
}

impl NodeEntry {
    pub fn new(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    fn shared_sets<'a>(&'a self, shared: &'a SharedSets) -> impl Iterator<Item = &'a SharedSet> {
        self.syncs.iter().filter_map(|sync| shared.by_sync.get(sync))
    }

    /// A node that is in no site counts as a site of its own.
    pub(super) fn site(&self) -> &Name {
        self.membership.as_ref().map_or(&self.name, |membership| &membership.site)
    }

    /// The RBAC subjects whose rules the node has.
    pub(super) fn subjects(&self) -> impl Iterator<Item = &Id> {
        self.own.iter().flat_map(|own| within(own, &READ_RULES, None)).map(|(id, _)| id)
    }

    /// The version of an object that the node should have.
    fn get<'a>(&'a self, shared: &'a SharedSets, id: &Id) -> Option<&'a Arc<Item>> {
        if let Some(own) = self.own.as_ref().and_then(|own| own.get(id)) {
            return Some(own);
        }
        if let Some((_, origin)) = self.origins.iter().find(|(origin_id, _)| origin_id == id) {
            return Some(origin);
        }
        let item = match self.shared_sets(shared).find_map(|set| set.items.get(id)) {
            Some(item) if is_per_site(item) => shared.in_site(self.site(), id)?,
            Some(item) => item,
            // A site's slice is sent only if an EdgeSync sends its Service.
            None if self.is_linked && !id.is(&ENDPOINT_SLICE) => shared.in_site(self.site(), id)?,
            None => return None,
        };
        // The kubelet would run a shared version of its own pod, which may be trimmed or lack its Secrets.
        (item.node.as_ref() != Some(&self.name)).then_some(item)
    }

    pub(super) fn hashes(&self, shared: &SharedSets) -> HashMap<Id, u64> {
        let sets = self.own.iter().chain(self.shared_sets(shared).map(|set| &set.items));
        let sets = sets.chain(shared.by_site.get(self.site()));
        let ids = sets.flat_map(Items::keys).chain(self.origins.iter().map(|(id, _)| id));
        ids.filter_map(|id| Some((id.clone(), self.get(shared, id)?.object.hash))).collect()
    }

    pub(super) fn is_complete(&self, shared: &SharedSets) -> bool {
        self.own.is_some() && self.shared_sets(shared).count() == self.syncs.len()
    }

    /// Call this before the object changes, since it records the version that the node has.
    pub(super) fn mark_dirty(&mut self, shared: &SharedSets, id: &Id) {
        if self.outbox.as_ref().is_some_and(|outbox| !outbox.dirty.contains_key(id)) {
            let old_hash = self.get(shared, id).map(|item| item.object.hash);
            if let Some(outbox) = &mut self.outbox {
                outbox.dirty.insert(id.clone(), old_hash);
            }
        }
        self.wake_session();
    }

    /// Like [`Self::mark_dirty`], for an object that may leave the set with an EdgeSync, without being deleted.
    pub(super) fn mark_unexplained(&mut self, shared: &SharedSets, id: &Id) {
        self.mark_dirty(shared, id);
        if let Some(outbox) = &mut self.outbox {
            outbox.unexplained.insert(id.clone());
        }
    }

    /// Call this before the node enters or leaves a site.
    pub(super) fn mark_site_dirty(&mut self, shared: &SharedSets, site: &str) {
        shared.by_site.get(site).into_iter().flat_map(Items::keys).for_each(|id| self.mark_dirty(shared, id));
    }

    pub fn wake_session(&self) {
        if let Some(outbox) = &self.outbox {
            outbox.session.notify_one();
        }
    }

    /// Follows the references from the node's pods, and registers the objects that this needs.
    pub(super) fn recompute_own(
        &mut self,
        catalog: &Catalog,
        needed: &mut NeededObjects,
        shared: &SharedSets,
        rule_resolver: &mut RuleResolver,
    ) {
        let pods = pods_of(&self.name);
        // Waiting until all of the node's pods are known lets one list fetch everything that they refer to.
        let assigned = needed.is_fetched(&pods).then(|| catalog.on_node(&self.name).cloned());
        let Reached { mut sought, found } =
            item::reach(&self.name, assigned.into_iter().flatten(), |id| catalog.get(Table::Main, id).cloned());
        // Pods are fetched by node, and VolumeAttachments are always cached, so neither needs an entry of its own.
        sought.retain(|id| found.get(id).is_none_or(|item| item.node.is_none()) && !id.is(&POD));
        sought.insert(pods);
        needed.replace(&self.name, &self.needed, &sought);
        self.needed = sought;

        let fetching: Vec<&Id> = self.needed.iter().filter(|id| !needed.is_fetched(id)).collect();
        let is_fetching = !fetching.is_empty();
        let own = match &self.own {
            _ if !is_fetching => Some(found),
            Some(old) => Some(update_fetched_namespaces(old, &found, &fetching).unwrap_or_else(|| old.clone())),
            None => None,
        };
        if self.is_fetching != is_fetching {
            self.is_fetching = is_fetching;
            self.wake_session();
        }
        let Some(mut own) = own else { return };
        own.retain(|id, _| !id.is(&READ_RULES));
        if self.shared_sets(shared).any(|set| set.rules.read_rules) {
            let accounts = within(&own, &SERVICE_ACCOUNT, None);
            let subjects: BTreeSet<Id> = accounts.flat_map(|(id, _)| subjects_of(&id.key())).collect();
            own.extend(subjects.into_iter().filter_map(|id| Some((id.clone(), rule_resolver.rules_of(catalog, &id)?))));
        }
        for id in changed_ids(self.own.as_ref(), &own) {
            self.mark_dirty(shared, &id);
        }
        let stubs = own.iter().filter(|(id, item)| item.is_stub() && (id.is(&POD) || id.is(&VOLUME_CLAIM)));
        self.unknown_references = stubs.map(|(id, _)| id.namespace().into()).collect();
        self.own = Some(own);
    }

    pub(super) fn next_transaction(
        &self,
        shared: &SharedSets,
        outbox: &mut Outbox,
        retention: &Retention,
        is_site_loading: bool,
    ) -> Transaction {
        let is_unreadable = |id: &Id| {
            (is_site_loading && id.is(&SITE_POD)) || self.shared_sets(shared).any(|set| set.rules.may_be_unreadable(id))
        };
        let is_superseded = |id: &Id| self.is_superseded_slice(shared, id);
        let pending = outbox.take_updates(retention, is_unreadable, is_superseded, |id| self.get(shared, id));
        // Every copy includes the description of the kind Pod, so a node that lacks it has no copy yet.
        let is_first_copy = pending
            .iter()
            .any(|update| update.old_hash.is_none() && update.id.name() == "v1:pods" && update.id.is(&DESCRIPTION));
        let mut limits = Limits {
            wire_bytes: TRANSACTION_BYTES,
            disk_bytes: DiskSpace::limit(self.disk),
            round_robin: &outbox.round_robin,
            unknown_references: &self.unknown_references,
        };
        // The kubelet stops every pod that a copy lacks, so the first copy is sent whole or not at all.
        if is_first_copy {
            limits.wire_bytes = usize::MAX;
            if limits.disk_bytes != usize::MAX {
                limits.disk_bytes = 0;
            }
        }
        let batch = batch::plan(pending, limits, |id| self.get(shared, id));
        outbox.round_robin = batch.round_robin;
        let missing = batch.deferred.iter().filter(|update| update.old_hash.is_none());
        let incomplete = missing.map(|update| format!("{}/{}", update.id.resource(), update.id.namespace())).collect();
        outbox.dirty.extend(batch.deferred.into_iter().map(|update| (update.id, update.old_hash)));
        Transaction {
            updates: batch.updates,
            backlog: Backlog { is_incomplete: batch.backlog.is_incomplete || self.is_fetching, ..batch.backlog },
            is_first_copy,
            incomplete,
            retry_at: if batch.backlog.is_disk_full { self.disk.map(|disk| disk.retry_at) } else { None },
        }
    }

    /// Whether `id` is an EndpointSlice whose Service has endpoints in other slices. A restored Service gets slices
    /// with new names, and a node that kept the old ones too would send traffic to pods that are gone.
    fn is_superseded_slice(&self, shared: &SharedSets, id: &Id) -> bool {
        if !id.is(&ENDPOINT_SLICE) {
            return false;
        }
        // Kubernetes names a slice `<service>-<suffix>`.
        let Some((service, _)) = id.name().rsplit_once('-') else { return false };
        let prefix = Id::new(&ENDPOINT_SLICE, id.namespace(), service);
        let siblings = self.shared_sets(shared).flat_map(|set| {
            set.items.range::<Id, _>(&prefix..).take_while(|(other, _)| other.as_str().starts_with(prefix.as_str()))
        });
        siblings.filter_map(|(id, _)| self.get(shared, id)).any(|slice| {
            slice.parent.as_ref().is_some_and(|parent| parent.name() == service)
                && !slice.object.read::<EndpointSlice>().endpoints.is_empty()
        })
    }
}

/// Returns `old`, updated from `found` in the namespaces where nothing is being fetched. `None` if a fetch could
/// affect any namespace.
fn update_fetched_namespaces(old: &Items, found: &Items, fetching: &[&Id]) -> Option<Items> {
    // A PersistentVolume can refer to a Secret in any namespace, and a node's list of pods spans them all.
    let is_for_volume = |id: &Id| found.iter().any(|(volume, item)| volume.is(&VOLUME) && item.references.contains(id));
    if fetching.iter().any(|id| id.namespace().is_empty() || is_for_volume(id)) {
        return None;
    }
    let waiting_namespaces: BTreeSet<&str> = fetching.iter().map(|id| id.namespace()).collect();
    let is_ready = |id: &Id| !waiting_namespaces.contains(id.namespace());
    let mut own = old.clone();
    own.retain(|id, _| !id.is(&POD) || !is_ready(id) || found.contains_key(id));
    own.extend(found.iter().filter(|(id, _)| is_ready(id)).map(|(id, item)| (id.clone(), item.clone())));
    Some(own)
}
