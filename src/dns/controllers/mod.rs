//! The leader's loops over DnsBindings and DnsProviders.

mod annotation_patch;
mod dns_binding;
mod dns_provider;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    Shared,
    model::{FINALIZER, Provider},
    sources as derive,
    sync::{publisher::Publisher, tracker::Ledger},
};
use crate::{controller::writer::Writer, k8s::key::ObjectKey};

const CONCURRENT_WRITES: usize = 8;

struct Leader<'a> {
    shared: &'a Arc<Shared>,
    writer: Writer,
    publishers: Mutex<HashMap<Arc<str>, Running>>,
}

struct Running {
    provider: Arc<Provider>,
    _task: AbortOnDropHandle<()>,
}

impl Leader<'_> {
    /// Keeps one publisher running for the present version of an outside provider.
    fn supervise(&self, name: &Arc<str>) {
        let wanted = self.shared.with_ledger(|_, ledger| Some(ledger.book(name)?.provider.clone())).flatten();
        let mut publishers = self.publishers.lock();
        let Some(provider) = wanted else { return drop(publishers.remove(name)) };
        if publishers.get(name).is_none_or(|running| !Arc::ptr_eq(&running.provider, &provider)) {
            let publisher =
                Publisher { shared: self.shared.clone(), writer: self.writer.clone(), provider: provider.clone() };
            let span = tracing::info_span!(parent: None, "publish", provider = %name);
            let _task = AbortOnDropHandle::new(tokio::spawn(publisher.run().instrument(span)));
            publishers.insert(name.clone(), Running { provider, _task });
        }
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.shared.state.lock().ledger = None;
        self.shared.metrics.forget_all();
        self.shared.binding_metrics.forget_all();
        self.shared.term_changed.notify_one();
    }
}

/// Runs for one term.
pub async fn lead(shared: &Arc<Shared>, writer: Writer) {
    let (bindings, providers) = {
        let state = &mut *shared.state.lock();
        let ledger = state.ledger.insert(Ledger::new(&state.model, shared.providers.clone(), &shared.operator.metrics));
        (ledger.bindings.clone(), ledger.providers.clone())
    };
    shared.term_changed.notify_one();
    // The model leaves out the providers that cannot be used.
    shared.providers.all().iter().for_each(|provider| providers.add(ObjectKey::clone(&provider.meta.key)));
    let leader = Leader { shared, writer, publishers: Mutex::default() };
    tokio::join!(
        derive::run(shared, &leader.writer),
        bindings.run(CONCURRENT_WRITES, |key| dns_binding::reconcile(&leader, key)),
        providers.run(CONCURRENT_WRITES, |key| dns_provider::reconcile(&leader, key)),
    );
}
