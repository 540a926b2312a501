//! A cluster in memory that carries out the planner's steps, with no runtime.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{SubnetLeaseSpec, SubnetLeaseStatus, SubnetPoolStatus},
    controller::{conditions, conditions::READY},
    k8s::{
        key::ObjectKey,
        kind,
        owner::{ControllerRef, Identity},
        view::{Meta, Node, SubnetLease, SubnetPool},
    },
    settings::Settings,
    subnet::{
        Name,
        allocator::{
            index::{Ledger, Woken},
            plan,
            plan::{RELEASE_AFTER, Step},
        },
        controllers::subnet_pool as pool_loop,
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
    pub ledger: Ledger,
    pub now: Timestamp,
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

    pub fn wake(&mut self, woken: Woken) {
        for name in woken.leases {
            if !self.queue.contains(&name) {
                self.queue.push_back(name);
            }
        }
    }

    pub fn set_node(&mut self, name: &str, node: Option<Node>) {
        let [_, new] = put(&mut self.nodes, name.into(), node);
        let woken = self.ledger.set_node(&name.into(), new.as_ref());
        self.wake(woken);
    }

    pub fn set_lease(&mut self, name: &str, lease: Option<SubnetLease>) {
        let lease = lease.filter(|lease| !(lease.meta.deleting && lease.meta.finalizers.is_empty()));
        let [_, new] = put(&mut self.leases, name.into(), lease);
        let woken = self.ledger.set_lease(&name.into(), new.as_ref());
        self.wake(woken);
    }

    pub fn set_claim(&mut self, subnet: IpNet, claim: Option<Claim>) {
        let [old, new] = put(&mut self.claims, subnet, claim);
        let woken = self.ledger.set_claim(old.as_ref(), new.as_ref());
        self.wake(woken);
    }

    pub fn add_pool(&mut self, name: &str, spec: &str) {
        let meta = self.pools.get(name).map(|pool| pool.meta.clone()).unwrap_or_else(|| self.meta(name, None));
        let pool =
            SubnetPool { meta, spec: Ok(serde_yaml::from_str(spec).unwrap()), status: SubnetPoolStatus::default() };
        let [_, new] = put(&mut self.pools, name.into(), Some(pool));
        let woken = self.ledger.set_pool(&name.into(), new.as_ref());
        self.wake(woken);
    }

    pub fn remove_pool(&mut self, name: &str) {
        self.pools.remove(name);
        let woken = self.ledger.set_pool(&name.into(), None);
        self.wake(woken);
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

    /// Forgets all that a process knows beyond the cluster's objects.
    pub fn restart(&mut self) {
        self.ledger = Ledger::starting_at(self.now);
        self.nodes.iter().for_each(|(name, node)| drop(self.ledger.set_node(name, Some(node))));
        self.leases.iter().for_each(|(name, lease)| drop(self.ledger.set_lease(name, Some(lease))));
        self.claims.values().for_each(|claim| drop(self.ledger.set_claim(None, Some(claim))));
        self.pools.iter().for_each(|(name, pool)| drop(self.ledger.set_pool(name, Some(pool))));
        self.queue.clear();
        self.wake_all();
    }

    pub fn wake_all(&mut self) {
        let mut woken = self.ledger.everything();
        woken.leases.sort();
        self.wake(woken);
    }

    /// Makes up to `limit` writes, and returns how many it made.
    pub fn work(&mut self, limit: usize) -> usize {
        let mut writes = 0;
        while writes < limit
            && let Some(name) = self.queue.pop_front()
        {
            let planned = plan::plan_and_reserve(&mut self.ledger, &name, &self.settings.network, self.now);
            let Some((_, step, woken)) = planned else { continue };
            self.wake(woken);
            writes += usize::from(self.apply(&name, step));
        }
        writes
    }

    pub fn settle(&mut self) {
        assert!(self.work(1000) < 1000, "the plan never comes to rest");
    }

    fn apply(&mut self, name: &str, step: Step) -> bool {
        match step {
            Step::Nothing | Step::Wait(_) => return false,
            Step::CreateClaims(..) if self.refuses_claims_of == name => return false,
            Step::Report(report) if report.status == report.lease.status => return false,
            Step::Report(report) => self.edit_lease(name, |lease| lease.status = report.status),
            Step::CreateLease(node) => {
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
            Step::RestoreLease(_, node) => {
                let Meta { labels, controller, .. } = self.meta(name, Some(node.identity()));
                self.edit_lease(name, |lease| (lease.meta.labels, lease.meta.controller) = (labels, controller));
            }
            Step::SetFinalizer(_, wanted) => {
                self.edit_lease(name, |lease| {
                    lease.meta.finalizers = wanted.then(|| RELEASE_AFTER.into()).into_iter().collect()
                });
            }
            Step::DeleteLease(_) => self.edit_lease(name, |lease| lease.meta.deleting = true),
            Step::CreateClaims(lease, subnets) => {
                // Only the first, as if the process were killed in between.
                assert!(!self.claims.contains_key(&subnets[0]), "{name} asks for a claim that exists");
                self.claim(&lease, subnets[0]);
            }
            Step::RestoreClaim(lease, claim) => self.claim(&lease, claim.subnet),
            Step::DeleteClaim(claim) => self.set_claim(claim.subnet, None),
            Step::Assign(node, subnets) => {
                assert!(node.pod_cidrs.is_empty() && subnets.iter().all(|subnet| self.claims[subnet].holder == name));
                self.edit_node(name, |node| node.pod_cidrs = subnets);
            }
        }
        true
    }

    fn claim(&mut self, lease: &SubnetLease, subnet: IpNet) {
        let meta = self.meta("claim", Some(lease.meta.identity(&kind::SUBNET_LEASE)));
        let (holder, acquired) = (lease.meta.key.name.to_string(), Some(self.now));
        self.set_claim(subnet, Some(Claim { subnet, meta, holder, renewed: None, is_released: false, acquired }));
    }

    /// Settles, and gives a lease's `Ready` reason and subnets.
    pub fn lease(&mut self, name: &str) -> String {
        self.settle();
        let Some(lease) = self.leases.get(name) else { return "gone".into() };
        let reason = conditions::find(&lease.status.conditions, READY).unwrap().reason.clone();
        lease.status.subnets.iter().fold(reason, |text, subnet| format!("{text} {subnet}"))
    }

    pub fn pool(&mut self, name: &str) -> SubnetPoolStatus {
        self.settle();
        pool_loop::status(&self.ledger, &self.ledger.pools[name], self.now)
    }
}
