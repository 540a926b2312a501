use serde_json::{Value, json};

use super::*;
use crate::{
    edge::{
        node::overrides::PodState,
        object::{Object, READS},
    },
    k8s::kind::{ENDPOINT_SLICE, Kind, POD, SERVICE},
};

fn object(kind: &Kind, name: &str, mut value: Value) -> (Id, Option<Object>) {
    let labels = json!({"app": name, "tier": "web", "kubernetes.io/service-name": name});
    value["metadata"] = json!({"namespace": "shop", "name": name, "uid": name, "labels": labels});
    (Id::new(kind, "shop", name), Object::new(kind, value))
}

/// Each pod has a Service, and the even-numbered pods also have an EndpointSlice.
fn site(pods: usize, services: usize) -> Changes {
    let mut objects = Changes::new();
    for name in (0..services).map(|number| number.to_string()) {
        let spec = json!({"selector": {"app": name, "tier": "web"}, "ipFamilies": ["IPv4"]});
        objects.extend([object(&SERVICE, &name, json!({"spec": spec}))]);
    }
    for name in (0..pods).map(|number| number.to_string()) {
        objects.extend([object(&POD, &name, json!({"spec": {"nodeName": "n"}}))]);
    }
    for name in (0..pods).step_by(2).map(|number| number.to_string()) {
        let endpoint = json!({"addresses": ["10.9.9.9"], "nodeName": "n", "targetRef": {"name": name}});
        objects.extend([object(&ENDPOINT_SLICE, &name, json!({"addressType": "IPv4", "endpoints": [endpoint]}))]);
    }
    objects
}

fn report(store: &Store, pod: usize, host: u8) {
    let addresses = if host == 0 { Vec::new() } else { vec![[10, 0, 0, host].into()] };
    let status = Some(json!({"phase": "Running", "podIP": host}));
    let local = PodOverride {
        uid: pod.to_string(),
        state: PodState { addresses, ready: true },
        reported: true,
        status,
        delivered: false,
    };
    store.override_pod(&Id::new(&POD, "shop", &pod.to_string()), |_| Some(local));
}

fn open(scratch: &tempfile::TempDir) -> Store {
    Store::open(
        &StateDir::open(scratch.path()).unwrap(),
        "n",
        "first boot",
        Circumstances::default(),
        &Metrics::default(),
    )
    .unwrap()
}

#[test]
fn a_pod_status_costs_the_same_on_any_size_of_site() {
    let cost = |pods, services| {
        let scratch = tempfile::tempdir().unwrap();
        let store = open(&scratch);
        store.commit(&site(pods, services)).unwrap();
        (0..pods).for_each(|pod| report(&store, pod, 1));
        let before = (READS.get(), store.note(Note::Overrides));
        (0..2).for_each(|pod| report(&store, pod, 2));
        assert_eq!(store.note(Note::Overrides), before.1, "the other pods' statuses are not written again");
        READS.get() - before.0
    };
    assert_eq!(cost(110, 2000), cost(2, 2));
}

#[test]
fn incremental_overrides_match_those_after_a_restart() {
    let served = |store: &Store| -> Vec<(Id, u64)> {
        let view = store.view();
        let all = [&*POD, &*ENDPOINT_SLICE].into_iter().flat_map(|kind| view.within(kind, None));
        all.map(|(id, served)| (id.clone(), served.object.hash)).collect()
    };
    let (scratch, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let mut store = open(&scratch);
    store.commit(&site(6, 6)).unwrap();
    for _ in 0..10 {
        (0..5).for_each(|_| report(&store, random.usize(..6), random.u8(..3)));
        let before = served(&store);
        drop(store);
        store = open(&scratch);
        assert_eq!(served(&store), before);
    }
    assert!(served(&store).len() > 9, "some pod has a local slice");
}
