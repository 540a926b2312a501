//! Fuzz targets for the DNS component: ownership markers, names and query packets.

use std::sync::LazyLock;

use hickory_proto::op::Message;
use serde_json::{Value, json};

use super::{decoded, lines};
use crate::{
    api::Adoption,
    dns::{
        model::{Inputs, Model},
        name::{self, Name},
        providers::registry::{
            external_dns,
            marker::{self, Marker},
        },
        records::{Type, Value as RecordValue},
        server::{
            Zones,
            answer::{self, Outcome, Transport},
        },
    },
    k8s::{key::ObjectKey, view},
};

/// A marker, and the place of one, mean the same when they are written again.
pub fn markers(input: &[u8]) {
    let [text, place, txt_prefix, txt_suffix, wildcard_replacement] = lines(input);
    for marker in [&text, &format!("heritage=moorline,v=1,{text}"), &format!("heritage=moorline,v=2,{text}")]
        .into_iter()
        .filter_map(|text| Marker::parse(text))
    {
        assert!(
            marker.texts().iter().all(|text| Marker::parse(text).is_some_and(|read| read.has_same_writer(&marker)))
        );
        let adoption = Adoption {
            owners: Vec::new(),
            txt_prefix: txt_prefix.clone(),
            txt_suffix: txt_suffix.clone(),
            wildcard_replacement: wildcard_replacement.clone(),
        };
        marker.types.iter().for_each(|type_| drop(external_dns::places(&adoption, &place, *type_, true)));
    }
    external_dns::owner(&text);
    if let Some(name) = marker::subject(&format!("_moorline{place}")) {
        assert_eq!(marker::subject(&marker::place(&name)), Some(name));
    }
}

/// The zone `test`, with one node, and a binding for each name and source.
fn zones(allowed: &[&str], bindings: &[(&str, Value)]) -> Zones {
    let built_in = json!({"allowTransfer": ["192.0.2.0/24"]});
    let spec = json!({"zones": ["test"], "namespaceSelector": {}, "allowedNames": allowed, "builtin": built_in});
    let provider = decoded(&json!({"metadata": {"name": "p"}, "spec": spec}));
    let binding = |(number, (name, source)): (usize, &(&str, Value))| {
        let key = ObjectKey::new("a", number.to_string());
        let metadata = json!({"namespace": "a", "name": number.to_string(), "uid": number.to_string()});
        (key, decoded(&json!({"metadata": metadata, "spec": {"names": [name], "source": source}})))
    };
    let node = view::Node { name: "n".into(), internal_ips: vec![[192, 0, 2, 1].into()], ..Default::default() };
    let mut model = Model::default();
    model.apply(Inputs {
        providers: [(ObjectKey::global("p"), provider)].into(),
        bindings: bindings.iter().enumerate().map(binding).collect(),
        nodes: [(ObjectKey::global("n"), Some(node.into()))].into(),
        ..Inputs::default()
    });
    Zones::build(&model, &[])
}

fn replies(zones: &Zones, packet: &[u8], transport: Transport) -> Vec<Vec<u8>> {
    let mut out = Vec::new();
    match answer::answer(Some(zones), packet, [192, 0, 2, 1].into(), transport, &mut out) {
        Outcome::Ignored => Vec::new(),
        Outcome::Answered(_) | Outcome::Incomplete(_) => vec![out],
        Outcome::Transfer(transfer) => transfer.messages(packet).collect(),
    }
}

/// A name has one spelling, and no template, pattern, target or alias makes a zone that cannot be read.
pub fn names(input: &[u8]) {
    const TRANSFER: &[u8] = b"\0\0\0\0\0\x01\0\0\0\0\0\0\x04test\0\0\xfc\0\x01";
    let [template, pattern, target] = lines(input);
    if let Ok(name) = Name::parse(&name::for_member(&template, "n")) {
        assert_eq!(Name::parse(&format!("{}.", name.to_uppercase())), Ok(name));
    }
    for type_ in Type::ALL {
        if let Ok(value) = RecordValue::parse(type_, &target) {
            assert_eq!(RecordValue::parse(type_, &value.to_string()), Ok(value));
        }
    }
    let bindings = [
        (&*format!("{template}.test"), json!({"nodes": {}})),
        ("a.test", json!({"targets": [target]})),
        ("b.test", json!({"alias": format!("node/{target}")})),
    ];
    for reply in replies(&zones(&[&pattern, "*.test"], &bindings), TRANSFER, Transport::Tcp) {
        Message::from_vec(&reply).unwrap();
    }
}

/// Every reply can be read by hickory, carries the query's ID and fits its transport.
pub fn dns_packets(input: &[u8]) {
    static ZONES: LazyLock<Zones> = LazyLock::new(|| {
        let many: Vec<_> = (0..100).map(|number| format!("2001:db8::{number}")).collect();
        let to = |target: &str| json!({"targets": [target]});
        let bindings = [
            ("a.test", to("192.0.2.1")),
            ("*.a.test", to("a.test")),
            ("b.test", to("c.test")),
            ("c.test", to("b.test")),
            ("d.test", json!({"targets": many})),
        ];
        zones(&["*.test", "*.a.test"], &bindings)
    });
    // The second is a question in the zone whatever the input is.
    let (label, rest) = input.split_at(input.first().map_or(0, |length| usize::from(*length) + 1).min(input.len()));
    let in_zone = [b"\0\0\0\0\0\x01\0\0\0\0\0", &[u8::from(rest.len() > 4)][..], label, b"\x04test\0", rest].concat();
    for packet in [input, &in_zone] {
        for (transport, limit) in [(Transport::Udp, 1232), (Transport::Tcp, 65_535)] {
            for reply in replies(&ZONES, packet, transport) {
                assert!(reply.len() <= limit && reply[..2] == packet[..2]);
                assert!(Message::from_vec(&reply).unwrap().message_type == hickory_proto::op::MessageType::Response);
                assert!(replies(&ZONES, &reply, transport).is_empty(), "a reply must get no reply");
            }
        }
    }
}
