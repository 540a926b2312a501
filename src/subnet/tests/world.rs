//! An in-memory cluster that carries out the SubnetLease controller's plans, with no API server and no async runtime.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{SubnetLeaseSpec, SubnetLeaseStatus, SubnetPoolStatus},
    controller::conditions::{self, READY},
    k8s::{
        key::ObjectKey,
        kind,
        owner::{ControllerRef, Identity},
        view::{Meta, Node, SubnetLease, SubnetPool},
    },
    settings::Settings,
    subnet::{
        Name,
        allocator::{Affected, AllocationIndex, RELEASE_AFTER_FINALIZER, Write},
        controllers::{
            subnet_lease::{self, Step},
            subnet_pool,
        },
        views::Claim,
    },
};

#[derive(Default)]
pub struct World {
    pub nodes: BTreeMap<Name, Arc<Node>>,
    pub leases: BTreeMap<Name, Arc<SubnetLease>>,
    pub claims: BTreeMap<IpNet, Arc<Claim>>,
    pools: BTreeMap<Name, Arc<SubnetPool>>,
    pub settings: Settings,
    pub index: AllocationIndex,
    pub now: Timestamp,
    /// The node whose attempts to create a claim all fail.
    pub refuses_claims_of: &'static str,
    queue: VecDeque<Name>,
}

pub fn nets(text: &str) -> Vec<IpNet> {
    text.split_whitespace().map(|net| net.parse().unwrap()).collect()
}

fn put<K: Ord, T>(map: &mut BTreeMap<K, Arc<T>>, key: K, object: Option<T>) -> [Option<Arc<T>>; 2] {
    let new = object.map(Arc::new);
    let old = map.remove(&key);
    map.extend(new.clone().map(|new| (key, new)));
    [old, new]
}

impl World {
    /// A cluster with one pool, named `pool`.
    pub fn with_pool(spec: &str) -> Self {
        let mut world = Self::default();
        world.add_pool("pool", spec);
        world
    }

    fn meta(&mut self, name: &str, owner: Option<Identity>) -> Meta {
        self.now += Duration::from_millis(1);
        let (key, uid) = (ObjectKey::global(name), self.now.to_string());
        let child = owner.map(|owner| owner.child(&key)).unwrap_or_default();
        let controller = ControllerRef::among(child.owner_references.unwrap_or_default());
        Meta {
            key,
            uid,
            created: self.now,
            labels: child.labels.into_iter().flatten().collect(),
            controller,
            ..Meta::default()
        }
    }

    pub fn enqueue(&mut self, affected: Affected) {
        for name in affected.leases {
            if !self.queue.contains(&name) {
                self.queue.push_back(name);
            }
        }
    }

    pub fn set_node(&mut self, name: &str, node: Option<Node>) {
        let [_, new] = put(&mut self.nodes, name.into(), node);
        let affected = self.index.set_node(&name.into(), new.as_ref());
        self.enqueue(affected);
    }

    pub fn set_lease(&mut self, name: &str, lease: Option<SubnetLease>) {
        let lease = lease.filter(|lease| !(lease.meta.deleting && lease.meta.finalizers.is_empty()));
        let [_, new] = put(&mut self.leases, name.into(), lease);
        let affected = self.index.set_lease(&name.into(), new.as_ref());
        self.enqueue(affected);
    }

    pub fn set_claim(&mut self, subnet: IpNet, claim: Option<Claim>) {
        let [old, new] = put(&mut self.claims, subnet, claim);
        let affected = self.index.set_claim(old.as_ref(), new.as_ref());
        self.enqueue(affected);
    }

    pub fn add_pool(&mut self, name: &str, spec: &str) {
        let meta = self.pools.get(name).map(|pool| pool.meta.clone()).unwrap_or_else(|| self.meta(name, None));
        let pool =
            SubnetPool { meta, spec: Ok(serde_yaml::from_str(spec).unwrap()), status: SubnetPoolStatus::default() };
        let [_, new] = put(&mut self.pools, name.into(), Some(pool));
        let affected = self.index.set_pool(&name.into(), new.as_ref());
        self.enqueue(affected);
    }

    pub fn remove_pool(&mut self, name: &str) {
        self.pools.remove(name);
        let affected = self.index.set_pool(&name.into(), None);
        self.enqueue(affected);
    }

    pub fn join(&mut self, name: &str, pod_cidrs: &str) {
        let Meta { uid, created, .. } = self.meta(name, None);
        let internal_ips = vec![[192, 0, 2, 1].into()];
        self.set_node(
            name,
            Some(Node { name: name.into(), uid, created, pod_cidrs: nets(pod_cidrs), internal_ips, ..Node::default() }),
        );
    }

    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let mut node = Node::clone(&self.nodes[name]);
        edit(&mut node);
        self.set_node(name, Some(node));
    }

    pub fn edit_lease(&mut self, name: &str, edit: impl FnOnce(&mut SubnetLease)) {
        let mut lease = SubnetLease::clone(&self.leases[name]);
        edit(&mut lease);
        self.set_lease(name, Some(lease));
    }

    pub fn pin(&mut self, name: &str, subnets: &str) {
        let spec = Ok(SubnetLeaseSpec { subnets: nets(subnets).into_iter().map(Into::into).collect() });
        let lease = SubnetLease { meta: self.meta(name, None), spec, status: SubnetLeaseStatus::default() };
        self.set_lease(name, Some(lease));
    }

    /// Rebuilds the index from the cluster's objects alone, as a new leader does.
    pub fn restart(&mut self) {
        self.index = AllocationIndex::starting_at(self.now);
        self.nodes.iter().for_each(|(name, node)| drop(self.index.set_node(name, Some(node))));
        self.leases.iter().for_each(|(name, lease)| drop(self.index.set_lease(name, Some(lease))));
        self.claims.values().for_each(|claim| drop(self.index.set_claim(None, Some(claim))));
        self.pools.iter().for_each(|(name, pool)| drop(self.index.set_pool(name, Some(pool))));
        self.queue.clear();
        self.enqueue_all();
    }

    pub fn enqueue_all(&mut self) {
        let mut affected = self.index.all_leases();
        affected.leases.sort();
        self.enqueue(affected);
    }

    /// Makes up to `limit` writes, and returns how many it made.
    pub fn work(&mut self, limit: usize) -> usize {
        let mut writes = 0;
        while writes < limit
            && let Some(name) = self.queue.pop_front()
        {
            let planned = subnet_lease::plan_and_reserve(&mut self.index, &name, &self.settings.network, self.now);
            let Some((_, plan, affected)) = planned else { continue };
            self.enqueue(affected);
            match plan.step {
                Step::Nothing => continue,
                Step::UpdateStatus(lease, status) if *status == lease.status => continue,
                Step::UpdateStatus(_, status) => self.edit_lease(&name, |lease| lease.status = *status),
                Step::Write(Write::CreateClaims(..)) if self.refuses_claims_of == &*name => continue,
                Step::Write(write) => self.apply(&name, write),
            }
            writes += 1;
        }
        writes
    }

    /// Reconciles until the queue is empty.
    pub fn settle(&mut self) {
        assert!(self.work(1000) < 1000, "the controller never stops writing");
    }

    fn apply(&mut self, name: &str, write: Write) {
        match write {
            Write::CreateLease(node) => {
                let meta = self.meta(name, Some(node.identity()));
                self.set_lease(
                    name,
                    Some(SubnetLease {
                        meta,
                        spec: Ok(SubnetLeaseSpec::default()),
                        status: SubnetLeaseStatus::default(),
                    }),
                );
            }
            Write::RepairLease(_, node) => {
                let Meta { labels, controller, .. } = self.meta(name, Some(node.identity()));
                self.edit_lease(name, |lease| (lease.meta.labels, lease.meta.controller) = (labels, controller));
            }
            Write::SyncFinalizer(_, wanted) => {
                self.edit_lease(name, |lease| {
                    lease.meta.finalizers = wanted.then(|| RELEASE_AFTER_FINALIZER.into()).into_iter().collect()
                });
            }
            Write::DeleteLease(_) => self.edit_lease(name, |lease| lease.meta.deleting = true),
            Write::CreateClaims(lease, subnets) => {
                // Creates only the first claim, as if the operator were killed before the second.
                assert!(!self.claims.contains_key(&subnets[0]), "{name} asks for a claim that exists");
                self.claim(&lease, subnets[0]);
            }
            Write::RepairClaim(lease, claim) => self.claim(&lease, claim.subnet),
            Write::DeleteClaim(claim) => self.set_claim(claim.subnet, None),
            Write::AssignPodCidrs(node, subnets) => {
                assert!(node.pod_cidrs.is_empty() && subnets.iter().all(|subnet| self.claims[subnet].holder == name));
                self.edit_node(name, |node| node.pod_cidrs = subnets);
            }
        }
    }

    fn claim(&mut self, lease: &SubnetLease, subnet: IpNet) {
        let meta = self.meta("claim", Some(lease.meta.identity(&kind::SUBNET_LEASE)));
        let (holder, acquired) = (lease.meta.key.name.to_string(), Some(self.now));
        self.set_claim(
            subnet,
            Some(Claim { subnet, meta, holder, renewed: None, renewal_stored: None, agent_stopped: false, acquired }),
        );
    }

    /// Settles, and returns a lease's `Ready` reason and subnets.
    pub fn lease(&mut self, name: &str) -> String {
        self.settle();
        let Some(lease) = self.leases.get(name) else { return "gone".into() };
        let reason = conditions::find(&lease.status.conditions, READY).unwrap().reason.clone();
        lease.status.subnets.iter().fold(reason, |text, subnet| format!("{text} {subnet}"))
    }

    pub fn pool(&mut self, name: &str) -> SubnetPoolStatus {
        self.settle();
        subnet_pool::plan(&self.index, name, self.now).unwrap().status
    }
}
