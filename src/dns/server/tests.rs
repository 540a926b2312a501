//! The replies are decoded with hickory, which shares no code with `wire`.

use std::sync::LazyLock;

use hickory_proto::{
    op::{Edns, Message, OpCode, Query, ResponseCode},
    rr::{self, DNSClass, RData},
};
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::dns::{
    model::{Inputs, Model},
    testing::{binding, provider, seeded},
};

static ZONES: LazyLock<Zones> = LazyLock::new(|| {
    let many = |count: u16| (0..count).map(|n| format!("10.1.{}.{}", n / 256, n % 256)).collect::<Vec<_>>();
    let names = [
        ("web.a.b.test", vec!["192.0.2.1".to_owned(), "2001:db8::1".into()]),
        ("*.wild.test", vec!["192.0.2.2".into()]),
        ("x.deep.wild.test", vec!["192.0.2.3".into()]),
        ("alias.test", vec!["web.a.b.test".into()]),
        ("away.test", vec!["example.com".into()]),
        ("dangling.test", vec!["nothing.test".into()]),
        ("ping.test", vec!["pong.test".into()]),
        ("pong.test", vec!["ping.test".into()]),
        ("fifty.test", many(50)),
        ("huge.test", many(2000)),
    ];
    let spec = |name, targets| json!({"names": [name], "source": {"targets": targets}, "maxAddresses": 2000});
    let mut model = Model::default();
    model.apply(Inputs {
        providers: [provider("p", json!({"zones": ["test"], "builtin": {"allowTransfer": ["192.0.2.0/24"]}}))].into(),
        bindings: names.into_iter().map(|(name, targets)| binding(name, spec(name, targets))).collect(),
        ..Inputs::default()
    });
    Zones::build(&model, &[])
});

fn question(name: &str, type_: &str) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(rr::Name::from_ascii(format!("{name}.")).unwrap(), type_.parse().unwrap()));
    message
}

fn ask(zones: Option<&Zones>, message: &Message, client: [u8; 4], transport: Transport) -> Vec<Message> {
    let (packet, mut out) = (message.to_vec().unwrap(), Vec::new());
    let packets = match answer::answer(zones, &packet, client.into(), transport, &mut out) {
        Outcome::Ignored => vec![],
        Outcome::Answered(_) | Outcome::Incomplete(_) => vec![out],
        Outcome::Transfer(transfer) => transfer.messages(&packet).collect(),
    };
    packets.iter().map(|packet| Message::from_vec(packet).unwrap()).collect()
}

fn udp(message: &Message) -> Message {
    ask(Some(&ZONES), message, [10, 0, 0, 1], Transport::Udp).remove(0)
}

#[test]
fn each_question_gets_its_answer_or_the_right_denial() {
    use ResponseCode::{NXDomain, NoError, Refused};
    for (name, type_, code, values, denied) in [
        ("WEB.a.B.test", "A", NoError, "192.0.2.1", false),
        ("web.a.b.test", "AAAA", NoError, "2001:db8::1", false),
        ("web.a.b.test", "ANY", NoError, "192.0.2.1", false),
        ("web.a.b.test", "MX", NoError, "", true),
        ("a.b.test", "A", NoError, "", true),
        ("b.test", "A", NoError, "", true),
        ("c.b.test", "A", NXDomain, "", true),
        ("web\\.a.b.test", "A", NXDomain, "", true),
        ("test", "A", NoError, "", true),
        ("test", "NS", NoError, "ns.test.", false),
        ("test", "SOA", NoError, "ns.test. hostmaster.test. 1 60 15 604800 5", false),
        ("any.thing.wild.test", "A", NoError, "192.0.2.2", false),
        ("any.wild.test", "AAAA", NoError, "", true),
        ("wild.test", "A", NoError, "", true),
        ("deep.wild.test", "A", NoError, "", true),
        ("y.deep.wild.test", "A", NXDomain, "", true),
        ("alias.test", "A", NoError, "web.a.b.test. 192.0.2.1", false),
        ("alias.test", "CNAME", NoError, "web.a.b.test.", false),
        ("away.test", "A", NoError, "example.com.", false),
        ("dangling.test", "A", NXDomain, "nothing.test.", true),
        ("ping.test", "A", NoError, "pong.test. ping.test.", false),
        ("example.com", "A", Refused, "", false),
        ("test", "AXFR", Refused, "", false),
    ] {
        let asked = question(name, type_);
        let answer = udp(&asked);
        let seen: Vec<_> = answer.answers.iter().map(|record| record.data.to_string()).collect();
        let has_soa = matches!(&answer.authorities[..], [record] if matches!(record.data, RData::SOA(_)));
        assert_eq!((answer.response_code, &*seen.join(" "), has_soa), (code, values, denied), "{name} {type_}");
        assert_eq!((answer.id, answer.authoritative, answer.recursion_available), (asked.id, code != Refused, false));
        assert!(answer.queries[0].name.eq_case(&asked.queries[0].name));
    }
}

#[test]
fn an_answer_is_truncated_at_the_size_that_the_client_can_take() {
    for (name, payload, count) in
        [("fifty.test", None, 0), ("fifty.test", Some(1232), 50), ("huge.test", Some(65_000), 0)]
    {
        let mut message = question(name, "A");
        message.edns = payload.map(|payload| Edns::new().set_max_payload(payload).clone());
        let answer = udp(&message);
        assert_eq!(
            (answer.answers.len(), answer.truncation, answer.edns.is_some()),
            (count, count == 0, payload.is_some())
        );
    }
    assert_eq!(ask(Some(&ZONES), &question("huge.test", "A"), [10, 0, 0, 1], Transport::Tcp)[0].answers.len(), 2000);
}

#[test]
fn the_largest_answer_fits_into_one_message() {
    let (name, mut model) = ("ingress.production.example.test", Model::default());
    let targets: Vec<_> = (0..2000).map(|n| format!("2001:db8::{n}")).collect();
    model.apply(Inputs {
        providers: [provider("p", json!({"zones": ["test"], "builtin": {}}))].into(),
        bindings: [binding("b", json!({"names": [name], "source": {"targets": targets}, "maxAddresses": 2000}))].into(),
        ..Inputs::default()
    });
    let answer =
        ask(Some(&Zones::build(&model, &[])), &question(name, "AAAA"), [10, 0, 0, 1], Transport::Tcp).remove(0);
    assert_eq!((answer.answers.len(), answer.truncation), (2000, false));
    let encoded_by_hickory = Message::from_vec(&answer.to_vec().unwrap()).unwrap();
    assert!(encoded_by_hickory.truncation, "hickory can now encode this answer, so it could replace `wire`");
}

#[test]
fn anything_but_a_plain_query_is_rejected() {
    let code = |edit: fn(&mut Message)| {
        let mut message = question("alias.test", "A");
        edit(&mut message);
        ask(Some(&ZONES), &message, [10, 0, 0, 1], Transport::Udp).first().map(|answer| u16::from(answer.response_code))
    };
    assert_eq!(code(|message| message.edns = Some(Edns::new().set_version(1).clone())), Some(Rcode::BadVers as u16));
    assert_eq!(code(|message| message.metadata.op_code = OpCode::Update), Some(Rcode::NotImp as u16));
    assert_eq!(code(|message| message.queries[0].query_class = DNSClass::CH), Some(Rcode::Refused as u16));
    assert_eq!(code(|message| message.queries.clear()), Some(Rcode::FormErr as u16));
    assert_eq!(code(|message| *message = message.clone().into_response()), None);
}

#[test]
fn a_malformed_message_gets_the_reply_that_the_standards_ask_for() {
    let mut bare = Message::query();
    bare.metadata.op_code = OpCode::Unknown(15);
    assert_eq!(udp(&bare).response_code, ResponseCode::NotImp);
    let mut twice = question("alias.test", "A");
    twice.set_edns(Edns::new()).add_query(Query::new());
    assert_eq!((udp(&twice).response_code, udp(&twice).edns.is_some()), (ResponseCode::FormErr, true));
}

/// `test` with the child zone `a.b.test`, and a delegation of `lab.test` to other servers.
fn nested_zones() -> Zones {
    let builtin = json!({"allowTransfer": ["192.0.2.0/24"]});
    let spec = json!({"zones": ["test", "a.b.test"], "allowedTypes": ["NS"], "builtin": builtin});
    let lab = json!({"names": ["lab.test"], "source": {"records": [{"type": "NS", "values": ["ns.example.net"]}]}});
    let mut model = Model::default();
    model.apply(Inputs {
        providers: [provider("p", spec)].into(),
        bindings: [binding("lab", lab)].into(),
        ..Inputs::default()
    });
    Zones::build(&model, &[crate::dns::records::Value::Address([192, 0, 2, 53].into())])
}

#[test]
fn a_zone_knows_of_the_zones_below_it() {
    let zones = nested_zones();
    let ask = |name, type_| ask(Some(&zones), &question(name, type_), [192, 0, 2, 9], Transport::Tcp).remove(0);
    let lines = |records: &[rr::Record]| {
        records.iter().map(|record| format!("{} {}", record.name, record.data)).collect::<Vec<_>>()
    };
    assert_eq!(ask("b.test", "A").response_code, ResponseCode::NoError);
    let transfer = lines(&ask("test", "AXFR").answers);
    assert!(
        ["a.b.test. ns.a.b.test.", "ns.a.b.test. 192.0.2.53"].iter().all(|line| transfer.contains(&(*line).into())),
        "{transfer:?}"
    );
    assert_eq!(lines(&ask("test", "NS").additionals), ["ns.test. 192.0.2.53"]);

    let referral = ask("x.lab.test", "A");
    assert_eq!(
        (referral.authoritative, lines(&referral.authorities)),
        (false, vec!["lab.test. ns.example.net.".into()])
    );
    assert!(ask("lab.test", "DS").authoritative);
}

#[test]
fn queries_get_servfail_until_the_caches_have_synced() {
    let answer = ask(None, &question("alias.test", "A"), [10, 0, 0, 1], Transport::Udp).remove(0);
    assert_eq!(answer.response_code, ResponseCode::ServFail);
}

#[test]
fn a_transfer_holds_every_record_between_two_soas() {
    let messages = ask(Some(&ZONES), &question("test", "AXFR"), [192, 0, 2, 9], Transport::Tcp);
    let records: Vec<_> = messages.iter().flat_map(|message| &message.answers).collect();
    assert_eq!((messages.len() > 1, records.len()), (true, 2 + 1 + 9 + 50 + 2000));
    assert_eq!(records.first(), records.last());
    // No leader has given these records a serial, so the transfer must not claim serial 1.
    assert!(matches!(&records[0].data, RData::SOA(soa) if soa.serial == 0));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..seeded() })]
    #[test]
    fn a_damaged_query_gets_a_readable_answer_or_none(
        damage in prop::collection::vec((0..45_usize, any::<u8>()), 0..4),
        length in 0..90_usize,
    ) {
        let mut message = question("x.y.wild.test", "A");
        message.set_edns(Edns::new());
        let (mut packet, mut out) = (message.to_vec().unwrap(), Vec::new());
        packet.resize(45, 0);
        damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
        packet.truncate(length);
        if let Outcome::Answered(_) = answer::answer(Some(&ZONES), &packet, [10, 0, 0, 1].into(), Transport::Udp, &mut out) {
            prop_assert!(Message::from_vec(&out).is_ok());
        }
    }
}
