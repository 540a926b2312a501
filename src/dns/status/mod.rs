//! The leader's loops over DnsBindings and DnsProviders.

mod binding;
mod provider;

use std::sync::Arc;

use super::{Shared, ledger::Ledger};
use crate::runtime::{key::ObjectKey, writer::Writer};

/// Holds a binding or a provider until its records are gone from outside servers.
const FINALIZER: &str = "moorline.dev/dns-records";
const CONCURRENT_WRITES: usize = 8;

struct Leader<'a> {
    shared: &'a Arc<Shared>,
    writer: Writer,
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.shared.state.lock().ledger = None;
        self.shared.metrics.forget_all();
    }
}

/// Runs for one term.
pub async fn lead(shared: &Arc<Shared>, writer: Writer) {
    let (bindings, providers) = {
        let state = &mut *shared.state.lock();
        let ledger = state.ledger.insert(Ledger::new(&state.model, &shared.operator.metrics));
        (ledger.bindings.clone(), ledger.providers.clone())
    };
    // The model leaves out the providers that cannot be used.
    shared.providers.all().iter().for_each(|provider| providers.add(ObjectKey::clone(&provider.meta.key)));
    let leader = Leader { shared, writer };
    tokio::join!(
        bindings.run(CONCURRENT_WRITES, |key| binding::reconcile(&leader, key)),
        providers.run(CONCURRENT_WRITES, |key| provider::reconcile(&leader, key)),
    );
}
