use proptest::prelude::*;
use serde_json::json;

use super::{annotations::EXTERNAL_DNS_PREFIXES, *};
use crate::{
    api::DnsBindingSpec,
    dns::{name::Name, testing::seeded},
    k8s::selector::Selector,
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
    let parent = ParentKind::Service.decode(&object.to_string()).unwrap().unwrap();
    let rules = Rules { styles: vec![AnnotationStyle::Kops, AnnotationStyle::ExternalDns], ..Rules::default() };
    rules.desired_bindings(&parent, AddressType::External)
}

#[test]
fn annotations_mean_what_they_do_to_the_other_tools() {
    let (host, kops) = (("old/hostname", "a.test"), "dns.alpha.kubernetes.io/internal");
    let nodes = |type_| format!(r#"{{"service":{{"name":"web","addressType":"{type_}"}}}}"#);
    for (annotations, expected, warnings) in [
        (vec![("old/hostname", "B.test., a.test")], format!("a.test b.test 300 {}", nodes("External")), 0),
        (vec![host, ("new/hostname", "n.test"), ("old/ttl", "1m")], format!("n.test 60 {}", nodes("External")), 0),
        (vec![host, ("new/access", "Private"), ("old/ttl", "x")], format!("a.test 300 {}", nodes("Internal")), 1),
        (vec![host, ("old/target", "LB.test.")], r#"a.test 300 {"targets":["lb.test"]}"#.into(), 0),
        (vec![("old/internal-hostname", "i.test,a..b")], r#"i.test 300 {"targets":["10.96.0.9"]}"#.into(), 1),
        (vec![(kops, "k.test")], r#"k.test 60 {"alias":"node/role=node/internal"}"#.into(), 0),
        (vec![host, ("old/target", "10.0.0.256")], "kept".into(), 1),
        (vec![host, ("old/access", "open")], "kept".into(), 1),
        (vec![host, ("old/controller", "other")], String::new(), 0),
    ] {
        let desired = desired_for("NodePort", &annotations);
        let text = |spec: &DnsBindingSpec| {
            format!("{} {} {}", spec.names.join(" "), spec.ttl, serde_json::to_string(&spec.source).unwrap())
        };
        let seen: String = desired.bindings.iter().map(|(_, spec)| spec.as_ref().map_or("kept".into(), text)).collect();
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
        let parent = ParentKind::Service.decode(&object.to_string()).unwrap().unwrap();
        let sync = ServiceSync { provider: "consul".into(), selector: Selector::new(None).unwrap(), template };
        let desired = Rules { syncs: vec![sync], ..Rules::default() }.desired_bindings(&parent, AddressType::Internal);
        let names: Vec<_> = desired.bindings.into_iter().flat_map(|(_, spec)| spec.unwrap().names).collect();
        prop_assert_eq!(names, [expected]);
    }

    #[test]
    fn any_annotations_give_a_valid_binding(
        names in "([a-cé.*{} ,:/]|\\PC){0,20}",
        target in "([0-9a.:, ]|10\\.0\\.0\\.1,){0,9}",
        ttl in "-?[0-9]{0,12}[smh]?",
    ) {
        let desired = desired_for("NodePort", &[("old/hostname", &names), ("old/target", &target), ("old/ttl", &ttl)]);
        for spec in desired.bindings.into_iter().filter_map(|(_, spec)| spec) {
            prop_assert!(!spec.names.is_empty() && spec.names.iter().all(|name| Name::parse(name).is_ok()));
            prop_assert!(i32::try_from(spec.ttl).is_ok());
            let targets = spec.source.targets.unwrap_or_default();
            prop_assert!(targets.len() < 2 || targets.iter().all(|text| text.parse::<std::net::IpAddr>().is_ok()));
        }
    }
}
