//! Decides whether the copy has every object that the API server would return for a read.

use serde_json::Value;

use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        node::{api::select::Filter, store::view::View},
        object::{Id, Object},
        pod_access::{COVERAGE, Coverage},
        resource::{CSI_DRIVER, RUNTIME_CLASS, Resource},
        site::is_site_local,
    },
    k8s::{
        kind::{ENDPOINT_SLICE, NAMESPACE, POD, SERVICE, SERVICE_CIDR},
        selector::Selector,
    },
};

pub fn is_whole(view: &View, node: &str, resource: &Resource, filter: &Filter) -> bool {
    let kind = resource.kind();
    let namespace = filter.namespace.as_deref();
    let named = filter.required_name().filter(|_| namespace.is_some() || !resource.namespaced);
    let named = named.and_then(|name| view.get(&Id::new(&kind, namespace.unwrap_or_default(), name)));
    if named.is_some_and(|served| is_object_whole(view, node, resource, namespace, &served.object)) {
        return true;
    }

    let is_read = |resource_of: &str, namespace_of: &str| {
        resource_of == resource.name() && namespace.is_none_or(|namespace| namespace == namespace_of)
    };
    let has_gap = view.incomplete.iter().filter_map(|gap| gap.rsplit_once('/')).any(|(of, within)| is_read(of, within));
    if has_gap || view.damaged.iter().any(|id| is_read(id.resource(), id.namespace())) {
        return false;
    }
    if [&SERVICE_CIDR, &CSI_DRIVER, &RUNTIME_CLASS].contains(&&kind)
        || (kind == *POD && filter.required_field("spec.nodeName") == Some(node))
    {
        return true;
    }
    view.within(&COVERAGE, None).any(|(_, coverage)| covers(view, &coverage.object.read(), resource, namespace))
}

/// Other nodes' pods are trimmed, and a slice of a site-local Service has only some of its endpoints.
fn is_object_whole(view: &View, node: &str, resource: &Resource, namespace: Option<&str>, object: &Object) -> bool {
    if resource.kind() == *POD {
        return object.read::<Value>()["spec"]["nodeName"] == node;
    }
    let service = object.labels().get(SERVICE_NAME_LABEL).filter(|_| resource.kind() == *ENDPOINT_SLICE).cloned();
    let service = service.and_then(|name| view.get(&Id::new(&SERVICE, namespace?, &name)));
    service.is_none_or(|service| !is_site_local(&service.object.read()))
}

fn covers(view: &View, coverage: &Coverage, resource: &Resource, namespace: Option<&str>) -> bool {
    let mut of_kind = coverage.extra.iter().filter(|extra| extra.resource == resource.name());
    if of_kind.any(|extra| extra.namespace.is_none() || extra.namespace.as_deref() == namespace) {
        return true;
    }
    let Ok(selector) = Selector::new(coverage.namespace_selector.as_ref()) else { return false };
    let selected = namespace.and_then(|name| view.get(&Id::new(&NAMESPACE, "", name)));
    let has_namespace =
        selector == Selector::default() || selected.is_some_and(|served| selector.matches(&served.object.labels()));
    let has_services = has_namespace && coverage.has_all_services;
    match resource.kind() {
        kind if kind == *NAMESPACE => has_namespace,
        kind if kind == *SERVICE => has_services,
        kind if kind == *ENDPOINT_SLICE => {
            has_services && !view.within(&SERVICE, namespace).any(|(_, service)| is_site_local(&service.object.read()))
        }
        _ => false,
    }
}
