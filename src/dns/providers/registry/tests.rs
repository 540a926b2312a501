use std::sync::Arc;

use super::*;
use crate::dns::{
    providers::{DesiredRecords, Verb},
    records::{Options, Records, Value},
};

const OURS: &str = "_moorline.w.test TXT heritage=moorline,v=1,owner=us,provider=p,types=A";
const OURS_CNAME: &str = "_moorline.w.test TXT heritage=moorline,v=1,owner=us,provider=p,types=CNAME";

type Outcome = Result<Option<(Verb, Vec<String>)>, String>;

fn registry(owner: &str) -> Registry {
    let adoption = Adoption { owners: vec!["old".into()], ..Adoption::default() };
    Registry {
        own: Marker::new(owner, "p"),
        adoption,
        zones: vec![Name::parse("test").unwrap()],
        ..Registry::default()
    }
}

fn zone_data(zone: &[impl AsRef<str>]) -> ZoneData {
    let mut zone_data = ZoneData::new(&[Name::parse("test").unwrap()]);
    for line in zone.iter().map(AsRef::as_ref) {
        let [name, type_, text] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let type_ = Type::parse(type_).unwrap();
        zone_data.add(name, type_, 300, RecordData::parse(type_, text));
    }
    zone_data
}

fn lines(held: &NameRecords) -> Vec<String> {
    held.describe().iter().map(|line| line.replace(" 300", "").replace('"', "")).collect()
}

/// Plans `w.test`. Each value is a target, or a type and a value. Returns the verb and what is then at the server, or
/// the error's message. A registry that has `share_with` gets a binding that is shared.
fn plan_with(registry: &Registry, zone: &[impl AsRef<str>], values: &[&str]) -> Outcome {
    let value = |text: &&str| match text.split_once(' ') {
        Some((type_, text)) => Value::parse(Type::parse(type_).unwrap(), text).unwrap(),
        None => Value::target(text).unwrap(),
    };
    let options = Arc::new(Options { shared_across_clusters: !registry.share_with.is_empty(), ..Options::default() });
    let desired = DesiredRecords {
        records: Arc::new(Records { options, ..Records::new(300, values.iter().map(value).collect()) }),
        holder: Default::default(),
        holder_uid: Default::default(),
        suspended: false,
        other_providers: vec!["busy".into()],
    };
    let name = Name::parse("w.test").unwrap();
    let wanted = (!values.is_empty()).then(|| Wanted::new(&name, &desired));
    let planned = registry.plan(&name, &registry.held(&name, &zone_data(zone)), wanted);
    planned.map(|change| change.map(|(verb, new)| (verb, lines(&new)))).map_err(|error| error.message)
}

fn plan(zone: &[&str], values: &[&str]) -> Outcome {
    plan_with(&registry("us"), zone, values)
}

/// Makes the planned change, after which there must be nothing more to do. Returns the records other than markers.
fn apply(registry: &Registry, zone: &mut Vec<String>, values: &[&str]) -> Vec<String> {
    if let Some((_, after)) = plan_with(registry, zone, values).unwrap() {
        *zone = after;
    }
    assert_eq!(plan_with(registry, zone, values), Ok(None));
    let mut records: Vec<_> = zone.iter().filter(|line| !line.contains("_moorline")).cloned().collect();
    records.sort();
    records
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
        (vec![a1, &OURS.replace("v=1", "v=3")], "10.0.0.1", "cannot read"),
        (vec!["w.test NS ns.example.net"], "10.0.0.1", "w.test is delegated"),
        (vec!["w.test CNAME lb.test"], "TXT x", "type CNAME"),
        (vec![a1], "NS ns.example.net", "type A"),
        (vec!["w.test MX 10 a.test"], "lb.test", "type MX"),
        (vec![a1, "a-w.test TXT heritage=external-dns,external-dns/owner=x"], "10.0.0.1", "external-dns"),
    ] {
        let outcome = plan(&zone, &[target]);
        assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{zone:?}: {outcome:?}");
    }
}

#[test]
fn only_our_own_values_leave_a_set() {
    let (us, theirs) = (registry("us"), ["w.test A 10.0.0.9", "w.test TXT v=spf1 -all"]);
    let mut zone = theirs.map(String::from).to_vec();
    assert_eq!(apply(&us, &mut zone, &["TXT one", "TXT v=spf1 -all"]), [theirs[0], "w.test TXT one", theirs[1]]);
    assert!(plan_with(&us, &zone, &["TXT one", "fd00::1"]).is_err(), "a TXT record gives no right to the addresses");
    assert_eq!(apply(&us, &mut zone, &["MX 10 a.test"]), [theirs[0], "w.test MX 10 a.test", theirs[1]]);
    apply(&us, &mut zone, &[]);
    assert_eq!(zone, theirs);
}

#[test]
fn adoption_takes_only_the_types_that_are_replaced() {
    let marked = |at| format!("{at} TXT heritage=external-dns,external-dns/owner=old");
    let mut zone = vec!["w.test A 10.0.0.9".into(), "w.test MX 20 b.test".into(), marked("w.test")];
    let after = apply(&registry("us"), &mut zone, &["MX 10 a.test"]);
    assert_eq!(after, ["w.test A 10.0.0.9", "w.test MX 10 a.test", "w.test MX 20 b.test", &marked("w.test")]);
    let after = apply(&registry("us"), &mut zone, &["10.0.0.1", "MX 10 a.test"]);
    assert_eq!(after, ["w.test A 10.0.0.1", "w.test MX 10 a.test", "w.test MX 20 b.test"]);
}

#[test]
fn a_shared_name_has_the_union_of_what_the_clusters_want() {
    let owners = ["east", "west", "north"];
    let clusters = owners.map(|owner| Registry { share_with: owners.map(String::from).into(), ..registry(owner) });
    let (mut zone, mut wanted, mut random) = (Vec::new(), [const { Vec::new() }; 3], fastrand::Rng::with_seed(53));
    for _ in 0..300 {
        let writer = random.usize(..3);
        wanted[writer] = ["10.0.0.1", "10.0.0.2", "10.0.0.3"].into_iter().filter(|_| random.bool()).collect();
        let union: std::collections::BTreeSet<_> = wanted.iter().flatten().map(|ip| format!("w.test A {ip}")).collect();
        assert_eq!(apply(&clusters[writer], &mut zone, &wanted[writer]), Vec::from_iter(union));
    }
}

#[test]
fn a_shared_txt_value_gives_no_right_to_a_strangers_addresses() {
    let (us, mut zone) =
        (Registry { share_with: vec!["west".into()], ..registry("us") }, vec!["w.test A 10.0.0.9".into()]);
    apply(&us, &mut zone, &["TXT one"]);
    assert!(plan_with(&us, &zone, &["TXT one", "10.0.0.1"]).is_err_and(|message| message.contains("type A")));
}

#[test]
fn an_earlier_owner_keeps_the_types_that_are_not_replaced() {
    for first in ["10.0.0.1", "MX 10 a.test"] {
        let mut zone = Vec::new();
        let all = apply(&registry("old"), &mut zone, &["10.0.0.1", "MX 10 a.test"]);
        assert_eq!(apply(&registry("us"), &mut zone, &[first]), all);
        assert_eq!(apply(&registry("us"), &mut zone, &["10.0.0.1", "MX 10 a.test"]), all);
        apply(&registry("us"), &mut zone, &[]);
        assert_eq!(zone, [""; 0]);
    }
}

#[test]
fn when_sharing_ends_an_unwanted_address_still_goes() {
    let sharing = |owner, other: &str| Registry { share_with: vec![other.into()], ..registry(owner) };
    let mut zone = Vec::new();
    apply(&sharing("east", "west"), &mut zone, &["10.0.0.1", "10.0.0.2"]);
    apply(&sharing("west", "east"), &mut zone, &["10.0.0.9"]);
    let wanted = ["10.0.0.1", "10.0.0.3"];
    let (verb, mut zone) = plan_with(&registry("east"), &zone, &wanted).unwrap().unwrap();
    assert!(verb == Verb::Withdraw && plan_with(&registry("east"), &zone, &wanted).is_err());
    zone.retain(|line| !line.contains("_moorline"));
    assert_eq!(zone, ["w.test A 10.0.0.1", "w.test A 10.0.0.9"]);
}

#[test]
fn a_marker_may_lie_outside_the_zones_but_within_the_hosted_zone() {
    let (zones, apex) = (vec![Name::parse("w.test").unwrap()], Name::parse("test").ok());
    let mut zone = vec!["w.test A 10.0.0.9".into(), "a-w.test TXT heritage=external-dns,external-dns/owner=old".into()];
    assert_eq!(apply(&Registry { zones, apex, ..registry("us") }, &mut zone, &["10.0.0.1"]), ["w.test A 10.0.0.1"]);
}

#[test]
fn only_whole_sets_are_handed_back() {
    let mut zone = vec!["w.test TXT v=spf1 -all".to_owned()];
    apply(&registry("us"), &mut zone, &["10.0.0.1", "TXT ours", "MX 10 a.test"]);
    apply(&Registry { hand_back_to: Some("old".into()), ..registry("us") }, &mut zone, &[]);
    let mut markers: Vec<_> = zone.iter().filter_map(|line| line.split_once(" TXT heritage=")).collect();
    markers.sort_unstable();
    assert_eq!(markers, ["a-w.test", "mx-w.test"].map(|place| (place, "external-dns,external-dns/owner=old")));
    assert_eq!(zone.len(), 6, "{zone:?}");
}

#[test]
fn a_change_in_stages_never_leaves_a_record_without_its_marker() {
    let name = Name::parse("w.test").unwrap();
    let states = [&[][..], &["w.test A 10.0.0.1", OURS], &["w.test CNAME lb.test", OURS_CNAME]];
    let states = states.map(|zone| registry("us").held(&name, &zone_data(zone)));
    for (old, new) in states.iter().flat_map(|old| states.iter().map(move |new| (old, new))) {
        let stages = stages(&name, old, new);
        // A stage is not atomic, so the records of either side must be covered by the markers of either side.
        for (from, to) in [old].into_iter().chain(&stages).zip(&stages) {
            let types: Vec<_> = from.at(&name).chain(to.at(&name)).map(|set| set.type_).collect();
            assert!(!(types.contains(&Type::A) && types.contains(&Type::Cname)));
            for markers in [from, to].map(|held| held.markers(&name).unwrap()) {
                assert!(types.iter().all(|type_| markers[0].types.contains(type_)), "{:?}", lines(to));
            }
        }
    }
}
