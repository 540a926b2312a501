//! The leader's account of which changes each outside provider has yet to accept.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::sync::Notify;

use super::backlog::{Backlog, Place, Urgency};
use crate::{
    api::reasons::dns::DnsReason,
    controller::{Queue, conditions, conditions::READY},
    daemon::metrics::Metrics,
    dns::{
        leftovers::{Clock, Leftovers},
        model::{Binding, Delta, Model, Provider, Slot, is_observed},
        name::Name,
        providers::{Secret, Task},
        records::ProviderError,
    },
    k8s::{cache::Cache, key::ObjectKey, view},
    util::multimap::MultiMap,
};

/// Lets a change reach its provider before the status is written, and joins a burst into one write.
pub const STATUS_DELAY: Duration = Duration::from_millis(200);

pub struct Ledger {
    pub bindings: Queue<ObjectKey>,
    pub providers: Queue<ObjectKey>,
    provider_objects: Cache<view::DnsProvider>,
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
    pub due: Backlog,
    /// The names of the round that is under way.
    sending: Vec<(Name, Place)>,
    /// The names that stay until another provider has accepted them.
    held_back: HashMap<Name, Arc<str>>,
    pub leftovers: Leftovers,
    /// By name, as they were last seen.
    pub last_secrets: BTreeMap<String, Arc<Secret>>,
    /// A Secret does not exist and was never seen, so no record can be removed.
    pub lacks_secret: bool,
    /// The names that are not as wanted, with the fault if an attempt has failed.
    pub open: HashMap<Name, Option<ProviderError>>,
    /// `None` until the provider has been tried with its present spec. `Ok` may carry a remark.
    pub health: Option<Result<String, ProviderError>>,
    pub wake: Arc<Notify>,
}

impl Book {
    fn slot(&self, name: &Name) -> Slot {
        Slot { provider: self.provider.name.clone(), name: name.clone() }
    }

    /// Queues a name to be compared with what the provider has.
    pub fn check(&mut self, model: &Model, name: &Name) {
        self.due.push(name, &namespace_of(model, &self.slot(name)), Urgency::Check, false);
        self.wake.notify_one();
    }

    pub fn retry_failed(&mut self, model: &Model) {
        let failed: Vec<_> = self.open.iter().filter(|(_, fault)| fault.is_some()).map(|(n, _)| n.clone()).collect();
        failed.iter().for_each(|name| self.check(model, name));
    }

    fn release(&mut self, name: &Name) {
        if let Some(namespace) = self.held_back.remove(name) {
            self.due.push(name, &namespace, Urgency::Change, false);
            self.wake.notify_one();
        }
    }

    fn release_all(&mut self) {
        let names: Vec<_> = self.held_back.keys().cloned().collect();
        names.iter().for_each(|name| self.release(name));
    }

    /// Queues again the names of a round that broke off. They may have reached the provider.
    fn abandon_round(&mut self) {
        self.sending.iter_mut().for_each(|(_, place)| place.is_fresh = false);
        self.due.put_back(std::mem::take(&mut self.sending));
    }
}

/// Whose turn a name takes. Leftovers have no namespace.
fn namespace_of(model: &Model, slot: &Slot) -> Arc<str> {
    let Some(contest) = model.claims.get(slot) else { return Arc::default() };
    let binding = contest.holder().or(contest.claims.first().map(|((key, _), _)| key));
    binding.map(|key| key.namespace.clone()).unwrap_or_default()
}

/// Whether a binding's status says that a provider has what the binding wants there now.
fn is_reported_in_place(model: &Model, binding: &Binding, provider: &Provider) -> bool {
    let (meta, status) = (&binding.object.meta, &binding.object.status);
    let is_as_wanted = |record: &crate::api::PublishedRecord| {
        let slot = Name::parse(&record.name).map(|name| Slot { provider: provider.name.clone(), name });
        let Some(wanted) = slot.ok().and_then(|slot| model.wanted(&slot)) else { return false };
        let set = wanted.records.sets().find(|(type_, _)| type_.as_str() == record.type_);
        set.is_some_and(|(_, values)| {
            values.len() == record.count as usize && values.iter().zip(&record.values).all(|(v, t)| v.to_string() == *t)
        })
    };
    is_observed(&binding.object)
        && !meta.deleting
        && conditions::is_true(&status.conditions, READY)
        && status.records.iter().filter(|record| *record.provider == *provider.name).all(is_as_wanted)
}

pub enum Progress {
    Accepted,
    Pending,
    Failed(ProviderError),
}

impl Ledger {
    /// Starts a term, in which nothing is yet known to be accepted.
    pub fn new(model: &Model, provider_objects: Cache<view::DnsProvider>, metrics: &Metrics) -> Self {
        let (books, leaving, left_by) = Default::default();
        let bindings = Queue::fair_by("dnsbinding", metrics, |key: &ObjectKey| key.namespace.clone());
        let providers = Queue::new("dnsprovider", metrics);
        let mut ledger = Self { bindings, providers, provider_objects, books, leaving, left_by };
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
        // A name that is no longer claimed is among those released.
        for slot in delta.slots.iter().filter(|slot| model.claims.get(slot).is_some()) {
            self.open(slot, &namespace_of(model, slot), delta.fresh.contains(slot));
        }
        delta.disputes.into_iter().for_each(|provider| self.providers.add(ObjectKey::global(provider)));
        for provider in delta.slots.iter().map(|slot| &slot.provider).collect::<BTreeSet<_>>() {
            self.providers.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
        }
        for (binding, slot) in delta.released.into_iter().filter(|(_, slot)| model.claims.get(slot).is_none()) {
            self.leave(&binding, slot);
        }
        for slot in delta.abandoned.iter().filter(|slot| model.claims.get(slot).is_none()) {
            // One that another binding has left is still to be removed for that binding.
            let is_left = self.left_by.get(slot).next().is_some();
            if let Some(book) = self.books.get_mut(&slot.provider) {
                if !is_left {
                    book.open.remove(&slot.name);
                }
                book.check(model, &slot.name);
            }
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
            book.release_all();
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
        let earlier = self.books.remove(&provider.name);
        let mut book = Book {
            provider: provider.clone(),
            retired: false,
            due: Backlog::default(),
            sending: Vec::new(),
            held_back: HashMap::new(),
            leftovers: Leftovers::default(),
            last_secrets: BTreeMap::new(),
            lacks_secret: false,
            open: model.claims.at(&provider.name).map(|(name, _)| (name.clone(), None)).collect(),
            health: None,
            wake: Arc::default(),
        };
        if let Some(object) = self.provider_objects.get(&ObjectKey::global(provider.name.clone())) {
            book.leftovers = Leftovers::from_status(&object);
        }
        if let Some(mut earlier) = earlier {
            earlier.abandon_round();
            earlier.release_all();
            book.open.extend(earlier.open.into_keys().map(|name| (name, None)));
            (book.due, book.last_secrets) = (earlier.due, earlier.last_secrets);
            if earlier.provider.uid == provider.uid {
                book.leftovers = earlier.leftovers;
            }
        }
        // What changed while nothing was sent goes first. The other names are queued as they are read.
        for (key, binding) in &model.bindings {
            let mut slots = binding.slots().filter(|slot| slot.provider == provider.name).peekable();
            if slots.peek().is_some() && !is_reported_in_place(model, binding, provider) {
                // Most names of a binding that was not edited are in place, and an edit must not wait for them.
                let is_edited = !is_observed(&binding.object);
                let lane = if is_edited { key.namespace.clone() } else { format!("{}/unedited", key.namespace).into() };
                slots.for_each(|slot| book.due.push(&slot.name, &lane, Urgency::Change, false));
            }
        }
        self.books.insert(provider.name.clone(), book);
    }

    pub fn retire(&mut self, provider: &Arc<str>) {
        if let Some(book) = self.books.get_mut(provider) {
            book.retired = true;
            self.providers.add(ObjectKey::global(provider.clone()));
        }
    }

    fn open(&mut self, slot: &Slot, namespace: &Arc<str>, is_new: bool) {
        let Some(book) = self.books.get_mut(&slot.provider) else { return };
        let was_open = book.open.insert(slot.name.clone(), None).is_some();
        book.due.push(&slot.name, namespace, Urgency::Change, is_new && !was_open);
        book.wake.notify_one();
    }

    fn leave(&mut self, binding: &ObjectKey, slot: Slot) {
        let Some(book) = self.books.get_mut(&slot.provider) else { return };
        // Otherwise a binding that keeps changing its names would pile them up at a provider that is slow or down.
        if book.due.place_of(&slot.name).is_some_and(|place| place.is_fresh) {
            book.due.remove(&slot.name);
            book.open.remove(&slot.name);
            return;
        }
        self.open(&slot, &binding.namespace, false);
        self.leaving.insert(binding.clone(), slot.clone());
        self.left_by.insert(slot, binding.clone());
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
            (Some(_), Some(Err(fault))) => Progress::Failed(ProviderError::new(
                DnsReason::ProviderError,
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

    /// Queues the names that a read has `found`. It was `asked` for the wanted ones, and `is_whole` if it could list
    /// every zone.
    pub fn note_read(
        &mut self,
        model: &Model,
        provider: &Arc<str>,
        found: &[Name],
        asked: &HashSet<Name>,
        is_whole: bool,
        clock: Clock,
    ) {
        let Some(book) = self.books.get_mut(provider) else { return };
        if !book.provider.spec.dry_run {
            book.leftovers.note_read(found.iter().filter(|name| !asked.contains(*name)).cloned(), is_whole, clock);
        }
        found.iter().for_each(|name| book.check(model, name));
        self.providers.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
    }

    /// Begins a round. Returns up to `most` names to send now, each with what it should hold.
    pub fn take_due(&mut self, model: &Model, provider: &Arc<str>, most: usize, clock: Clock) -> Vec<Task> {
        let Some(book) = self.books.get_mut(provider) else { return Vec::new() };
        book.abandon_round();
        let (mut tasks, mut status_differs) = (Vec::new(), false);
        for (name, place) in book.due.take(most) {
            let slot = Slot { provider: provider.clone(), name: name.clone() };
            let awaits_successor = self.awaits_successor(model, &slot);
            let Some(book) = self.books.get_mut(provider) else { break };
            let is_leftover = model.claims.get(&slot).is_none() && !book.open.contains_key(&name);
            if is_leftover && !book.provider.deleting && book.leftovers.spares(&name, clock) {
                status_differs = true;
            } else if awaits_successor {
                status_differs = true;
                book.open.insert(name.clone(), None);
                book.held_back.insert(name, place.namespace);
            } else {
                status_differs |= !model.awaits_values(&slot) && book.leftovers.forget(&name);
                tasks.push(Task { name: name.clone(), wanted: model.order(&slot), namespace: place.namespace.clone() });
                book.sending.push((name, place));
            }
        }
        if status_differs {
            self.providers.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
        }
        tasks
    }

    /// Ends a round. The names that have no outcome are queued again.
    pub fn report(
        &mut self,
        model: &Model,
        provider: &Arc<str>,
        outcomes: &[(Name, Result<(), ProviderError>)],
        is_up: bool,
    ) {
        let Some(book) = self.books.get_mut(provider) else { return };
        let done: HashSet<_> = outcomes.iter().map(|(name, _)| name).collect();
        book.sending.retain(|(name, _)| !done.contains(name));
        if is_up {
            // One that was given up during the round is known to those who left it.
            book.sending.iter_mut().for_each(|(name, place)| place.is_fresh &= book.due.place_of(name).is_none());
            book.due.put_back(std::mem::take(&mut book.sending));
        } else {
            book.abandon_round();
        }
        for (name, outcome) in outcomes {
            self.report_name(model, &Slot { provider: provider.clone(), name: name.clone() }, outcome);
        }
    }

    /// Records how sending a name went, unless it has changed again since.
    fn report_name(&mut self, model: &Model, slot: &Slot, outcome: &Result<(), ProviderError>) {
        let Some(book) = self.books.get_mut(&slot.provider) else { return };
        if book.due.place_of(&slot.name).is_some_and(|place| place.urgency == Urgency::Change) {
            return;
        }
        let changed = match outcome {
            Ok(()) => book.open.remove(&slot.name).is_some(),
            Err(fault) => book.open.insert(slot.name.clone(), Some(fault.clone())).flatten().as_ref() != Some(fault),
        };
        if changed {
            self.wake_bindings_of(model, slot);
            self.providers.add_after(ObjectKey::global(slot.provider.clone()), STATUS_DELAY);
        }
        if outcome.is_ok() {
            self.forget_leavers(slot);
            self.books.values_mut().for_each(|book| book.release(&slot.name));
        }
    }

    pub fn report_health(&mut self, model: &Model, provider: &Arc<str>, health: Result<String, ProviderError>) {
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
