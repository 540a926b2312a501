//! The leader's account of which changes each outside provider has yet to accept.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::sync::Notify;

use super::{
    model::{Delta, Model, Provider, Slot, Wanted},
    name::Name,
    records::Fault,
};
use crate::runtime::{key::ObjectKey, metrics::Metrics, multimap::MultiMap, queue::Queue};

/// Lets a change reach its provider before the status is written, and joins a burst into one write.
const STATUS_DELAY: Duration = Duration::from_millis(200);

pub struct Ledger {
    pub bindings: Queue<ObjectKey>,
    pub providers: Queue<ObjectKey>,
    books: HashMap<Arc<str>, Book>,
    /// Names that a binding no longer claims and that its provider may still hold.
    leaving: MultiMap<ObjectKey, Slot>,
    left_by: MultiMap<Slot, ObjectKey>,
}

/// One outside provider's part.
pub struct Book {
    pub provider: Arc<Provider>,
    /// It is being deleted, and nothing is left to do.
    pub retired: bool,
    /// The names to send next.
    pub due: BTreeSet<Name>,
    /// The names that are not as wanted, with the fault if an attempt has failed.
    pub open: HashMap<Name, Option<Fault>>,
    /// `None` until the provider has been tried with its present spec. `Ok` may carry a remark.
    pub health: Option<Result<String, Fault>>,
    pub wake: Arc<Notify>,
}

pub enum Progress {
    Accepted,
    Pending,
    Failed(Fault),
}

impl Ledger {
    /// Starts a term, in which nothing is yet known to be accepted.
    pub fn new(model: &Model, metrics: &Metrics) -> Self {
        let (books, leaving, left_by) = Default::default();
        let (bindings, providers) = (Queue::new("dnsbinding", metrics), Queue::new("dnsprovider", metrics));
        let mut ledger = Self { bindings, providers, books, leaving, left_by };
        ledger.absorb(model, Delta { rerouted: true, ..Delta::default() });
        for (key, binding) in &model.bindings {
            ledger.bindings.add(key.clone());
            // It may have been changed while no replica led.
            let status = &binding.object.status;
            let listed = status.records.iter().map(|record| (&*record.provider, &*record.name));
            for (provider, name) in listed.chain(status.held_names.iter().filter_map(|title| title.split_once('/'))) {
                let slot = Name::parse(name).map(|name| Slot { provider: provider.into(), name });
                slot.into_iter()
                    .filter(|slot| model.claims.get(slot).is_none())
                    .for_each(|slot| ledger.leave(key, slot));
            }
        }
        ledger
    }

    pub fn book(&self, provider: &str) -> Option<&Book> {
        self.books.get(provider)
    }

    pub fn book_mut(&mut self, provider: &str) -> Option<&mut Book> {
        self.books.get_mut(provider)
    }

    pub fn absorb(&mut self, model: &Model, delta: Delta) {
        if delta.rerouted {
            self.reroute(model);
        }
        for slot in &delta.slots {
            self.open(slot);
        }
        for provider in delta.slots.iter().map(|slot| &slot.provider).collect::<BTreeSet<_>>() {
            self.providers.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
        }
        for (binding, slot) in delta.released.into_iter().filter(|(_, slot)| model.claims.get(slot).is_none()) {
            self.leave(&binding, slot);
        }
        delta.bindings.into_iter().for_each(|binding| self.bindings.add_after(binding, STATUS_DELAY));
    }

    fn reroute(&mut self, model: &Model) {
        let is_outside = |name: &str| model.providers.get(name).is_some_and(|provider| !provider.is_builtin());
        for (provider, book) in self.books.extract_if(|name, _| !is_outside(name)).collect::<Vec<_>>() {
            book.open.into_keys().for_each(|name| self.forget_leavers(&Slot { provider: provider.clone(), name }));
        }
        // A successor that some name was waiting for may be gone.
        for book in self.books.values_mut() {
            book.due.extend(book.open.keys().cloned());
            book.wake.notify_one();
        }
        for provider in model.providers.iter() {
            self.providers.add(ObjectKey::global(provider.name.clone()));
            if !provider.is_builtin()
                && self.book(&provider.name).is_none_or(|book| !Arc::ptr_eq(&book.provider, provider))
            {
                self.restart(model, provider);
            }
        }
    }

    /// A provider whose spec has changed may be another server, so it is taken to have accepted nothing.
    fn restart(&mut self, model: &Model, provider: &Arc<Provider>) {
        let mut due: BTreeSet<_> = model.claims.at(&provider.name).map(|(name, _)| name.clone()).collect();
        due.extend(self.books.remove(&provider.name).into_iter().flat_map(|book| book.open.into_keys()));
        let open = due.iter().map(|name| (name.clone(), None)).collect();
        let book = Book { provider: provider.clone(), retired: false, due, open, health: None, wake: Arc::default() };
        self.books.insert(provider.name.clone(), book);
    }

    pub fn retire(&mut self, provider: &Arc<str>) {
        if let Some(book) = self.books.get_mut(provider) {
            book.retired = true;
            self.providers.add(ObjectKey::global(provider.clone()));
        }
    }

    fn open(&mut self, slot: &Slot) -> bool {
        let Some(book) = self.books.get_mut(&slot.provider) else { return false };
        book.due.insert(slot.name.clone());
        book.open.insert(slot.name.clone(), None);
        book.wake.notify_one();
        true
    }

    fn leave(&mut self, binding: &ObjectKey, slot: Slot) {
        if self.open(&slot) {
            self.leaving.insert(binding.clone(), slot.clone());
            self.left_by.insert(slot, binding.clone());
        }
    }

    fn forget_leavers(&mut self, slot: &Slot) {
        for binding in self.left_by.get(slot).cloned().collect::<Vec<_>>() {
            self.left_by.remove(slot, &binding);
            self.leaving.remove(&binding, slot);
            self.bindings.add_after(binding, STATUS_DELAY);
        }
    }

    pub fn leaving(&self, binding: &ObjectKey) -> impl Iterator<Item = &Slot> + use<'_> {
        self.leaving.get(binding)
    }

    /// The built-in server is fed straight from the model, so it has always accepted everything.
    pub fn progress(&self, slot: &Slot) -> Progress {
        let Some(book) = self.book(&slot.provider) else { return Progress::Accepted };
        match (book.open.get(&slot.name), &book.health) {
            (None, _) => Progress::Accepted,
            (Some(_), Some(Err(fault))) => Progress::Failed(Fault::new(
                "ProviderError",
                format!("DnsProvider {}: {}", slot.provider, fault.message),
            )),
            (Some(Some(fault)), _) => Progress::Failed(fault.clone()),
            (Some(None), _) => Progress::Pending,
        }
    }

    /// Whether a name has moved to a provider that does not have it yet. It stays here until that one does.
    pub fn awaits_successor(&self, model: &Model, slot: &Slot) -> bool {
        model.claims.get(slot).is_none()
            && model.elsewhere(slot).any(|next| !matches!(self.progress(&next), Progress::Accepted))
    }

    /// The names to send now, each with what it should hold.
    pub fn take_due(&mut self, model: &Model, provider: &Arc<str>, failed_too: bool) -> Vec<(Name, Option<Wanted>)> {
        let Some(book) = self.books.get_mut(provider) else { return Vec::new() };
        let mut due = std::mem::take(&mut book.due);
        due.extend(failed_too.then(|| book.open.keys().cloned()).into_iter().flatten());
        let slots = due.into_iter().map(|name| Slot { provider: provider.clone(), name });
        let (held_back, slots): (Vec<_>, Vec<_>) = slots.partition(|slot| self.awaits_successor(model, slot));
        if let Some(book) = self.books.get_mut(provider) {
            book.open.extend(held_back.iter().map(|slot| (slot.name.clone(), None)));
        }
        if !held_back.is_empty() {
            self.providers.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
        }
        slots.into_iter().map(|slot| (slot.name.clone(), model.order(&slot))).collect()
    }

    /// Records how sending a name went, unless it has changed again since.
    pub fn report(&mut self, model: &Model, slot: &Slot, outcome: Result<(), Fault>) {
        let Some(book) = self.books.get_mut(&slot.provider) else { return };
        if book.due.contains(&slot.name) {
            return;
        }
        let accepted = outcome.is_ok();
        let changed = match outcome {
            Ok(()) => book.open.remove(&slot.name).is_some(),
            Err(fault) => book.open.insert(slot.name.clone(), Some(fault.clone())) != Some(Some(fault)),
        };
        if changed {
            self.wake_bindings_of(model, slot);
            self.providers.add_after(ObjectKey::global(slot.provider.clone()), STATUS_DELAY);
        }
        if accepted {
            self.forget_leavers(slot);
            for book in self.books.values_mut().filter(|book| book.open.get(&slot.name) == Some(&None)) {
                book.due.insert(slot.name.clone());
                book.wake.notify_one();
            }
        }
    }

    pub fn report_health(&mut self, model: &Model, provider: &Arc<str>, health: Result<String, Fault>) {
        let Some(book) = self.books.get_mut(provider).filter(|book| book.health.as_ref() != Some(&health)) else {
            return;
        };
        book.health = Some(health);
        for name in book.open.keys().cloned().collect::<Vec<_>>() {
            self.wake_bindings_of(model, &Slot { provider: provider.clone(), name });
        }
        self.providers.add(ObjectKey::global(provider.clone()));
    }

    fn wake_bindings_of(&self, model: &Model, slot: &Slot) {
        let claimants = model.claims.get(slot).into_iter().flat_map(|contest| &contest.claims);
        for binding in claimants.map(|((key, _), _)| key).chain(self.left_by.get(slot)) {
            self.bindings.add_after(binding.clone(), STATUS_DELAY);
        }
    }
}
