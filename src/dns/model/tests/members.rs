//! Which nodes and endpoints are published, and the names that they get.

use super::*;

#[test]
fn each_ready_member_of_a_headless_service_gets_a_name() {
    let slice = |endpoints: Json| {
        let labels = json!({"kubernetes.io/service-name": "db", "service.kubernetes.io/headless": ""});
        [(ObjectKey::new("shop", "db-1"), Some(view(&json!({"metadata": {"labels": labels}, "endpoints": endpoints}))))]
            .into()
    };
    let spec =
        json!({"names": ["{pod}.p.test", "{HOSTNAME}.h.test", "{node}.test"], "source": {"service": {"name": "db"}}});
    let mut model = model(Inputs {
        services: [(ObjectKey::new("shop", "db"), Some(view(&json!({"spec": {"clusterIP": "None"}}))))].into(),
        slices: slice(json!([
            {"addresses": ["10.9.0.1"], "hostname": "db-0", "targetRef": {"name": "other"}},
            {"addresses": ["10.9.0.2"], "targetRef": {"name": "db-x7k2p"}},
            {"addresses": ["10.9.0.3"], "hostname": "db-2", "conditions": {"ready": false}},
        ])),
        ..with_bindings([binding("db", spec)])
    });
    assert_eq!(records(&model), ["db-0.h.test 10.9.0.1", "db-0.p.test 10.9.0.1", "db-x7k2p.p.test 10.9.0.2"]);
    assert_eq!(reasons(&model), [DnsReason::InvalidName], "{{node}} needs nodes");
    model
        .apply(Inputs { slices: slice(json!([{"addresses": ["10.9.0.7"], "hostname": "db-0"}])), ..Inputs::default() });
    assert_eq!(records(&model), ["db-0.h.test 10.9.0.7", "db-0.p.test 10.9.0.7"]);
}

#[test]
fn addresses_that_no_client_can_use_are_left_out() {
    let spec = json!({"names": ["n.test"], "source": {"nodes": {"addressType": "ExternalThenInternal"}}});
    let addresses = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    let odd = edited(node(1, true, "a"), |node| {
        node.external_ips = addresses(&["169.254.1.1"]);
        node.internal_ips = addresses(&["fe80::1", "127.0.0.1", "0.0.0.0", "10.0.0.1"]);
    });
    assert_eq!(
        records(&model(Inputs { nodes: [odd].into(), ..with_bindings([binding("n", spec)]) })),
        ["n.test 10.0.0.1"]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_changed_slice_gives_the_records_that_a_new_model_would(
        changes in prop::collection::vec((0..3, prop::collection::vec((0..6, 1..5, any::<bool>()), 0..5)), 1..8),
    ) {
        let slice = |(number, endpoints): &(i32, Vec<(i32, i32, bool)>)| {
            let endpoint = |(pod, host, ready): &(i32, i32, bool)| {
                json!({"addresses": [format!("10.9.0.{host}")], "hostname": format!("db-{pod}"), "conditions": {"ready": ready}})
            };
            let metadata = json!({"labels": {"kubernetes.io/service-name": "db"}});
            let slice = json!({"metadata": metadata, "endpoints": endpoints.iter().map(endpoint).collect::<Json>()});
            (ObjectKey::new("shop", format!("db-{number}")), Some(view(&slice)))
        };
        let after = |changes: &[_]| {
            let spec = json!({"names": ["{pod}.p.test", "all.test"], "source": {"service": {"name": "db"}}});
            model(Inputs {
                services: [(ObjectKey::new("shop", "db"), Some(view(&json!({"spec": {"clusterIP": "None"}}))))].into(),
                slices: changes.iter().map(slice).collect(),
                ..with_bindings([binding("db", spec)])
            })
        };
        let mut updated = after(&[]);
        for (done, change) in changes.iter().enumerate() {
            updated.apply(Inputs { slices: [slice(change)].into(), ..Inputs::default() });
            prop_assert_eq!(records(&updated), records(&after(&changes[..=done])));
        }
    }
}
