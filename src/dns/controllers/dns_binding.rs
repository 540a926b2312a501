//! The DnsBinding controller. It reports what is published, and leaves the publishing to the built-in server and to
//! the publishers.
//!
//! - Watches: DnsBindings and everything that they refer to, through the model and the [`SyncTracker`].
//! - Owns: nothing.
//! - Writes: a DnsBinding's status, its finalizer, and the annotation `moorline.dev/held-by`.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::jiff::Timestamp;

use super::{annotation_patch::AnnotationPatch, binding_status::StatusBuilder};
use crate::{
    api::DnsBindingStatus,
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, READY},
        writer::Writer,
    },
    dns::{
        context::Context,
        inputs::binding_cache::MAX_CACHED_FINALIZERS,
        model::{Binding, FINALIZER, Model, holders},
        sync::tracker::{STATUS_DELAY, SyncTracker},
    },
    k8s::{
        error::ApiError,
        key::ObjectKey,
        kind,
        view::{Meta, MetadataOnly},
    },
};

pub struct DnsBindingReconciler<'a> {
    pub context: &'a Context,
    pub writer: &'a Writer,
}

impl Reconciler for DnsBindingReconciler<'_> {
    const NAME: &'static str = "dnsbinding";
    const CONCURRENCY: usize = 8;
    type Key = ObjectKey;

    /// A status can be planned only after the model has processed a change. So the tracker fills the queue: in
    /// [`SyncTracker::apply_delta`] for each binding that a change affects, and when a provider accepts or rejects a name.
    fn watches<'a>(&'a self, _queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        Vec::new()
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let Self { context, writer } = self;
        let Some(object) = context.bindings.get(&key) else {
            context.binding_metrics.set_failure(&key, None);
            return Ok(Action::AwaitChange);
        };
        if context.state.lock().model.is_busy_with(&key) {
            return Ok(Action::Requeue(STATUS_DELAY));
        }
        let planned = context.with_tracker(|model, tracker| {
            // If the model is behind the cache, the binding is queued again when the model catches up.
            let binding = model.bindings.get(&key).filter(|binding| binding.object.meta == object.meta)?;
            Some(plan(model, tracker, binding, Timestamp::now()))
        });
        let Some(plan) = planned.flatten() else { return Ok(Action::AwaitChange) };
        context.binding_metrics.set_failure(&key, failure_reason(plan.status.as_ref().unwrap_or(&object.status)));

        // Each write triggers another reconcile, which makes the next write.
        if self.sync_finalizer(&object.meta, plan.needs_finalizer).await? {
            return Ok(Action::AwaitChange);
        }
        let mut result = Ok(Action::AwaitChange);
        if !plan.annotations.is_empty() {
            match plan.annotations.write(writer, &context.bindings, &object.meta).await {
                Ok(()) => return Ok(Action::AwaitChange),
                // The patch fails if the binding's annotations are at their size limit. Write the status anyway.
                Err(error) => result = Err(error.into()),
            }
        }
        if let Some(status) = plan.status {
            writer.update_status(&context.bindings, &object, status).await?;
        }
        result
    }

    fn fairness_group(key: &ObjectKey) -> Arc<str> {
        key.namespace.clone()
    }
}

impl DnsBindingReconciler<'_> {
    /// The patch replaces the whole list of finalizers, so a list that the cache may have cut short is fetched first.
    async fn sync_finalizer(&self, meta: &Meta, needed: bool) -> Result<bool, ApiError> {
        let Self { context, writer } = self;
        if meta.finalizers.len() >= MAX_CACHED_FINALIZERS
            && meta.has_finalizer(FINALIZER) != needed
            && let Some(MetadataOnly { metadata }) = context.operator.cluster.get(&kind::DNS_BINDING, &meta.key).await?
        {
            let complete = Meta { finalizers: metadata.finalizers, ..meta.clone() };
            return writer.sync_finalizer(&context.bindings, &complete, FINALIZER, needed).await;
        }
        writer.sync_finalizer(&context.bindings, meta, FINALIZER, needed).await
    }
}

/// The reason is taken as text, because a stored status may have one that this release does not know.
fn failure_reason(status: &DnsBindingStatus) -> Option<&str> {
    let ready = conditions::find(&status.conditions, READY)?;
    (ready.status == "False").then_some(&ready.reason)
}

struct Plan {
    /// `None` while a provider's answer is awaited, so that `Ready` does not flap with each change.
    status: Option<DnsBindingStatus>,
    needs_finalizer: bool,
    annotations: AnnotationPatch,
}

fn plan(model: &Model, tracker: &SyncTracker, binding: &Binding, now: Timestamp) -> Plan {
    let meta = &binding.object.meta;
    let keep_status = |needs_finalizer| Plan { status: None, needs_finalizer, annotations: AnnotationPatch::default() };
    let keys: BTreeSet<_> = binding.record_keys().collect();
    let mut builder = StatusBuilder::new(model, tracker, binding);
    if meta.deleting {
        // A name that another binding takes over is not removed.
        for key in keys.into_iter().filter(|key| model.desired(key).is_none()) {
            builder.add_removal(key);
        }
    } else {
        for (name, error) in binding.problems() {
            builder.add_problem(name, error);
        }
        for key in keys {
            builder.add_name(key);
            // The other names cannot change the plan, and there may be tens of thousands of them.
            if builder.awaits_provider() && builder.has_external_records {
                return keep_status(true);
            }
        }
    }
    for key in tracker.pending_removals(&meta.key) {
        builder.add_removal(key);
    }

    // A restored binding has no status. While its provider is missing, keep the finalizer, which may be the only
    // evidence that the binding held its names.
    let needs_finalizer =
        builder.has_external_records || (builder.lacks_provider() && binding.was_restored_with_finalizer());
    if builder.awaits_provider() || (meta.deleting && !builder.has_problems()) {
        return keep_status(needs_finalizer);
    }

    // A restored annotation is replaced only once each name in it has a holder again.
    let mut annotations = AnnotationPatch::default();
    let lost_to = std::mem::take(&mut builder.lost_to);
    if !binding.object.is_stub() && binding.restored_holders().is_none_or(|restored| lost_to.covers(restored)) {
        annotations.set(meta, holders::HELD_BY, lost_to.annotation(&meta.uid, holders::BINDING_BYTES));
    }
    Plan { status: Some(builder.build(now)), needs_finalizer, annotations }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::reasons::dns::DnsReason,
        dns::{
            records::ProviderError,
            testing::{Leader, binding, edited, pointing},
        },
    };

    fn plan_for(leader: &Leader, name: &str) -> Plan {
        let binding = &leader.model.bindings[&ObjectKey::new("shop", name)];
        plan(&leader.model, &leader.tracker, binding, Timestamp::UNIX_EPOCH)
    }

    /// `Ready` as `True/Published`, if the status is to be written, and whether the finalizer is needed.
    fn summary(plan: &Plan) -> (Option<String>, bool) {
        let ready = plan.status.as_ref().map(|status| &status.conditions[0]);
        (ready.map(|ready| format!("{}/{}", ready.status, ready.reason)), plan.needs_finalizer)
    }

    fn published_externally() -> Leader {
        let mut leader = Leader::new();
        leader.set_binding(binding("web", pointing(&["web.example.com"], "192.0.2.1")));
        leader.send("corp", Ok(()));
        leader
    }

    #[test]
    fn a_built_in_name_is_ready_at_once() {
        let mut leader = Leader::new();
        leader.set_binding(binding("web", pointing(&["web.test"], "192.0.2.1")));
        let plan = plan_for(&leader, "web");
        assert_eq!(summary(&plan), (Some("True/Published".into()), false));
        let status = plan.status.unwrap();
        assert_eq!(status.held_names, ["(built-in)/web.test"]);
        assert_eq!((&*status.records[0].name, &*status.records[0].values), ("web.test", &["192.0.2.1".into()][..]));
    }

    #[test]
    fn the_status_waits_for_an_external_provider() {
        let mut leader = Leader::new();
        leader.set_binding(binding("web", pointing(&["web.example.com"], "192.0.2.1")));
        assert_eq!(summary(&plan_for(&leader, "web")), (None, true));
        leader.send("corp", Ok(()));
        assert_eq!(summary(&plan_for(&leader, "web")), (Some("True/Published".into()), true));
    }

    #[test]
    fn a_failed_change_keeps_the_earlier_records_listed() {
        let mut leader = published_externally();
        let earlier = plan_for(&leader, "web").status.unwrap();
        let changed = binding("web", pointing(&["web.example.com"], "192.0.2.2"));
        leader.set_binding(edited(changed, |object| object.status = earlier.clone()));
        leader.send("corp", Err(ProviderError::new(DnsReason::ZoneRefused, "No.")));
        let plan = plan_for(&leader, "web");
        assert_eq!(summary(&plan), (Some("False/ProviderError".into()), true));
        assert_eq!(plan.status.unwrap().records, earlier.records);
    }

    #[test]
    fn a_suspended_binding_says_that_it_lists_no_records_only_if_that_is_so() {
        let mut of_missing_provider = plan_for(&published_externally(), "web").status.unwrap();
        of_missing_provider.records[0].provider = "gone".into();
        for (status, lists_none) in [(of_missing_provider, false), (DnsBindingStatus::default(), true)] {
            let spec = json!({"names": ["web.nowhere.org"], "source": {"targets": ["192.0.2.1"]}, "suspend": true});
            let mut leader = Leader::new();
            leader.set_binding(edited(binding("web", spec), |object| object.status = status));
            let status = plan_for(&leader, "web").status.unwrap();
            let says_so = status.conditions[0].message.contains("lists no records");
            assert_eq!((status.records.is_empty(), says_so), (lists_none, lists_none));
        }
    }

    #[test]
    fn the_finalizer_stays_until_the_records_are_removed() {
        let mut leader = published_externally();
        let web = binding("web", pointing(&["web.example.com"], "192.0.2.1"));
        leader.set_binding(edited(web, |object| object.meta.deleting = true));
        assert_eq!(summary(&plan_for(&leader, "web")), (None, true));
        leader.send("corp", Ok(()));
        assert_eq!(summary(&plan_for(&leader, "web")), (None, false));
    }

    #[test]
    fn the_loser_of_a_conflict_records_the_holder() {
        let mut leader = Leader::new();
        let holder = binding("holder", pointing(&["web.test"], "192.0.2.1"));
        leader.set_binding(edited(holder, |object| object.status.held_names = vec!["(built-in)/web.test".into()]));
        leader.set_binding(binding("another", pointing(&["web.test"], "192.0.2.2")));
        let plan = plan_for(&leader, "another");
        assert_eq!(summary(&plan), (Some("False/Conflict".into()), false));
        let held_by = r#"{"version":1,"uid":"another","names":{"web.test":"shop/holder"}}"#;
        assert_eq!(plan.annotations.0, [(holders::HELD_BY, Some(held_by.into()))].into());
    }

    #[test]
    fn only_the_first_64_problems_are_listed() {
        let names: Vec<_> = (0..70).map(|number| format!("n{number}.nowhere.org")).collect();
        let mut leader = Leader::new();
        leader.set_binding(binding("web", json!({"names": names, "source": {"targets": ["192.0.2.1"]}})));
        let status = plan_for(&leader, "web").status.unwrap();
        assert_eq!((status.problems.len(), &*status.conditions[0].reason), (64, "NoProvider"));
        assert!(status.conditions[0].message.ends_with("status.problems has 69 more."));
    }
}
