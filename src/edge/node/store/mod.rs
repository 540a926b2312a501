//! The node's copy: the cluster's objects, the overlay on them, and the view that both add up to.

pub mod disk;
pub mod view;

use std::collections::BTreeSet;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::watch, task::block_in_place};

use super::{
    objects::Contents,
    overrides::{Overlaid, Overlay, Pin},
    state_dir::StateFolder,
    store::{
        disk::{Changes, Disk, Notes, Objects},
        view::View,
    },
};
use crate::{daemon::metrics::Metrics, edge::object::Id, util::error::Error};

/// With a pod's id after it, the name of a note that replaces that pod's entry in [`Note::Overlay`]. So one pod's
/// status is saved without those of the others.
const PIN_NOTE: &str = "overlay/1/";

/// What is kept beside the objects.
#[derive(Clone, Copy)]
pub enum Note {
    ResourceVersion,
    Overlay,
    Tokens,
    ServerVersion,
}

impl Note {
    fn name(self) -> &'static str {
        match self {
            Self::ResourceVersion => "resourceVersion",
            Self::Overlay => "overlay",
            Self::Tokens => "tokens",
            Self::ServerVersion => "serverVersion",
        }
    }
}

pub struct Store {
    /// Held while the disk is written. Reads of the view do not wait for it.
    state: Mutex<State>,
    view: RwLock<View>,
    changed: watch::Sender<()>,
    own_pods_changed: watch::Sender<()>,
    held_pods: Gauge,
    damaged: Gauge,
}

struct State {
    disk: Disk,
    contents: Contents,
    notes: Notes,
    overlay: Overlay,
    /// What the overlay now puts in place of objects, or adds to them.
    overlaid: Overlaid,
}

impl Store {
    pub fn open(folder: &StateFolder, node: &str, metrics: &Metrics) -> Result<Self, Error> {
        let (disk, objects, notes) = Disk::open(folder, node)?;
        let contents = Contents::new(node, objects);
        let note = |note: Note| notes.get(note.name()).map_or("", String::as_str);
        let mut overlay: Overlay = serde_json::from_str(note(Note::Overlay)).unwrap_or_default();
        let pins = notes
            .iter()
            .filter_map(|(name, pin)| Some((name.strip_prefix(PIN_NOTE)?, serde_json::from_str(pin).ok()?)));
        overlay.pods.extend(pins.map(|(id, pin)| (Id::from(id), pin)));
        overlay.hold(&contents);
        let overlaid = overlay.laid_over(&contents);
        let served =
            contents.objects().iter().chain(&overlaid.objects).map(|(id, object)| (id.clone(), object.clone()));
        let mut view = View::new(note(Note::ResourceVersion).parse().unwrap_or(0), served);
        view.damaged = disk.damaged().map(|(id, _)| id.clone()).collect();
        let gauge = |name, help, value: usize| {
            let gauge: Gauge = metrics.register(name, help, Gauge::default());
            gauge.set(value as i64);
            gauge
        };
        let store = Self {
            held_pods: gauge("edge_held_pods", "Pods whose endpoints follow this node", overlay.pods.len()),
            damaged: gauge("edge_damaged_objects", "Objects whose files cannot be read", view.damaged.len()),
            state: State { disk, contents, notes, overlay, overlaid }.into(),
            view: view.into(),
            changed: watch::Sender::default(),
            own_pods_changed: watch::Sender::default(),
        };
        store.save_overlay(&mut store.state.lock());
        Ok(store)
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Only changes that the cluster made, not those of the overlay.
    pub fn changes_of_own_pods(&self) -> watch::Receiver<()> {
        self.own_pods_changed.subscribe()
    }

    /// Reads the objects as the cluster has them.
    pub fn with_objects<T>(&self, read: impl FnOnce(&Objects) -> T) -> T {
        read(self.state.lock().contents.objects())
    }

    /// What to tell the hub. A damaged object has a wrong hash, so the hub sends it again or says that it is gone.
    pub fn hashes(&self, is_asked_for: impl Fn(&Id) -> bool) -> Vec<(Id, u64)> {
        let state = self.state.lock();
        let whole = state.contents.objects().iter().map(|(id, object)| (id, object.hash));
        let all = whole.chain(state.disk.damaged().map(|(id, hash)| (id, !hash)));
        all.filter(|(id, _)| is_asked_for(id)).map(|(id, hash)| (id.clone(), hash)).collect()
    }

    /// Nothing is served that is not on disk.
    pub fn commit(&self, changes: &Changes) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        block_in_place(|| {
            let state = &mut *self.state.lock();
            self.write(state, changes, &[])?;
            let mut has_own_pod = false;
            for (id, object) in changes {
                has_own_pod |= state.contents.own_pod(id).is_some();
                state.contents.set(id, object.clone());
                has_own_pod |= state.contents.own_pod(id).is_some();
            }
            self.lay_overlay_anew(state, changes);
            if has_own_pod {
                self.own_pods_changed.send_replace(());
            }
            Ok(())
        })
    }

    /// What the kubelet reports is served even if the disk is full.
    pub fn edit_overlay<T>(&self, edit: impl FnOnce(&mut Overlay, &Contents) -> T) -> T {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let before = state.overlay.clone();
            let outcome = edit(&mut state.overlay, &state.contents);
            if state.overlay != before {
                self.save_overlay(state);
                self.lay_overlay_anew(state, &Changes::new());
            }
            outcome
        })
    }

    /// Gives one pod the pin that `make` makes of its present one, if any. It costs the same however large the copy is.
    pub fn pin(&self, id: &Id, make: impl FnOnce(Option<&Pin>) -> Option<Pin>) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let present = state.overlay.pods.get(id);
            let Some(pin) = make(present).filter(|pin| Some(pin) != present) else { return };
            let name = format!("{PIN_NOTE}{id}");
            state.notes.insert(name.clone(), serde_json::to_string(&pin).unwrap_or_default());
            state.overlay.pods.insert(id.clone(), pin);
            self.save_notes(state, &[&name]);
            let touched = state.overlaid.update_pod(&state.overlay, &state.contents, id);
            self.publish(state, touched);
        });
    }

    pub fn note(&self, note: Note) -> Option<String> {
        self.state.lock().notes.get(note.name()).cloned()
    }

    pub fn set_note(&self, note: Note, text: String) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            if state.notes.insert(note.name().into(), text.clone()) != Some(text) {
                self.save_notes(state, &[note.name()]);
            }
        });
    }

    /// Makes sure that versions go on rising after a wipe, even on a node with no clock.
    pub fn note_hub_time(&self, microseconds: u64) {
        if !self.view().is_whole() {
            self.view.write().advance_to(microseconds);
        }
    }

    /// Drops the copy. Its objects do not look deleted: the local API no longer answers for them.
    pub fn clear(&self) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            state.disk.erase_damaged();
            if state.contents.objects().is_empty() {
                return;
            }
            state.contents = Contents::new(&state.contents.node, Objects::new());
            (state.overlay, state.overlaid) = Default::default();
            state.notes.retain(|name, _| name == Note::ServerVersion.name());
            self.held_pods.set(0);
            self.damaged.set(0);
            let version = self.view().version();
            *self.view.write() = View::new(version, std::iter::empty());
            self.changed.send_replace(());
            self.own_pods_changed.send_replace(());
            if let Err(error) = state.disk.erase() {
                tracing::warn!("cannot remove the store ({error}); remove the folder `store` by hand");
            }
            self.save_notes(state, &[]);
        });
    }

    fn save_overlay(&self, state: &mut State) {
        let pins: Vec<_> =
            state.notes.extract_if(.., |name, _| name.starts_with(PIN_NOTE)).map(|(name, _)| name).collect();
        state.notes.insert(Note::Overlay.name().into(), serde_json::to_string(&state.overlay).unwrap_or_default());
        self.save_notes(state, &pins.iter().map(String::as_str).chain([Note::Overlay.name()]).collect::<Vec<_>>());
    }

    fn save_notes(&self, state: &mut State, names: &[&str]) {
        if let Err(error) = self.write(state, &Changes::new(), names) {
            tracing::warn!("{error}");
        }
    }

    fn write(&self, state: &mut State, changes: &Changes, notes: &[&str]) -> Result<(), Error> {
        let version = self.view().version() + changes.len() as u64;
        state.notes.insert(Note::ResourceVersion.name().into(), version.to_string());
        let changed_notes = [notes, &[Note::ResourceVersion.name()]].concat();
        let written = state.disk.write(state.contents.objects(), changes, &state.notes, &changed_notes);
        Ok(written.map_err(|error| format!("cannot write the store ({error}); free some space on its disk"))?)
    }

    fn lay_overlay_anew(&self, state: &mut State, changes: &Changes) {
        let before = std::mem::replace(&mut state.overlaid, state.overlay.laid_over(&state.contents));
        let ids = changes.keys().chain(before.objects.keys()).chain(state.overlaid.objects.keys());
        self.publish(state, ids.cloned().collect());
    }

    fn publish(&self, state: &State, ids: Vec<Id>) {
        let served = |id: &Id| state.overlaid.objects.get(id).or_else(|| state.contents.objects().get(id)).cloned();
        let changes = ids.into_iter().map(|id| (id.clone(), served(&id))).collect();
        let damaged: BTreeSet<Id> = state.disk.damaged().map(|(id, _)| id.clone()).collect();
        self.damaged.set(damaged.len() as i64);
        let mut view = self.view.write();
        view.apply(changes);
        view.damaged = damaged;
        drop(view);
        self.held_pods.set(state.overlay.pods.len() as i64);
        self.changed.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        edge::object::{Object, READS},
        k8s::kind::{ENDPOINT_SLICE, Kind, POD, SERVICE},
    };

    fn object(kind: &Kind, name: &str, mut value: Value) -> (Id, Option<Object>) {
        let labels = json!({"app": name, "tier": "web", "kubernetes.io/service-name": name});
        value["metadata"] = json!({"namespace": "shop", "name": name, "uid": name, "labels": labels});
        (Id::new(kind, "shop", name), Object::new(kind, value))
    }

    /// Each pod has a Service, and the cluster lists the even ones.
    fn site(pods: usize, services: usize) -> Changes {
        let mut objects = Changes::new();
        for name in (0..services).map(|number| number.to_string()) {
            let spec = json!({"selector": {"app": name, "tier": "web"}, "ipFamilies": ["IPv4"]});
            objects.extend([object(&SERVICE, &name, json!({"spec": spec}))]);
        }
        for name in (0..pods).map(|number| number.to_string()) {
            objects.extend([object(&POD, &name, json!({"spec": {"nodeName": "n"}}))]);
        }
        for name in (0..pods).step_by(2).map(|number| number.to_string()) {
            let endpoint = json!({"addresses": ["10.9.9.9"], "nodeName": "n", "targetRef": {"name": name}});
            objects.extend([object(&ENDPOINT_SLICE, &name, json!({"addressType": "IPv4", "endpoints": [endpoint]}))]);
        }
        objects
    }

    fn report(store: &Store, pod: usize, host: u8) {
        let addresses = if host == 0 { Vec::new() } else { vec![[10, 0, 0, host].into()] };
        let status = Some(json!({"phase": "Running", "podIP": host}));
        let pin = Pin { uid: pod.to_string(), addresses, ready: true, reported: true, status, delivered: false };
        store.pin(&Id::new(&POD, "shop", &pod.to_string()), |_| Some(pin));
    }

    fn open(scratch: &tempfile::TempDir) -> Store {
        Store::open(&StateFolder::open(scratch.path()).unwrap(), "n", &Metrics::default()).unwrap()
    }

    #[test]
    fn one_pods_status_decodes_as_many_objects_on_a_large_site_as_on_a_small_one() {
        let cost = |pods, services| {
            let scratch = tempfile::tempdir().unwrap();
            let store = open(&scratch);
            store.commit(&site(pods, services)).unwrap();
            (0..pods).for_each(|pod| report(&store, pod, 1));
            let before = (READS.get(), store.note(Note::Overlay));
            (0..2).for_each(|pod| report(&store, pod, 2));
            assert_eq!(store.note(Note::Overlay), before.1, "the other pods' statuses are not written again");
            READS.get() - before.0
        };
        assert_eq!(cost(110, 2000), cost(2, 2));
    }

    #[test]
    fn statuses_that_come_one_by_one_give_what_a_restart_works_out_anew() {
        let served = |store: &Store| -> Vec<(Id, u64)> {
            let view = store.view();
            let all = [&POD, &ENDPOINT_SLICE].into_iter().flat_map(|kind| view.within(kind, None));
            all.map(|(id, served)| (id.clone(), served.object.hash)).collect()
        };
        let (scratch, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let mut store = open(&scratch);
        store.commit(&site(6, 6)).unwrap();
        for _ in 0..10 {
            (0..5).for_each(|_| report(&store, random.usize(..6), random.u8(..3)));
            let before = served(&store);
            drop(store);
            store = open(&scratch);
            assert_eq!(served(&store), before);
        }
        assert!(served(&store).len() > 9, "some pod has a slice of its own");
    }
}
