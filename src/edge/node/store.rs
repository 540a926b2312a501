//! The node's copy: the cluster's objects, the overlay on them, and the view that both add up to.

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::watch, task::block_in_place};

use super::{
    disk::{Changes, Disk, Notes, Objects},
    files::StateFolder,
    overlay::Overlay,
    view::View,
};
use crate::runtime::{error::Error, metrics::Metrics};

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
    node: String,
    /// Held while the disk is written. Reads of the view do not wait for it.
    state: Mutex<State>,
    view: RwLock<View>,
    changed: watch::Sender<()>,
    held_pods: Gauge,
}

struct State {
    disk: Disk,
    /// As the cluster has them.
    objects: Objects,
    notes: Notes,
    overlay: Overlay,
    /// What the overlay now puts in place of objects, or adds to them.
    overlaid: Objects,
}

impl Store {
    pub fn open(folder: &StateFolder, node: &str, metrics: &Metrics) -> Result<Self, Error> {
        let (disk, objects, notes) = Disk::open(folder, node)?;
        let note = |note: Note| notes.get(note.name()).map_or("", String::as_str);
        let mut overlay: Overlay = serde_json::from_str(note(Note::Overlay)).unwrap_or_default();
        overlay.hold(&objects, node);
        let overlaid = overlay.objects(&objects, node).objects;
        let served = objects.iter().chain(&overlaid).map(|(id, object)| (id.clone(), object.clone()));
        let view = View::new(note(Note::ResourceVersion).parse().unwrap_or(0), served).into();
        let held_pods: Gauge =
            metrics.register("edge_held_pods", "Pods whose endpoints follow this node", Gauge::default());
        held_pods.set(overlay.pods.len() as i64);
        let state = State { disk, objects, notes, overlay, overlaid }.into();
        let store = Self { node: node.into(), state, view, changed: watch::Sender::default(), held_pods };
        store.save_note(&mut store.state.lock(), Note::ResourceVersion);
        Ok(store)
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Reads the objects as the cluster has them.
    pub fn with_objects<T>(&self, read: impl FnOnce(&Objects) -> T) -> T {
        read(&self.state.lock().objects)
    }

    /// Nothing is served that is not on disk.
    pub fn commit(&self, changes: &Changes) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        block_in_place(|| {
            let state = &mut *self.state.lock();
            self.write(state, changes, Note::ResourceVersion)?;
            for (id, object) in changes {
                match object {
                    Some(object) => state.objects.insert(id.clone(), object.clone()),
                    None => state.objects.remove(id),
                };
            }
            self.publish(state, changes);
            Ok(())
        })
    }

    /// What the kubelet reports is served even if the disk is full.
    pub fn edit_overlay<T>(&self, edit: impl FnOnce(&mut Overlay, &Objects) -> T) -> T {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let before = state.overlay.clone();
            let outcome = edit(&mut state.overlay, &state.objects);
            if state.overlay != before {
                state
                    .notes
                    .insert(Note::Overlay.name().into(), serde_json::to_string(&state.overlay).unwrap_or_default());
                self.save_note(state, Note::Overlay);
                self.publish(state, &Changes::new());
            }
            outcome
        })
    }

    pub fn note(&self, note: Note) -> Option<String> {
        self.state.lock().notes.get(note.name()).cloned()
    }

    pub fn set_note(&self, note: Note, text: String) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            if state.notes.insert(note.name().into(), text.clone()) != Some(text) {
                self.save_note(state, note);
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
            if state.objects.is_empty() {
                return;
            }
            (state.objects, state.overlay, state.overlaid) = Default::default();
            state.notes.retain(|name, _| name == Note::ServerVersion.name());
            self.held_pods.set(0);
            let version = self.view().version();
            *self.view.write() = View::new(version, std::iter::empty());
            self.changed.send_replace(());
            if let Err(error) = state.disk.erase() {
                tracing::warn!("cannot remove the store ({error}); remove the folder `store` by hand");
            }
            self.save_note(state, Note::ResourceVersion);
        });
    }

    fn save_note(&self, state: &mut State, note: Note) {
        if let Err(error) = self.write(state, &Changes::new(), note) {
            tracing::warn!("{error}");
        }
    }

    fn write(&self, state: &mut State, changes: &Changes, note: Note) -> Result<(), Error> {
        let version = self.view().version() + changes.len() as u64;
        state.notes.insert(Note::ResourceVersion.name().into(), version.to_string());
        let is_new = |name: &str| name == note.name() || name == Note::ResourceVersion.name();
        let written = state.disk.write(&state.objects, changes, &state.notes, is_new);
        Ok(written.map_err(|error| format!("cannot write the store ({error}); free some space on its disk"))?)
    }

    fn publish(&self, state: &mut State, changes: &Changes) {
        let before = std::mem::replace(&mut state.overlaid, state.overlay.objects(&state.objects, &self.node).objects);
        let ids = changes.keys().chain(before.keys()).chain(state.overlaid.keys());
        let served = ids.map(|id| (id.clone(), state.overlaid.get(id).or_else(|| state.objects.get(id)).cloned()));
        self.view.write().apply(served.collect());
        self.held_pods.set(state.overlay.pods.len() as i64);
        self.changed.send_replace(());
    }
}
