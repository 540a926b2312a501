//! The fuzz target for other tools' annotations: those of flannel, kops and external-dns.

use serde_json::{Value, json};

use super::{decoded, lines};
use crate::{
    api::{AddressType, AnnotationStyle},
    dns::{
        name::Name,
        sources::{
            Rules,
            annotations::{EXTERNAL_DNS_PREFIXES, KOPS_PREFIX},
            parent::ParentKind,
        },
    },
    k8s::view,
    subnet::announcement::{self, Announcement},
    wellknown::flannel,
};

/// The input's first lines, and empty ones if it has too few.
fn lines<const N: usize>(input: &[u8]) -> [String; N] {
    let mut lines = input.splitn(N, |byte| *byte == b'\n');
    [(); N].map(|()| String::from_utf8_lossy(lines.next().unwrap_or_default()).into())
}

fn decoded<T: serde::de::DeserializeOwned>(object: &Value) -> Option<Arc<T>> {
    serde_json::from_str(&object.to_string()).ok()
}

fn pod() -> Object {
    let metadata = json!({"name": "a", "namespace": "b", "labels": {"a": "b", "n": "1"}});
    Object::new(&POD, json!({"metadata": metadata, "spec": {"nodeName": "a", "hostNetwork": true}})).unwrap()
}

/// A frame that is accepted reads the same when it is sent on, and no delta panics.
pub fn frames(input: &[u8]) {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());
    static BASE: LazyLock<Object> = LazyLock::new(pod);
    async fn read_back<M: prost::Message + Default + PartialEq>(mut bytes: &[u8], limit: usize) {
        if let Ok(message) = frame::receive::<M>(&mut bytes, limit).await {
            assert!(frame::receive::<M>(&mut &*frame::encode(&message), usize::MAX).await.unwrap() == message);
        }
    }
    // With a true length in front, most inputs get past the head.
    let with_length = [&(input.len().saturating_sub(1) as u32).to_be_bytes(), input].concat();
    RUNTIME.block_on(async {
        read_back::<Hello>(input, frame::MAX_HELLO_BYTES).await;
        read_back::<Hello>(&with_length, frame::MAX_HELLO_BYTES).await;
        read_back::<ToHub>(&with_length, frame::MAX_BYTES).await;
        read_back::<ToNode>(&with_length, frame::MAX_BYTES).await;
    });
    let from_delta = Delta { base: BASE.hash, zstd: input.into() }.apply(&BASE);
    for object in from_delta.into_iter().chain(Object::from_json([br#"{"metadata":{"#, input].concat())) {
        object.write(1, &mut Vec::new());
        let _ = (object.key(), object.labels());
    }
}

/// A selector that is given twice selects what it does once. The lines are labels, fields and a URI.
pub fn selectors(input: &[u8]) {
    static OBJECT: LazyLock<Object> = LazyLock::new(pod);
    static PODS: LazyLock<Resource> = LazyLock::new(|| Resource::built_in().find(|r| r.plural == "pods").unwrap());
    let [labels, fields, uri] = lines(input);
    let Ok(request) = http::Request::get(format!("/api/v1/pods{uri}")).body(()) else { return };
    let Ok(LocalRequest { mut query, uri, .. }) = LocalRequest::new(request.into_parts().0, Default::default()) else {
        return;
    };
    let Some(target) = Target::parse(uri.path()) else { return };
    let _ = (query.version(), target.id().key());
    let mut selects = |labels| {
        (query.labels, query.fields) = (labels, fields.clone());
        Filter::new(&PODS, &target, &query).ok().map(|filter| filter.matches(&Id::new(&POD, "b", "a"), &OBJECT))
    };
    let once = selects(labels.clone());
    if once.is_some() && !labels.trim().is_empty() {
        assert_eq!(selects(format!("{labels},{labels}")), once);
    }
}

/// A version that is put into a body is read from it again, and its token request stays as it was.
pub fn bodies(input: &[u8]) {
    for body in [input, &[b"k8s\0", input].concat(), &[br#"{"metadata":{"resourceVersion":"#, input].concat()] {
        let spec = body::token_spec(body);
        if body::expected_version(body).is_some() {
            let rewritten = body::with_expected_version(body, "42").unwrap();
            assert_eq!(body::expected_version(&rewritten).as_deref(), Some("42"));
            assert!(spec.is_none() || body::token_spec(&rewritten) == spec);
        }
    }
}

/// A marker, and the place of one, mean the same when they are written again.
pub fn markers(input: &[u8]) {
    let [text, place, txt_prefix, txt_suffix, wildcard_replacement] = lines(input);
    for marker in [&text, &format!("heritage=moorline,v=1,{text}")].into_iter().filter_map(|text| Marker::parse(text)) {
        assert_eq!(Marker::parse(&marker.to_string()), Some(marker.clone()));
        let adoption = Adoption {
            owners: Vec::new(),
            txt_prefix: txt_prefix.clone(),
            txt_suffix: txt_suffix.clone(),
            wildcard_replacement: wildcard_replacement.clone(),
        };
        marker.types.iter().for_each(|type_| drop(marker::external_dns_places(&adoption, &place, *type_, true)));
    }
    marker::external_dns_owner(&text);
    if let Some(name) = marker::subject(&format!("_moorline{place}")) {
        assert_eq!(marker::subject(&marker::place(&name)), Some(name));
    }
}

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
    let rules = Rules { styles: vec![AnnotationStyle::Kops, AnnotationStyle::ExternalDns], ..Rules::default() };
    for parent in ParentKind::ALL.into_iter().filter_map(|kind| kind.decode(&annotated).unwrap()) {
        for spec in
            rules.desired_bindings(&parent, AddressType::Internal).bindings.into_iter().filter_map(|(_, spec)| spec)
        {
            assert!(!spec.names.is_empty() && spec.names.iter().all(|name| Name::parse(name).is_ok()));
            assert!(i32::try_from(spec.ttl).is_ok());
        }
    }
}
