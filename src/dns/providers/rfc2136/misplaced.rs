//! Removes a name's records from its earlier zone, after a parent or a child of that zone has entered `zones`.

use std::collections::HashMap;

use super::{Rfc2136, records};
use crate::dns::{
    name::Name,
    providers::{Change, Error, Verb, registry::NameRecords},
    records::Type,
};

impl Rfc2136 {
    /// Adds what a transfer of `zone` has found to `held`, and sets apart the names that now belong to another zone.
    pub(super) fn add_found(
        &self,
        held: &mut HashMap<Name, NameRecords>,
        zone: &Name,
        found: HashMap<Name, NameRecords>,
    ) {
        for (name, records) in found {
            let is_in_place = self.zone_of(&name).as_ref() == Some(zone);
            let entry = held.entry(name).or_default();
            if is_in_place {
                *entry = NameRecords { misplaced: std::mem::take(&mut entry.misplaced), ..records };
            } else {
                entry.misplaced.push((zone.clone(), records));
            }
        }
    }

    /// The change that removes misplaced records, if one is due. It comes before any other change to the name.
    pub(super) fn plan_removal(&self, name: &Name, held: &NameRecords) -> Option<(Verb, NameRecords)> {
        // A listed child zone needs its delegation in the parent, although no binding may ask for NS records there.
        let is_delegation = held.misplaced.iter().any(|(_, records)| records.set(name, Type::Ns).is_some());
        let is_needed = is_delegation && self.zones.contains(name) && !self.is_deleting;
        (!held.misplaced.is_empty() && !is_needed)
            .then(|| (Verb::Withdraw, NameRecords { misplaced: Vec::new(), ..held.clone() }))
    }

    /// Carries out a change from [`Self::plan_removal`]. A refusal must not hold up the name in its present zone.
    pub(super) async fn remove_misplaced(
        &mut self,
        Change { name, old, .. }: &Change<NameRecords>,
    ) -> Result<(), Error> {
        for (zone, old) in &old.misplaced {
            let Ok(Some((verb, new))) = self.registry.plan(name, old, None) else { continue };
            let change = Change { name: name.clone(), verb, old: old.clone(), new };
            match self.update(zone, |update| records::write(&change, update)).await {
                Ok(true) => {}
                Err(down @ Error::Down(_)) => return Err(down),
                Ok(false) | Err(Error::Rejected(_)) => {
                    tracing::warn!(%name, %zone, "the server refuses to remove a name from its earlier zone");
                }
            }
        }
        Ok(())
    }
}

pub fn is_removal(change: &Change<NameRecords>) -> bool {
    change.new.misplaced.len() < change.old.misplaced.len()
}
