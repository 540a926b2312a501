use proptest::prelude::*;
use serde_json::{Value, json};

use super::{annotations::EXTERNAL_DNS_PREFIXES, *};
use crate::{
    api::DnsBindingSpec,
    dns::{
        name::Name,
        testing::{provider, seeded},
    },
};

/// In a key, `old/` and `new/` stand for the two prefixes of external-dns.
fn desired_for(type_: &str, annotations: &[(&str, &str)]) -> DesiredBindings {
    let annotations: serde_json::Map<_, _> = annotations
        .iter()
        .map(|(key, value)| {
            (key.replace("old/", EXTERNAL_DNS_PREFIXES[1]).replace("new/", EXTERNAL_DNS_PREFIXES[0]), json!(value))
        })
        .collect();
    let metadata = json!({"namespace": "shop", "name": "web", "annotations": annotations});
    let object = json!({"metadata": metadata, "spec": {"type": type_, "clusterIPs": ["10.96.0.9"]}});
    desired(&[], ParentKind::Service, &object)
}

/// With both styles on, and with a provider of each of these specs, which are named `p0`, `p1` and so on.
fn desired(specs: &[Value], kind: ParentKind, object: &Value) -> DesiredBindings {
    let config = |(number, spec): (usize, &Value)| {
        Arc::new(ProviderConfig::of(&provider(&format!("p{number}"), spec.clone()).1.unwrap()).unwrap())
    };
    let providers: Vec<_> = specs.iter().enumerate().map(config).collect();
    let rules = Rules::new(vec![AnnotationStyle::Kops, AnnotationStyle::ExternalDns], true, providers.iter());
    let Some(parent) = kind.decode(&object.to_string(), &rules.kept_metadata()).unwrap() else {
        return Default::default();
    };
    rules.desired_bindings(&parent, &Surroundings { node_addresses: AddressType::External, ..Default::default() })
}

/// Each binding as its provider, its names and the providers that it skips.
fn routing(desired: &DesiredBindings) -> Vec<String> {
    let line = |spec: &DnsBindingSpec| {
        let skipped: String = spec.skip_providers.iter().map(|provider| format!(" -{provider}")).collect();
        format!("{}: {}{skipped}", spec.provider.as_deref().unwrap_or("any"), spec.names.join(" "))
    };
    desired.bindings.iter().filter_map(|binding| binding.spec.as_ref()).map(line).collect()
}

#[test]
fn an_object_goes_to_every_provider_whose_zone_and_sources_match() {
    let ingress = json!({
        "metadata": {"namespace": "shop", "name": "web", "annotations": {"own.test/hostname": "x.a.test"}},
        "spec": {"ingressClassName": "public", "rules": [{"host": "w.a.test"}, {"host": "w.b.test"}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}},
    });
    let with = |sources: Value| json!({"zones": ["a.test"], "sources": sources});
    let other_namespace = json!({"zones": ["a.test"], "sources": {}, "namespaceSelector": {"matchLabels": {"a": "b"}}});
    for (providers, expected) in [
        (vec![with(Value::Null)], &["any: w.a.test w.b.test"][..]),
        (
            vec![with(json!({})), with(json!({"ingressClasses": ["Public "]}))],
            &["p0: w.a.test", "p1: w.a.test", "any: w.b.test"],
        ),
        (vec![with(json!({"ingressClasses": ["internal"]})), other_namespace], &["any: w.b.test"]),
        (vec![with(json!({"kinds": ["Service"]})), with(Value::Null)], &["any: w.a.test w.b.test -p0"]),
        (vec![with(json!({"kinds": ["Service"]})), json!({"zones": ["test"]})], &["any: w.b.test"]),
        (vec![with(json!({"annotationPrefix": "own.test"}))], &["p0: w.a.test x.a.test", "any: w.b.test"]),
    ] {
        assert_eq!(routing(&desired(&providers, ParentKind::Ingress, &ingress)), expected, "{providers:?}");
    }
}

#[test]
fn a_dns_endpoint_is_read_only_when_asked_and_never_our_own() {
    let endpoints = json!([
        {"dnsName": "A.test.", "recordType": "mx", "targets": ["10 mail.test"]},
        {"dnsName": "typo.test", "recordType": "A", "targets": ["10.0.0"]},
        {"dnsName": "weighted.test", "recordType": "A", "targets": ["10.0.0.1"], "setIdentifier": "east"},
        {"dnsName": "sip.test", "recordType": "NAPTR", "targets": ["x"]},
    ]);
    let mut object = json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": {"endpoints": endpoints}});
    let reading = |kinds: Value| [json!({"zones": ["test"], "sources": {"kinds": kinds}})];
    let read = desired(&reading(json!(["DNSEndpoint"])), ParentKind::DnsEndpoint, &object);
    assert_eq!((routing(&read), read.bindings.len(), read.warnings.len()), (vec!["p0: a.test".into()], 2, 3));
    assert!(desired(&reading(Value::Null), ParentKind::DnsEndpoint, &object).bindings.is_empty());
    object["metadata"]["labels"] = json!({crate::dns::endpoint::PROVIDER_LABEL: "1"});
    assert!(desired(&reading(json!(["DNSEndpoint"])), ParentKind::DnsEndpoint, &object).bindings.is_empty());
}

#[test]
fn annotations_mean_what_they_do_to_the_other_tools() {
    let (host, kops) = (("old/hostname", "a.test"), "dns.alpha.kubernetes.io/internal");
    let nodes = |type_| format!(r#"{{"service":{{"name":"web","addressType":"{type_}","excludeCordoned":true}}}}"#);
    let without_srv = nodes("External").replace("}}", r#","srvNames":"Omit"}}"#);
    for (annotations, expected, warnings) in [
        (vec![("old/hostname", "B.test., a.test")], format!("a.test b.test 300 {}", nodes("External")), 0),
        (vec![host, ("new/hostname", "n.test"), ("old/ttl", "1m")], format!("n.test 60 {}", nodes("External")), 0),
        (vec![host, ("new/access", "Private"), ("old/ttl", "x")], format!("a.test 300 {}", nodes("Internal")), 1),
        (vec![host, ("old/target", "LB.test.")], r#"a.test 300 {"targets":["lb.test"]}"#.into(), 0),
        (vec![("old/internal-hostname", "i.test,a..b")], format!("i.test 300 {without_srv}"), 1),
        (
            vec![host, ("old/set-identifier", "east"), ("new/alias", "true")],
            format!("a.test 300 {}", nodes("External")),
            2,
        ),
        (vec![(kops, "k.test")], r#"k.test 60 {"alias":"node/role=node/internal"}"#.into(), 0),
        (vec![host, ("old/target", "10.0.0.256")], "kept".into(), 1),
        (vec![host, ("old/access", "open")], "kept".into(), 1),
        (vec![host, ("old/controller", "other")], String::new(), 0),
    ] {
        let desired = desired_for("NodePort", &annotations);
        let text = |spec: &DnsBindingSpec| {
            format!("{} {} {}", spec.names.join(" "), spec.ttl, serde_json::to_string(&spec.source).unwrap())
        };
        let seen: String =
            desired.bindings.iter().map(|binding| binding.spec.as_ref().map_or("kept".into(), text)).collect();
        assert_eq!((seen, desired.warnings.len()), (expected, warnings), "{annotations:?}");
    }
    assert_eq!(desired_for("ClusterIP", &[(kops, "k.test")]).warnings.len(), 1);
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn a_consul_template_changes_only_at_its_placeholders(
        pieces in prop::collection::vec(prop::sample::select(
            &[("{service}", "web"), ("{namespace}", "shop"), ("{", "{"), ("-}", "-}"), ("é", "é"), ("service", "service")][..],
        ), 0..8),
    ) {
        let (template, expected): (String, String) = pieces.into_iter().unzip();
        let object = json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": {"type": "NodePort"}});
        let consul = json!({"zones": ["consul"], "consul": {"address": "consul", "syncServices": {"nameTemplate": template}}});
        prop_assert_eq!(routing(&desired(&[consul], ParentKind::Service, &object)), [format!("p0: {expected}.consul")]);
    }

    #[test]
    fn any_annotations_give_a_valid_binding(
        names in "([a-cé.*{} ,:/]|\\PC){0,20}",
        target in "([0-9a.:, ]|10\\.0\\.0\\.1,){0,9}",
        ttl in "-?[0-9]{0,12}[smh]?",
    ) {
        let desired = desired_for("NodePort", &[("old/hostname", &names), ("old/target", &target), ("old/ttl", &ttl)]);
        for spec in desired.bindings.into_iter().filter_map(|binding| binding.spec) {
            prop_assert!(!spec.names.is_empty() && spec.names.iter().all(|name| Name::parse(name).is_ok()));
            prop_assert!(i32::try_from(spec.ttl).is_ok());
            let targets = spec.source.targets.unwrap_or_default();
            prop_assert!(targets.len() < 2 || targets.iter().all(|text| text.parse::<std::net::IpAddr>().is_ok()));
        }
    }
}
