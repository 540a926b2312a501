//! The node's copy. It has three layers: the cluster's objects, which are mirrored on [`disk`], the local overrides,
//! and the [`view`] of both together that the local API serves.

mod disk;
#[cfg(test)]
mod tests;
pub mod view;

use std::collections::BTreeSet;

use disk::{Disk, Notes};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{sync::watch, task::block_in_place};
use view::View;

use super::{
    objects::{Changes, ClusterObjects, Objects},
    overrides::{LocalOverrides, OverriddenObjects, PodOverride},
    state_dir::StateDir,
};
use crate::{daemon::metrics::Metrics, edge::object::Id, util::error::Error};

/// This prefix and a pod's id name a note that replaces the pod's entry in [`Note::Overrides`]. One pod's status can
/// thus be saved without rewriting those of the others.
const POD_NOTE_PREFIX: &str = "overlay/1/";

/// A value that is saved beside the objects.
#[derive(Clone, Copy)]
pub enum Note {
    ResourceVersion,
    Overrides,
    Tokens,
    ServerVersion,
}

impl Note {
    /// The key on disk.
    fn name(self) -> &'static str {
        match self {
            Self::ResourceVersion => "resourceVersion",
            Self::Overrides => "overlay",
            Self::Tokens => "tokens",
            Self::ServerVersion => "serverVersion",
        }
    }
}

pub struct Store {
    /// Locked during disk writes. The view has its own lock, so that reads never wait for the disk.
    state: Mutex<State>,
    view: RwLock<View>,
    changed: watch::Sender<()>,
    own_pods_changed: watch::Sender<()>,
    held_pods: Gauge,
    damaged_objects: Gauge,
}

struct State {
    disk: Disk,
    cluster: ClusterObjects,
    notes: Notes,
    overrides: LocalOverrides,
    /// Always the result of applying `overrides` to `cluster`.
    overridden: OverriddenObjects,
}

fn load_overrides(notes: &Notes) -> LocalOverrides {
    let saved = notes.get(Note::Overrides.name()).and_then(|json| serde_json::from_str(json).ok());
    let mut overrides: LocalOverrides = saved.unwrap_or_default();
    for (name, json) in notes {
        if let Some(id) = name.strip_prefix(POD_NOTE_PREFIX)
            && let Ok(local) = serde_json::from_str(json)
        {
            overrides.pods.insert(Id::from(id), local);
        }
    }
    overrides
}

impl Store {
    pub fn open(state_dir: &StateDir, node: &str, metrics: &Metrics) -> Result<Self, Error> {
        let (disk, objects, notes) = Disk::open(state_dir, node)?;
        let cluster = ClusterObjects::new(node, objects);
        let mut overrides = load_overrides(&notes);
        // To the cluster, the time for which the daemon was down was an outage.
        overrides.hold_ready_pods(&cluster);
        let overridden = overrides.apply(&cluster);

        let last_version = notes.get(Note::ResourceVersion.name()).and_then(|version| version.parse().ok());
        let served = cluster.all().iter().chain(&overridden.objects).map(|(id, object)| (id.clone(), object.clone()));
        let mut view = View::new(last_version.unwrap_or(0), served);
        view.damaged = disk.damaged().map(|(id, _)| id.clone()).collect();
        let gauge = |name, help, value: usize| {
            let gauge: Gauge = metrics.register(name, help, Gauge::default());
            gauge.set(value as i64);
            gauge
        };
        let store = Self {
            held_pods: gauge("edge_held_pods", "Pods whose endpoints this node overrides", overrides.pods.len()),
            damaged_objects: gauge("edge_damaged_objects", "Objects whose files cannot be read", view.damaged.len()),
            state: State { disk, cluster, notes, overrides, overridden }.into(),
            view: view.into(),
            changed: watch::Sender::default(),
            own_pods_changed: watch::Sender::default(),
        };
        store.save_overrides(&mut store.state.lock());
        Ok(store)
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    /// False before the hub's first transaction, and after [`Self::clear`].
    pub fn has_copy(&self) -> bool {
        self.view().has_copy()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Wakes when the cluster changes one of this node's pods, but not when an override does.
    pub fn own_pod_changes(&self) -> watch::Receiver<()> {
        self.own_pods_changed.subscribe()
    }

    /// Reads the cluster's objects, without the overrides.
    pub fn with_objects<T>(&self, read: impl FnOnce(&Objects) -> T) -> T {
        read(self.state.lock().cluster.all())
    }

    /// The hashes to report to the hub. That of a damaged object is inverted, so that the hub resends or deletes it.
    pub fn hashes(&self, include: impl Fn(&Id) -> bool) -> Vec<(Id, u64)> {
        let state = self.state.lock();
        let intact = state.cluster.all().iter().map(|(id, object)| (id, object.hash));
        let damaged = state.disk.damaged().map(|(id, hash)| (id, !hash));
        intact.chain(damaged).filter(|(id, _)| include(id)).map(|(id, hash)| (id.clone(), hash)).collect()
    }

    /// Applies changes from the cluster atomically. They are served only once they are on disk.
    pub fn commit(&self, changes: &Changes) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        block_in_place(|| {
            let state = &mut *self.state.lock();
            self.write(state, changes, &[])?;
            let mut affects_own_pod = false;
            for (id, object) in changes {
                let was_own_pod = state.cluster.own_pod(id).is_some();
                state.cluster.set(id, object.clone());
                affects_own_pod |= was_own_pod || state.cluster.own_pod(id).is_some();
            }
            self.reapply_overrides(state, changes);
            if affects_own_pod {
                self.own_pods_changed.send_replace(());
            }
            Ok(())
        })
    }

    /// Unlike a commit, the edit is served even if it cannot be saved: endpoints must follow the pods on a full disk too.
    pub fn edit_overrides<T>(&self, edit: impl FnOnce(&mut LocalOverrides, &ClusterObjects) -> T) -> T {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let before = state.overrides.clone();
            let result = edit(&mut state.overrides, &state.cluster);
            if state.overrides != before {
                self.save_overrides(state);
                self.reapply_overrides(state, &Changes::new());
            }
            result
        })
    }

    /// Sets one pod's override, at a cost that does not depend on the size of the copy. `update` is given the current
    /// override, and returns `None` to change nothing.
    pub fn override_pod(&self, id: &Id, update: impl FnOnce(Option<&PodOverride>) -> Option<PodOverride>) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let current = state.overrides.pods.get(id);
            let Some(new) = update(current).filter(|new| Some(new) != current) else { return };
            let name = format!("{POD_NOTE_PREFIX}{id}");
            state.notes.insert(name.clone(), serde_json::to_string(&new).unwrap_or_default());
            state.overrides.pods.insert(id.clone(), new);
            self.save_notes(state, &[&name]);
            let affected = state.overridden.update_pod(&state.overrides, &state.cluster, id);
            self.update_view(state, affected);
        });
    }

    pub fn note(&self, note: Note) -> Option<String> {
        self.state.lock().notes.get(note.name()).cloned()
    }

    pub fn set_note(&self, note: Note, text: String) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            if state.notes.get(note.name()) != Some(&text) {
                state.notes.insert(note.name().into(), text);
                self.save_notes(state, &[note.name()]);
            }
        });
    }

    /// Keeps resource versions rising after a wipe of the store, even on a node that has no real-time clock.
    pub fn observe_hub_time(&self, microseconds: u64) {
        if !self.has_copy() {
            self.view.write().advance_to(microseconds);
        }
    }

    /// Drops the copy. Clients see no deletions: the local API just stops answering from the copy.
    pub fn clear(&self) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            state.disk.erase_set_aside_index();
            if state.cluster.all().is_empty() {
                return;
            }
            state.cluster = ClusterObjects::new(&state.cluster.node, Objects::new());
            (state.overrides, state.overridden) = Default::default();
            state.notes.retain(|name, _| name == Note::ServerVersion.name());
            self.held_pods.set(0);
            self.damaged_objects.set(0);
            let version = self.view().version();
            *self.view.write() = View::new(version, std::iter::empty());
            self.changed.send_replace(());
            self.own_pods_changed.send_replace(());
            if let Err(error) = state.disk.erase() {
                tracing::warn!(%error, "cannot remove the store; remove the folder `store` by hand");
            }
            self.save_notes(state, &[]);
        });
    }

    /// Saves all overrides in one note, and deletes the notes of single pods.
    fn save_overrides(&self, state: &mut State) {
        let pod_notes: Notes = state.notes.extract_if(.., |name, _| name.starts_with(POD_NOTE_PREFIX)).collect();
        state.notes.insert(Note::Overrides.name().into(), serde_json::to_string(&state.overrides).unwrap_or_default());
        let changed_notes: Vec<&str> = pod_notes.keys().map(String::as_str).chain([Note::Overrides.name()]).collect();
        self.save_notes(state, &changed_notes);
    }

    fn save_notes(&self, state: &mut State, changed_notes: &[&str]) {
        if let Err(error) = self.write(state, &Changes::new(), changed_notes) {
            tracing::warn!(%error, "a local change is kept only in memory");
        }
    }

    fn write(&self, state: &mut State, changes: &Changes, changed_notes: &[&str]) -> Result<(), Error> {
        let version = self.view().version() + changes.len() as u64;
        state.notes.insert(Note::ResourceVersion.name().into(), version.to_string());
        let changed_notes = [changed_notes, &[Note::ResourceVersion.name()]].concat();
        let written = state.disk.write(state.cluster.all(), changes, &state.notes, &changed_notes);
        Ok(written.map_err(|error| format!("cannot write the store ({error}); free some space on its disk"))?)
    }

    fn reapply_overrides(&self, state: &mut State, changes: &Changes) {
        let before = std::mem::replace(&mut state.overridden, state.overrides.apply(&state.cluster));
        let affected = changes.keys().chain(before.objects.keys()).chain(state.overridden.objects.keys());
        self.update_view(state, affected.cloned().collect());
    }

    /// Brings these objects up to date in the view, and wakes the watches.
    fn update_view(&self, state: &State, affected: Vec<Id>) {
        let served = |id: &Id| state.overridden.objects.get(id).or_else(|| state.cluster.get(id)).cloned();
        let changes = affected.into_iter().map(|id| (id.clone(), served(&id))).collect();
        let damaged: BTreeSet<Id> = state.disk.damaged().map(|(id, _)| id.clone()).collect();
        self.damaged_objects.set(damaged.len() as i64);
        let mut view = self.view.write();
        view.apply(changes);
        view.damaged = damaged;
        drop(view);
        self.held_pods.set(state.overrides.pods.len() as i64);
        self.changed.send_replace(());
    }
}
