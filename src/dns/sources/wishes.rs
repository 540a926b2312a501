//! The bindings that one object asks for.

use std::{collections::BTreeSet, sync::Arc};

use super::parent::{EXTERNAL_DNS, KOPS, Parent, ParentKind, Shape};
use crate::{
    api,
    api::{AddressType, AnnotationStyle, DnsBindingSpec, DnsSource, ServiceSource, WhenNoneReady},
    dns::{name::Name, records::Value, views},
    k8s::selector::Selector,
};

const KOPS_TTL: u32 = 60;
const EXTERNAL_DNS_TTL: u32 = 300;
const CONSUL_TTL: u32 = 30;
const MAX_NAMES: usize = 256;
const MAX_TARGETS: usize = 2000;

/// What is turned on.
#[derive(Default, PartialEq)]
pub struct Rules {
    pub styles: Vec<AnnotationStyle>,
    pub syncs: Vec<ServiceSync>,
    /// The MoorlineConfig itself lists the styles. Falling back to the flags must not withdraw any name.
    pub is_explicit: bool,
}

#[derive(PartialEq)]
pub struct ServiceSync {
    pub provider: Arc<str>,
    pub selector: Selector,
    /// With the provider's zone.
    pub template: String,
}

#[derive(Debug, Default)]
pub struct Wishes {
    /// Each with a word for its role. `None` says to leave it as it is, so that a typo withdraws no name.
    pub bindings: Vec<(String, Option<DnsBindingSpec>)>,
    pub warnings: Vec<String>,
}

impl Rules {
    /// The roles whose bindings are left as they are.
    pub fn spared_roles(&self) -> impl Iterator<Item = &'static str> {
        let roles = [
            (AnnotationStyle::Kops, ["kops-internal", "kops-external"]),
            (AnnotationStyle::ExternalDns, ["hostname", "internal-hostname"]),
        ];
        roles
            .into_iter()
            .filter(|(style, _)| !self.is_explicit && !self.styles.contains(style))
            .flat_map(|(_, roles)| roles)
    }

    pub fn reads(&self, kind: ParentKind) -> bool {
        match kind {
            ParentKind::Service => !self.styles.is_empty() || !self.syncs.is_empty(),
            ParentKind::Ingress => self.styles.contains(&AnnotationStyle::ExternalDns),
            ParentKind::Pod | ParentKind::Node => self.styles.contains(&AnnotationStyle::Kops),
        }
    }

    /// `node_addresses` is which addresses a NodePort Service gets if it does not say.
    pub fn wishes(&self, parent: &Parent, node_addresses: AddressType) -> Wishes {
        let mut wishes = Wishes::default();
        if self.styles.contains(&AnnotationStyle::Kops) {
            ["internal", "external"].into_iter().for_each(|side| wishes.kops(parent, side));
        }
        if self.styles.contains(&AnnotationStyle::ExternalDns) {
            wishes.external_dns(parent, node_addresses);
        }
        self.syncs.iter().for_each(|sync| wishes.consul(parent, sync));
        wishes
    }
}

fn spec(names: Vec<String>, ttl: u32, source: DnsSource) -> DnsBindingSpec {
    DnsBindingSpec {
        names,
        provider: None,
        ttl,
        source,
        when_none_ready: WhenNoneReady::default(),
        max_addresses: 100,
        tags: Vec::new(),
        suspend: false,
        shared: true,
    }
}

fn service(parent: &Parent, address_type: AddressType) -> DnsSource {
    let service = ServiceSource { name: parent.key.name.to_string(), node_selector: None, address_type };
    DnsSource { service: Some(service), ..DnsSource::default() }
}

/// `None` while there is nothing to point at.
fn fixed(values: &[Value]) -> Option<DnsSource> {
    let targets = values.iter().take(MAX_TARGETS).map(ToString::to_string).collect();
    (!values.is_empty()).then(|| DnsSource { targets: Some(targets), ..DnsSource::default() })
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// The error is a warning.
type Sourced = Result<Option<DnsSource>, String>;

impl Wishes {
    fn add<'a>(&mut self, role: &str, written: impl Iterator<Item = &'a str>, ttl: u32, source: Sourced) {
        let (mut names, mut any_written) = (BTreeSet::new(), false);
        for text in written {
            any_written = true;
            match Name::parse(text) {
                Ok(name) => drop(names.insert(name.to_string())),
                Err(fault) => self.warnings.push(format!("{text:?} is not a DNS name: {fault}. Mend the annotation.")),
            }
        }
        let spec = match source {
            _ if !any_written => return,
            Ok(None) => return,
            Ok(Some(_)) if names.len() > MAX_NAMES => Err(format!("It has over {MAX_NAMES} names. Split it.")),
            Ok(Some(source)) => Ok((!names.is_empty()).then(|| spec(names.into_iter().collect(), ttl, source))),
            Err(warning) => Err(warning),
        };
        let spec = spec.map_err(|warning| self.warnings.push(warning)).ok().flatten();
        self.bindings.push((role.into(), spec));
    }

    fn kops(&mut self, parent: &Parent, side: &str) {
        let Some(names) = parent.annotations.get(&format!("{KOPS}{side}")) else { return };
        let alias = |whom: &str| DnsSource { alias: Some(format!("node/{whom}/{side}")), ..DnsSource::default() };
        let source = match &parent.shape {
            Shape::Node => Ok(Some(alias(&parent.key.name))),
            Shape::Pod { host_network: false, .. } => Err(format!("{KOPS}{side} needs hostNetwork: true.")),
            Shape::Pod { addresses, .. } if side == "internal" => Ok(fixed(addresses)),
            Shape::Pod { node, .. } => Ok(node.as_deref().map(alias)),
            Shape::Service { type_, .. } => match type_.as_str() {
                "LoadBalancer" => Ok(Some(service(parent, AddressType::Internal))),
                "NodePort" => Ok(Some(alias("role=node"))),
                _ => Err(format!("{KOPS}{side} needs a Service of type LoadBalancer or NodePort.")),
            },
            Shape::Ingress { .. } | Shape::Unread => return,
        };
        self.add(&format!("kops-{side}"), entries(names), KOPS_TTL, source);
    }

    fn external_dns(&mut self, parent: &Parent, node_addresses: AddressType) {
        let annotation = |key: &str| {
            let mut values = EXTERNAL_DNS.iter().filter_map(|prefix| parent.annotations.get(&format!("{prefix}{key}")));
            values.next().map(|value| value.trim()).filter(|value| !value.is_empty())
        };
        let names = |key| entries(annotation(key).unwrap_or_default());
        if annotation("controller").is_some_and(|controller| controller != "dns-controller") {
            return;
        }
        let ttl = annotation("ttl").and_then(|text| ttl(text).map_err(|warning| self.warnings.push(warning)).ok());
        let ttl = ttl.filter(|ttl| *ttl > 0).unwrap_or(EXTERNAL_DNS_TTL);
        let or_target = |source: Sourced| annotation("target").map_or(source, target);
        match &parent.shape {
            Shape::Service { cluster_ips, .. } => {
                let address_type = match annotation("access").map(str::to_ascii_lowercase).as_deref() {
                    None => Ok(node_addresses),
                    Some("public") => Ok(AddressType::External),
                    Some("private") => Ok(AddressType::Internal),
                    Some(other) => Err(format!("The access {other:?} is unknown. Write public or private.")),
                };
                let outer = address_type.map(|address_type| Some(service(parent, address_type)));
                self.add("hostname", names("hostname"), ttl, or_target(outer));
                let inner = fixed(cluster_ips).unwrap_or_else(|| service(parent, AddressType::Internal));
                self.add("internal-hostname", names("internal-hostname"), ttl, or_target(Ok(Some(inner))));
            }
            Shape::Ingress { hosts, balancers } => {
                let only = annotation("ingress-hostname-source").map(str::to_ascii_lowercase);
                let hosts = hosts.iter().map(String::as_str).filter(|_| only.as_deref() != Some("annotation-only"));
                let annotated = names("hostname").filter(|_| only.as_deref() != Some("defined-hosts-only"));
                self.add("hostname", hosts.chain(annotated), ttl, or_target(Ok(fixed(balancers))));
            }
            Shape::Pod { .. } | Shape::Node | Shape::Unread => {}
        }
    }

    fn consul(&mut self, parent: &Parent, sync: &ServiceSync) {
        let Shape::Service { type_, labels, .. } = &parent.shape else { return };
        if type_ == "NodePort" && sync.selector.matches(labels) {
            let name =
                sync.template.replace("{service}", &parent.key.name).replace("{namespace}", &parent.key.namespace);
            let plain = spec(vec![name], CONSUL_TTL, service(parent, AddressType::Internal));
            let provider = Some(sync.provider.to_string());
            let spec = DnsBindingSpec { provider, max_addresses: MAX_TARGETS as u32, shared: false, ..plain };
            self.bindings.push((sync.provider.to_string(), Some(spec)));
        }
    }
}

fn ttl(text: &str) -> Result<u32, String> {
    let duration = || Some(std::time::Duration::from(text.parse::<api::Duration>().ok()?).as_secs() as u32);
    let seconds = text.parse().ok().or_else(duration).filter(|seconds| i32::try_from(*seconds).is_ok());
    seconds.ok_or_else(|| format!("The ttl {text:?} is not understood, so {EXTERNAL_DNS_TTL} is used. Write 60 or 1m."))
}

fn target(list: &str) -> Sourced {
    for text in entries(list) {
        Value::target(text).map_err(|fault| format!("The target {text:?} is no address or host name: {fault}."))?;
    }
    Ok(fixed(&views::targets(entries(list).map(String::from))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::dns::testing::seeded;

    fn wishes(type_: &str, annotations: &[(&str, &str)]) -> Wishes {
        let annotations: serde_json::Map<_, _> = annotations
            .iter()
            .map(|(key, value)| (key.replace("old/", EXTERNAL_DNS[1]).replace("new/", EXTERNAL_DNS[0]), json!(value)))
            .collect();
        let metadata = json!({"namespace": "shop", "name": "web", "annotations": annotations});
        let object = json!({"metadata": metadata, "spec": {"type": type_, "clusterIPs": ["10.96.0.9"]}});
        let parent = ParentKind::Service.decode(&object.to_string()).unwrap().unwrap();
        let rules = Rules { styles: vec![AnnotationStyle::Kops, AnnotationStyle::ExternalDns], ..Rules::default() };
        rules.wishes(&parent, AddressType::External)
    }

    #[test]
    fn a_service_gets_what_its_annotations_mean_to_the_other_tools() {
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
            let wishes = wishes("NodePort", &annotations);
            let text = |spec: &DnsBindingSpec| {
                format!("{} {} {}", spec.names.join(" "), spec.ttl, serde_json::to_string(&spec.source).unwrap())
            };
            let seen: String =
                wishes.bindings.iter().map(|(_, spec)| spec.as_ref().map_or("kept".into(), text)).collect();
            assert_eq!((seen, wishes.warnings.len()), (expected, warnings), "{annotations:?}");
        }
        assert_eq!(wishes("ClusterIP", &[(kops, "k.test")]).warnings.len(), 1);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_consul_template_gets_the_services_names_and_nothing_else_changes(
            pieces in prop::collection::vec(prop::sample::select(
                &[("{service}", "web"), ("{namespace}", "shop"), ("{", "{"), ("-}", "-}"), ("é", "é"), ("service", "service")][..],
            ), 0..8),
        ) {
            let (template, expected): (String, String) = pieces.into_iter().unzip();
            let object = json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": {"type": "NodePort"}});
            let parent = ParentKind::Service.decode(&object.to_string()).unwrap().unwrap();
            let sync = ServiceSync { provider: "consul".into(), selector: Selector::new(None).unwrap(), template };
            let wishes = Rules { syncs: vec![sync], ..Rules::default() }.wishes(&parent, AddressType::Internal);
            let names: Vec<_> = wishes.bindings.into_iter().flat_map(|(_, spec)| spec.unwrap().names).collect();
            prop_assert_eq!(names, [expected]);
        }

        #[test]
        fn any_annotations_give_a_binding_that_the_schema_takes(
            names in "([a-cé.*{} ,:/]|\\PC){0,20}",
            target in "([0-9a.:, ]|10\\.0\\.0\\.1,){0,9}",
            ttl in "-?[0-9]{0,12}[smh]?",
        ) {
            let wishes = wishes("NodePort", &[("old/hostname", &names), ("old/target", &target), ("old/ttl", &ttl)]);
            for spec in wishes.bindings.into_iter().filter_map(|(_, spec)| spec) {
                prop_assert!(!spec.names.is_empty() && spec.names.iter().all(|name| Name::parse(name).is_ok()));
                prop_assert!(i32::try_from(spec.ttl).is_ok());
                let targets = spec.source.targets.unwrap_or_default();
                prop_assert!(targets.len() < 2 || targets.iter().all(|text| text.parse::<std::net::IpAddr>().is_ok()));
            }
        }
    }
}
