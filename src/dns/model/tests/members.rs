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
