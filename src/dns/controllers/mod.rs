//! The DNS controllers. They run only on the leader.
//!
//! | Controller | Reconciles | Writes |
//! |---|---|---|
//! | [`dns_binding`] | a DnsBinding | its status, finalizer and annotation |
//! | [`dns_provider`] | a DnsProvider | its status, finalizer and annotations; runs its publisher |
//! | [`dns_annotations`] | a Service, Ingress, route, DNSEndpoint, Pod or Node | the DnsBindings that it asks for |

mod annotation_patch;
mod binding_status;
mod dns_annotations;
pub(super) mod dns_binding;
pub(super) mod dns_provider;

use std::sync::Arc;

use dns_binding::DnsBindingReconciler;
use dns_provider::DnsProviderReconciler;

use super::{context::Context, sync::tracker::SyncTracker};
use crate::{
    controller::{self, Queue, Reconciler, writer::Writer},
    k8s::key::ObjectKey,
};

/// Runs the controllers for one term of leadership.
pub async fn run(context: &Arc<Context>, writer: Writer) {
    let binding_queue = DnsBindingReconciler::new_queue(&context.operator.metrics);
    let provider_queue = DnsProviderReconciler::new_queue(&context.operator.metrics);
    let _leader_state = LeaderState::install(context, binding_queue.clone(), provider_queue.clone());
    let bindings = DnsBindingReconciler { context, writer: &writer };
    let providers = DnsProviderReconciler::new(context, &writer);
    tokio::join!(
        dns_annotations::run(context, &writer),
        controller::run_with_queue(&bindings, &binding_queue),
        controller::run_with_queue(&providers, &provider_queue),
    );
}

/// Removes the tracker and the leader's metrics from the context when the term ends.
struct LeaderState<'a>(&'a Context);

impl<'a> LeaderState<'a> {
    fn install(context: &'a Context, binding_queue: Queue<ObjectKey>, provider_queue: Queue<ObjectKey>) -> Self {
        let providers = context.providers.clone();
        let get_provider = Box::new(move |key: &ObjectKey| providers.get(key));
        let state = &mut *context.state.lock();
        state.tracker = Some(SyncTracker::new(&state.model, binding_queue, provider_queue, get_provider));
        context.leadership_changed.notify_one();
        Self(context)
    }
}

impl Drop for LeaderState<'_> {
    fn drop(&mut self) {
        let context = self.0;
        context.state.lock().tracker = None;
        context.provider_metrics.forget_all();
        context.binding_metrics.forget_all();
        context.leadership_changed.notify_one();
    }
}
