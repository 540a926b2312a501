//! Applies random changes to the graph, and compares what a connected node holds with a simple model.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{CacheState, Graph};
use crate::{
    edge::{
        hub::{
            batch::Update,
            catalog::{ShareRules, Table},
        },
        item::Item,
        object::{Id, Object, text},
        protocol::{Inventory, digest},
        resource::DESCRIPTION,
    },
    k8s::{
        kind::{ENDPOINT_SLICE, Kind, POD, SECRET, SERVICE},
        selector::Selector,
    },
};

const NODE: &str = "a";
/// The names of objects, nodes and EdgeSyncs, and the label values that the EdgeSyncs select.
const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Default)]
struct World {
    graph: Graph,
    cluster: BTreeMap<Id, (&'static Kind, Value)>,
    syncs: BTreeSet<Arc<str>>,
    held: BTreeMap<Id, Object>,
    session: Option<(Arc<Notify>, Inventory)>,
}

impl World {
    fn change_an_object(&mut self, random: &mut fastrand::Rng) {
        let kind = [&*POD, &*SECRET, &*SERVICE, &*ENDPOINT_SLICE][random.usize(..4)];
        let [name, first, second] = [(); 3].map(|()| NAMES[random.usize(..3)]);
        let value = json!({
            "metadata": {"namespace": "shop", "name": name, "labels": {"for": first, "kubernetes.io/service-name": first}},
            "spec": {"nodeName": first, "imagePullSecrets": [{"name": second}]},
        });
        let (id, value) = (Id::new(kind, "shop", name), (random.u8(..4) > 0).then_some(value));
        self.graph.put(Table::Main, &id, value.clone().map(|value| Arc::new(Item::new(kind, value).unwrap())));
        match value {
            Some(value) => self.cluster.insert(id, (kind, value)),
            None => self.cluster.remove(&id),
        };
    }

    fn fetch_everything(&mut self) {
        loop {
            self.graph.recompute_outdated();
            let (fetches, _) = self.graph.needed.take_work();
            if fetches.is_empty() {
                return;
            }
            fetches.iter().for_each(|fetch| self.graph.mark_fetched(fetch));
        }
    }

    fn connect(&mut self) {
        self.fetch_everything();
        let (session, ours) = (Arc::default(), digest::of(self.held.iter().map(|(id, object)| (id, object.hash))));
        let differing = self.graph.attach(NODE, &session, &ours).unwrap();
        let in_differing_buckets = self.held.iter().filter(|(id, _)| differing.contains(&digest::bucket(id)));
        self.session = Some((
            session,
            Inventory { held: in_differing_buckets.map(|(id, held)| (id.to_string(), held.hash)).collect() },
        ));
    }

    fn receive(&mut self) {
        let Some((session, inventory)) = &mut self.session else { return };
        for Update { id, old_hash, item } in
            self.graph.next_transaction(NODE, session, inventory, &Default::default()).unwrap().unwrap().updates
        {
            assert_eq!(old_hash, self.held.get(&id).map(|object| object.hash), "the hub is wrong about {id}");
            match item {
                Some(item) => self.held.insert(id, item.object.clone()),
                None => self.held.remove(&id),
            };
        }
        let secret_of =
            |pod: &Object| Id::new(&SECRET, "shop", text(&pod.read::<Value>()["spec"]["imagePullSecrets"][0]["name"]));
        let named: BTreeSet<Id> =
            self.held.iter().filter(|(id, _)| id.is(&POD)).map(|(_, pod)| secret_of(pod)).collect();
        assert!(self.held.keys().filter(|id| id.is(&SECRET)).all(|secret| named.contains(secret)));
    }

    fn model(&self) -> BTreeMap<Id, Object> {
        let is_shared = |service: &str| {
            let service = self.cluster.get(&Id::new(&SERVICE, "shop", service));
            service.is_some_and(|(_, service)| self.syncs.contains(text(&service["metadata"]["labels"]["for"])))
        };
        let pods = || self.cluster.values().filter(|(kind, pod)| **kind == *POD && pod["spec"]["nodeName"] == NODE);
        let belongs = |id: &Id, value: &Value| match id.resource() {
            "v1/pods" => value["spec"]["nodeName"] == NODE,
            "v1/secrets" => pods().any(|(_, pod)| pod["spec"]["imagePullSecrets"][0]["name"] == id.name()),
            "v1/services" => is_shared(id.name()),
            _ => is_shared(text(&value["metadata"]["labels"]["for"])),
        };
        let set = self.cluster.iter().filter(|(id, (_, value))| belongs(id, value));
        set.map(|(id, (kind, value))| (id.clone(), Object::new(kind, value.clone()).unwrap())).collect()
    }
}

#[test]
fn a_node_converges_on_exactly_its_set() {
    for seed in 0..20 {
        let (mut world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        world.graph.set_cache_state(CacheState::Current);
        for name in NAMES {
            let selector = serde_json::from_value(json!({"matchLabels": {"for": name}})).unwrap();
            world.graph.set_share_rules(
                &name.into(),
                ShareRules { services: Selector::new(Some(&selector)).unwrap(), ..ShareRules::default() },
            );
        }
        for step in 0..300 {
            match if step == 0 { 0 } else { random.u8(..16) } {
                0 => {
                    world.syncs = [(); 2].map(|()| NAMES[random.usize(..3)].into()).into();
                    world.graph.set_selection(&NODE.into(), world.syncs.clone());
                }
                1 => world.session.take().into_iter().for_each(|(session, _)| world.graph.detach(NODE, &session)),
                2 | 3 => world.connect(),
                4 => world.graph.recompute_outdated(),
                5 => world.receive(),
                6 | 7 if world.session.is_some() => {
                    world.fetch_everything();
                    world.receive();
                    let mut held = world.held.clone();
                    held.retain(|id, _| !id.is(&DESCRIPTION));
                    assert_eq!(held, world.model(), "seed {seed}, step {step}");
                }
                _ => world.change_an_object(&mut random),
            }
        }
    }
}
