use serde_json::json;

use super::*;
use crate::dns::testing::{CLOCK, Leader, binding, edited, external_provider, pointing};

const NOTHING: [&str; 0] = [];

fn point(leader: &mut Leader, name: &str, target: &str) {
    leader.set_binding(binding("web", pointing(&[name], target)));
}

/// The binding shop/web has had `a.example.com` accepted by `corp`.
fn published() -> Leader {
    let mut leader = Leader::new();
    point(&mut leader, "a.example.com", "192.0.2.1");
    assert_eq!(leader.send("corp", Ok(())), ["set a.example.com"]);
    leader
}

fn status(leader: &Leader) -> SyncStatus {
    leader.tracker.sync_status(&RecordKey { provider: "corp".into(), name: Name::parse("a.example.com").unwrap() })
}

fn pending_removals(leader: &Leader) -> Vec<&str> {
    leader.tracker.pending_removals(&ObjectKey::new("shop", "web")).map(|key| &*key.name).collect()
}

#[test]
fn a_change_is_pending_until_it_is_accepted() {
    let mut leader = published();
    point(&mut leader, "a.example.com", "192.0.2.2");
    assert_eq!(status(&leader), SyncStatus::Pending);
    leader.send("corp", Ok(()));
    assert_eq!(status(&leader), SyncStatus::Synced);
    assert_eq!(leader.send("corp", Ok(())), NOTHING);
}

#[test]
fn a_result_does_not_count_for_a_newer_change() {
    let mut leader = Leader::new();
    point(&mut leader, "a.example.com", "192.0.2.1");
    let tasks = leader.begin_round("corp");
    point(&mut leader, "a.example.com", "192.0.2.2");
    leader.end_round("corp", &tasks, Ok(()));
    assert_eq!(status(&leader), SyncStatus::Pending);
    assert_eq!(leader.send("corp", Ok(())), ["set a.example.com"]);
}

#[test]
fn a_rejected_name_waits_for_a_retry() {
    let (mut leader, error) = (Leader::new(), ProviderError::new(DnsReason::Conflict, "Taken."));
    point(&mut leader, "a.example.com", "192.0.2.1");
    leader.send("corp", Err(error.clone()));
    assert_eq!(status(&leader), SyncStatus::Failed(error));
    assert_eq!(leader.send("corp", Ok(())), NOTHING);
    leader.tracker.state_mut("corp").unwrap().retry_failed(&leader.model);
    leader.send("corp", Ok(()));
    assert_eq!(status(&leader), SyncStatus::Synced);
}

#[test]
fn an_outage_fails_only_unsynced_names() {
    let mut leader = published();
    leader.report_health("corp", Err(ProviderError::new(DnsReason::Unreachable, "No answer.")));
    assert_eq!(status(&leader), SyncStatus::Synced);
    point(&mut leader, "a.example.com", "192.0.2.2");
    let expected = ProviderError::new(DnsReason::ProviderError, "DnsProvider corp: No answer.");
    assert_eq!(status(&leader), SyncStatus::Failed(expected));
}

#[test]
fn a_dropped_name_is_tracked_until_it_is_deleted() {
    let mut leader = published();
    point(&mut leader, "b.example.com", "192.0.2.1");
    assert_eq!(pending_removals(&leader), ["a.example.com"]);
    assert_eq!(leader.send("corp", Ok(())), ["set b.example.com", "delete a.example.com"]);
    assert_eq!(pending_removals(&leader), NOTHING);
}

#[test]
fn a_name_that_was_never_sent_needs_no_deletion() {
    let mut leader = Leader::new();
    point(&mut leader, "a.example.com", "192.0.2.1");
    point(&mut leader, "b.example.com", "192.0.2.1");
    assert_eq!(leader.send("corp", Ok(())), ["set b.example.com"]);
}

#[test]
fn a_name_from_an_interrupted_round_may_have_arrived() {
    let mut leader = Leader::new();
    point(&mut leader, "a.example.com", "192.0.2.1");
    leader.begin_round("corp");
    leader.tracker.end_round(&leader.model, &"corp".into(), &[], false);
    point(&mut leader, "b.example.com", "192.0.2.1");
    assert_eq!(leader.send("corp", Ok(())), ["delete a.example.com", "set b.example.com"]);
}

#[test]
fn a_moved_name_stays_until_its_new_provider_has_it() {
    let mut leader = published();
    leader.set_provider(external_provider("next"));
    let spec = json!({"names": ["a.example.com"], "provider": "next", "source": {"targets": ["192.0.2.1"]}});
    leader.set_binding(binding("web", spec));
    assert_eq!(leader.send("corp", Ok(())), NOTHING);
    assert_eq!(leader.send("next", Ok(())), ["set a.example.com"]);
    assert_eq!(leader.send("corp", Ok(())), ["delete a.example.com"]);
}

#[test]
fn a_changed_provider_has_accepted_nothing() {
    let mut leader = published();
    leader.set_provider(edited(external_provider("corp"), |object| object.meta.uid = "another".into()));
    assert_eq!(status(&leader), SyncStatus::Pending);
}

#[test]
fn a_new_leader_deletes_names_that_only_the_status_lists() {
    let mut leader = Leader::new();
    let renamed = binding("web", pointing(&["b.example.com"], "192.0.2.1"));
    leader.set_binding(edited(renamed, |object| object.status.held_names = vec!["corp/a.example.com".into()]));
    let mut leader = Leader::take_over(leader.model);
    assert_eq!(leader.send("corp", Ok(())), ["set b.example.com", "delete a.example.com"]);
}

#[test]
fn only_the_first_listing_spares_leftovers() {
    let mut leader = Leader::new();
    let found = ["old.example.com", "new.example.com"].map(|name| Name::parse(name).unwrap());
    for (found, expected) in [(&found[..1], &NOTHING[..]), (&found[..], &["delete new.example.com"])] {
        leader.tracker.report_listing(&leader.model, &"corp".into(), found, &HashSet::new(), true, CLOCK);
        assert_eq!(leader.send("corp", Ok(())), expected);
    }
}

#[test]
fn a_binding_without_a_value_keeps_only_records_that_the_first_listing_found() {
    let found = [Name::parse("a.example.com").unwrap()];
    for (found_first, suspend, expected) in [
        (&found[..], false, "set a.example.com"),
        (&[], false, "delete a.example.com"),
        (&[], true, "set a.example.com"),
    ] {
        let mut leader = Leader::new();
        leader.tracker.report_listing(&leader.model, &"corp".into(), found_first, &HashSet::new(), true, CLOCK);
        let spec = json!({"names": ["a.example.com"], "source": {"nodes": {}}, "suspend": suspend});
        leader.set_binding(binding("web", spec));
        leader.tracker.report_listing(&leader.model, &"corp".into(), &found, &HashSet::new(), true, CLOCK);
        assert_eq!(leader.send("corp", Ok(())), [expected]);
    }
}
