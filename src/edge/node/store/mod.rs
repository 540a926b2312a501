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
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::watch, task::block_in_place};
use view::View;

use super::{
    objects::{Changes, ClusterObjects, Members, Objects},
    overrides::{Circumstances, LocalOverrides, Overlay, OverriddenObjects, PodOverride, PodStates},
    site::Neighbours,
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
    TokenDigests,
    ServerVersion,
    Neighbours,
    Incomplete,
    Checkpoint,
}

impl Note {
    /// The key on disk.
    fn name(self) -> &'static str {
        match self {
            Self::ResourceVersion => "resourceVersion",
            Self::Overrides => "overlay",
            Self::Tokens => "tokens",
            Self::TokenDigests => "tokenDigests/1",
            Self::ServerVersion => "serverVersion",
            Self::Neighbours => "neighbours/1",
            Self::Incomplete => "incomplete/1",
            Self::Checkpoint => "checkpoint/1",
        }
    }
}

pub struct Store {
    /// Locked during disk writes. The view has its own lock, so that reads never wait for the disk.
    state: Mutex<State>,
    view: RwLock<View>,
    changed: watch::Sender<()>,
    own_pods_changed: watch::Sender<()>,
    members: watch::Sender<Members>,
    held_pods: Gauge,
    damaged_objects: Gauge,
}

struct State {
    disk: Disk,
    cluster: ClusterObjects,
    notes: Notes,
    overrides: LocalOverrides,
    circumstances: Circumstances,
    /// Always what follows from `cluster`, `overrides` and `circumstances`.
    overridden: OverriddenObjects,
}

/// The default stands in for a note that is missing or unreadable.
fn decode_note<T: DeserializeOwned + Default>(notes: &Notes, note: Note) -> T {
    notes.get(note.name()).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

fn load_overrides(notes: &Notes) -> LocalOverrides {
    let mut overrides: LocalOverrides = decode_note(notes, Note::Overrides);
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
    pub fn open(
        state_dir: &StateDir,
        node: &str,
        boot_id: &str,
        mut circumstances: Circumstances,
        metrics: &Metrics,
    ) -> Result<Self, Error> {
        let (disk, objects, notes) = Disk::open(state_dir, node)?;
        let cluster = ClusterObjects::new(node, objects);
        let mut overrides = load_overrides(&notes);
        // To the cluster, the time for which the daemon was down was an outage.
        overrides.hold_ready_pods(&cluster);
        // After a reboot the kubelet starts pods at once, and it takes seconds to find out that the uplink is dead.
        circumstances.is_offline = overrides.observe_boot(&cluster, boot_id);
        circumstances.neighbours = decode_note::<Neighbours>(&notes, Note::Neighbours).words();
        let overridden =
            OverriddenObjects::new(Overlay { cluster: &cluster, overrides: &overrides, circumstances: &circumstances });

        let last_version = notes.get(Note::ResourceVersion.name()).and_then(|version| version.parse().ok());
        let served = cluster.all().iter().chain(&overridden.objects).map(|(id, object)| (id.clone(), object.clone()));
        let mut view = View::new(last_version.unwrap_or(0), served);
        view.damaged = disk.damaged().map(|(id, _)| id.clone()).collect();
        view.incomplete = decode_note(&notes, Note::Incomplete);
        view.resume_from(decode_note(&notes, Note::Checkpoint));
        let gauge = |name, help, value: usize| {
            let gauge: Gauge = metrics.register(name, help, Gauge::default());
            gauge.set(value as i64);
            gauge
        };
        let store = Self {
            held_pods: gauge("edge_held_pods", "Pods whose endpoints this node overrides", overrides.pods.len()),
            damaged_objects: gauge("edge_damaged_objects", "Objects whose files cannot be read", view.damaged.len()),
            members: watch::Sender::new(cluster.members.clone()),
            state: State { disk, cluster, notes, overrides, circumstances, overridden }.into(),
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

    pub fn members(&self) -> watch::Receiver<Members> {
        self.members.subscribe()
    }

    /// The addresses and the readiness of this node's pods.
    pub fn pod_states(&self) -> PodStates {
        let state = block_in_place(|| self.state.lock());
        state.overrides.pod_states(&state.cluster)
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
        let incomplete = self.view().incomplete.clone();
        self.commit_leaving(changes, incomplete)
    }

    /// Like [`Self::commit`], and records with the changes which lists still lack an object.
    pub fn commit_leaving(&self, changes: &Changes, incomplete: BTreeSet<String>) -> Result<(), Error> {
        let has_same_gaps = self.view().incomplete == incomplete;
        if changes.is_empty() && has_same_gaps {
            return Ok(());
        }
        block_in_place(|| {
            let state = &mut *self.state.lock();
            if has_same_gaps {
                self.write(state, changes, &[])?;
            } else {
                let (name, old_notes) = (Note::Incomplete.name(), state.notes.clone());
                state.notes.insert(name.into(), serde_json::to_string(&incomplete)?);
                self.write(state, changes, &[name]).inspect_err(|_| state.notes = old_notes)?;
                self.view.write().incomplete.extend(incomplete.iter().cloned());
            }
            let mut affects_own_pod = false;
            for (id, object) in changes {
                let was_own_pod = state.cluster.own_pods.contains_key(id);
                state.cluster.set(id, object.clone());
                affects_own_pod |= was_own_pod || state.cluster.own_pods.contains_key(id);
            }
            self.reapply_overrides(state, changes);
            self.view.write().incomplete = incomplete;
            if *self.members.borrow() != state.cluster.members {
                self.members.send_replace(state.cluster.members.clone());
            }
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

    pub fn edit_circumstances(&self, edit: impl FnOnce(&mut Circumstances)) {
        block_in_place(|| {
            let state = &mut *self.state.lock();
            let before = state.circumstances.clone();
            edit(&mut state.circumstances);
            if state.circumstances != before {
                self.reapply_overrides(state, &Changes::new());
            }
        });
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
            let State { cluster, overrides, circumstances, overridden, .. } = state;
            let affected = overridden.update_pod(Overlay { cluster, overrides, circumstances }, id);
            self.update_view(state, affected);
        });
    }

    pub fn note(&self, note: Note) -> Option<String> {
        self.state.lock().notes.get(note.name()).cloned()
    }

    pub fn json_note<T: DeserializeOwned + Default>(&self, note: Note) -> T {
        decode_note(&self.state.lock().notes, note)
    }

    pub fn set_json_note(&self, note: Note, value: &impl Serialize) {
        self.set_note(note, serde_json::to_string(value).unwrap_or_default());
    }

    /// Lets watches resume after the daemon's next start.
    pub fn save_checkpoint(&self) {
        if self.has_copy() {
            let checkpoint = self.view().checkpoint();
            self.set_json_note(Note::Checkpoint, &checkpoint);
        }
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
            let boot_id = std::mem::take(&mut state.overrides.boot_id);
            (state.overrides, state.overridden) =
                (LocalOverrides { boot_id, ..Default::default() }, Default::default());
            self.members.send_replace(Members::new());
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
            self.save_overrides(state);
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
        let State { cluster, overrides, circumstances, overridden, .. } = state;
        let before =
            std::mem::replace(overridden, OverriddenObjects::new(Overlay { cluster, overrides, circumstances }));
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
