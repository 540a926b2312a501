//! The record sets that a change removes and adds, and a safe order for them where a write is not atomic.

use super::{NameRecords, RecordSet, marker};
use crate::dns::{name::Name, providers::Change, records::Type};

impl Change<NameRecords> {
    fn is_marker(&self, set: &RecordSet) -> bool {
        set.name != *self.name && marker::places(&self.name).contains(&set.name)
    }

    /// The sets to delete. An unchanged marker is deleted and added again, so that the server rejects the change if
    /// someone else has taken the name meanwhile.
    pub fn removed(&self) -> impl Iterator<Item = &RecordSet> {
        self.old.sets.iter().filter(|set| !self.new.sets.contains(set) || self.is_marker(set))
    }

    /// The sets to create, including an unchanged marker.
    pub fn added(&self) -> impl Iterator<Item = &RecordSet> {
        self.new.sets.iter().filter(|set| !self.old.sets.contains(set) || self.is_marker(set))
    }

    /// Whether the name is shared across clusters, before or after the change.
    pub fn is_shared(&self) -> bool {
        let markers = [&self.old, &self.new].into_iter().flat_map(|held| held.markers(&self.name).unwrap_or_default());
        markers.into_iter().any(|marker| marker.shared_with.is_some())
    }
}

/// The states that lead from `old` to `new`, of which the last is `new`. In each, a marker covers every record of
/// ours, so a change that stops halfway can be finished later.
pub fn stages(name: &Name, old: &NameRecords, new: &NameRecords) -> [NameRecords; 4] {
    let is_at_name = |set: &RecordSet| set.name == **name;
    let mut both_markers = old.clone();
    for set in new.sets.iter().filter(|set| !is_at_name(set)) {
        for data in &set.data {
            both_markers.add(&set.name, set.type_, set.ttl, data.clone());
        }
    }
    // A server refuses a CNAME beside other records, so those must be gone first.
    let mut cleared = both_markers.clone();
    if old.set(name, Type::Cname).is_some() != new.set(name, Type::Cname).is_some() {
        cleared.sets.retain(|set| !is_at_name(set) || new.set(name, set.type_).is_some());
    }
    let mut new_records = cleared.clone();
    new_records.sets.retain(|set| !is_at_name(set));
    new_records.sets.extend(new.at(name).cloned());
    [both_markers, cleared, new_records, new.clone()]
}
