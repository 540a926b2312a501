use std::sync::Arc;

use super::*;
use crate::dns::records::{Records, Value};

const OURS: &str = "_moorline.w.test TXT heritage=moorline,v=1,owner=us,provider=p,types=A";
const OURS_CNAME: &str = "_moorline.w.test TXT heritage=moorline,v=1,owner=us,provider=p,types=CNAME";

/// Returns the verb and what is then at the server, or the error's message.
fn plan(zone: &[&str], targets: &[&str]) -> Result<Option<(Verb, Vec<String>)>, String> {
    let mut zone_data = ZoneData::default();
    for line in zone {
        let [name, type_, text] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let value =
            Value::parse(text).map_or_else(|| RecordData::Txt([text.as_bytes().into()].into()), RecordData::Value);
        zone_data.add(name, Type::parse(type_).unwrap(), 300, value);
    }
    let adoption = Adoption { owners: vec!["old".into()], ..Adoption::default() };
    let (registry, name) = (Registry { own: Marker::new("us", "p"), adoption }, Name::parse("w.test").unwrap());
    let records = Arc::new(Records::new(300, targets.iter().filter_map(|text| Value::parse(text)).collect()));
    let wanted = DesiredRecords {
        records,
        holder: Default::default(),
        holder_uid: Default::default(),
        suspended: false,
        other_providers: vec!["busy".into()],
    };
    let planned = registry.plan(&name, &registry.held(&name, &zone_data), (!targets.is_empty()).then_some(&wanted));
    let lines =
        |held: NameRecords| held.describe().iter().map(|line| line.replace(" 300", "").replace('"', "")).collect();
    planned.map(|change| change.map(|(verb, new)| (verb, lines(new)))).map_err(|error| error.message)
}

#[test]
fn only_what_is_marked_is_changed() {
    let (a1, a2, spf) = ("w.test A 10.0.0.1", "w.test A 10.0.0.2", "w.test TXT v=spf1 -all");
    let aaaa = "w.test AAAA fd00::1";
    let [old, typed] =
        ["w.test", "a-w.test"].map(|at| format!("{at} TXT heritage=external-dns,external-dns/owner=old"));
    let (earlier, renamed) = (OURS.replace("=us", "=old"), OURS.replace("=p,", "=q,"));
    for (zone, targets, verb, after) in [
        (vec![spf], vec!["10.0.0.1"], Verb::Create, vec![spf, a1, OURS]),
        (vec![a2, aaaa, OURS], vec!["10.0.0.1"], Verb::Change, vec![aaaa, a1, OURS]),
        (vec![OURS], vec!["10.0.0.1"], Verb::Change, vec![a1, OURS]),
        (vec![a1, OURS], vec!["lb.test"], Verb::Change, vec!["w.test CNAME lb.test", OURS_CNAME]),
        (vec![a1, aaaa, spf, OURS], vec![], Verb::Delete, vec![aaaa, spf]),
        (vec![a2, spf, &old, &typed], vec!["10.0.0.1"], Verb::Adopt, vec![spf, a1, OURS]),
        (vec![a1, &earlier], vec!["10.0.0.1"], Verb::Adopt, vec![a1, OURS]),
        (vec![a1, &renamed], vec!["10.0.0.1"], Verb::Adopt, vec![a1, OURS]),
    ] {
        assert_eq!(plan(&zone, &targets), Ok(Some((verb, after.into_iter().map(String::from).collect()))), "{zone:?}");
    }
    assert_eq!(plan(&[OURS, a1], &["10.0.0.1"]), Ok(None));
    for unwanted in [vec![a1], vec![a1, &earlier], vec![a1, &renamed], vec![a1, &typed]] {
        assert_eq!(plan(&unwanted, &[]), Ok(None), "{unwanted:?}");
    }
}

#[test]
fn what_stands_in_the_way_is_named() {
    let a1 = "w.test A 10.0.0.1";
    for (zone, target, cause) in [
        (vec![a1], "10.0.0.1", "type A"),
        (vec![a1, &OURS.replace("=p,", "=busy,")], "10.0.0.1", "DnsProvider busy"),
        (vec!["w.test AAAA fd00::1"], "10.0.0.1", "type AAAA"),
        (vec!["w.test CNAME lb.test", OURS], "10.0.0.1", "type CNAME"),
        (vec![a1, OURS, "w.test TXT v=spf1 -all"], "lb.test", "type TXT"),
        (vec![a1, &OURS.replace("=us", "=west")], "10.0.0.1", "Moorline with the owner ID \"west\""),
        (vec![a1, &OURS.replace("v=1", "v=2")], "10.0.0.1", "cannot read"),
        (vec![a1, "a-w.test TXT heritage=external-dns,external-dns/owner=x"], "10.0.0.1", "external-dns"),
    ] {
        let outcome = plan(&zone, &[target]);
        assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{zone:?}: {outcome:?}");
    }
}
