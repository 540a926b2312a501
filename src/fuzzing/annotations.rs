//! The fuzz target for other tools' annotations: those of flannel, kops and external-dns.

use serde_json::{Value, json};

use super::{decoded, lines};
use crate::{
    api::AnnotationStyle,
    dns::{
        name::Name,
        sources::{
            Rules, Surroundings,
            annotations::{EXTERNAL_DNS_PREFIXES, KOPS_PREFIX},
            parent::ParentKind,
        },
    },
    k8s::view,
    subnet::announcement::{self, Announcement},
    wellknown::flannel,
};

/// flannel's annotations give a backend that fits the lease. kops' and external-dns's give usable names.
pub fn annotations(input: &[u8]) {
    let [first, second, third, fourth] = lines(input);
    let object = |annotations: Value| {
        let metadata = json!({"namespace": "a", "name": "b", "annotations": annotations});
        json!({"metadata": metadata, "spec": {"type": "NodePort", "hostNetwork": true}})
    };
    let node = decoded::<view::Node>(&object(json!({
        flannel::SUBNET_MANAGER: "true",
        flannel::BACKEND_TYPE: "vxlan",
        flannel::BACKEND_DATA: format!(r#"{{"VtepMAC":"02:aa:00:00:{first}"}}"#),
        flannel::BACKEND_V6_DATA: second,
        flannel::PUBLIC_IP: third,
        flannel::PUBLIC_IPV6: fourth,
    })));
    if let Some(backend) = Announcement::of(node.as_deref()).backend {
        assert!(!announcement::tunnels(Some(&backend)).is_empty());
        assert!([backend.data, backend.data_v6].iter().flatten().all(|data| data.len() <= 1024));
    }

    let key = |key| format!("{}{key}", EXTERNAL_DNS_PREFIXES[0]);
    let annotated = object(json!({
        format!("{KOPS_PREFIX}internal"): first,
        key("hostname"): first,
        key("target"): second,
        key("ttl"): third,
        key("access"): fourth,
    }))
    .to_string();
    let rules = Rules::new(vec![AnnotationStyle::Kops, AnnotationStyle::ExternalDns], true, [].iter());
    for parent in
        ParentKind::ALL.into_iter().filter_map(|kind| kind.decode(&annotated, &rules.kept_metadata()).unwrap())
    {
        for spec in rules
            .desired_bindings(&parent, &Surroundings::default())
            .bindings
            .into_iter()
            .filter_map(|binding| binding.spec)
        {
            assert!(!spec.names.is_empty() && spec.names.iter().all(|name| Name::parse(name).is_ok()));
            assert!(i32::try_from(spec.ttl).is_ok());
        }
    }
}
