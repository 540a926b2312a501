//! Removes a name's records from its earlier zone, after a parent or a child of that zone has entered `zones`.
//!
//! The records go only once the name is in order in its present zone, so that a move that fails takes no name away.

use std::collections::HashMap;

use super::{Rfc2136, records};
use crate::dns::{
    name::Name,
    providers::{Change, Error, Verb, registry::NameRecords},
    records::Type,
};

/// What a transfer has found, by name.
pub type Found = HashMap<Name, NameRecords>;

/// Joins the zones that were transferred, and sets apart the records of names that now belong to another zone.
pub fn merge(transfers: Vec<(Name, Found)>, zone_of: impl Fn(&Name) -> Option<Name>) -> Found {
    let transferred: Vec<_> = transfers.iter().map(|(zone, _)| zone.clone()).collect();
    let mut held = Found::new();
    for (zone, found) in transfers {
        for (name, records) in found {
            // An entry would say that the name's present zone has nothing, which only a transfer of it can tell.
            let Some(present_zone) = zone_of(&name).filter(|zone| transferred.contains(zone)) else { continue };
            let entry = held.entry(name).or_default();
            if present_zone == zone {
                *entry = NameRecords { misplaced: std::mem::take(&mut entry.misplaced), ..records };
            } else {
                entry.misplaced.push((zone.clone(), records));
            }
        }
    }
    held
}

impl Rfc2136 {
    /// Extends what is `planned` for the name in its present zone with the removal of its misplaced records.
    pub(super) fn with_removal(
        &self,
        name: &Name,
        held: &NameRecords,
        is_wanted: bool,
        planned: Option<(Verb, NameRecords)>,
    ) -> Option<(Verb, NameRecords)> {
        // A listed child zone needs its delegation in the parent, although no binding may ask for NS records there.
        let is_delegation = held.misplaced.iter().any(|(_, records)| records.set(name, Type::Ns).is_some());
        if is_delegation && self.zones.contains(name) && !self.is_deleting {
            return planned;
        }
        let Some((release, _)) = held.misplaced.iter().find_map(|(_, records)| self.release(name, records)) else {
            return planned;
        };
        let (verb, new) = planned.unwrap_or_else(|| (if is_wanted { Verb::Change } else { release }, held.clone()));
        Some((verb, NameRecords { misplaced: Vec::new(), ..new }))
    }

    fn release(&self, name: &Name, records: &NameRecords) -> Option<(Verb, NameRecords)> {
        self.registry.plan(name, records, None).ok()?
    }

    /// Carries out the removal that [`Self::with_removal`] has added to a change, if any. A refusal is no failure of
    /// the name, and the next resync tries again.
    pub(super) async fn remove_misplaced(
        &mut self,
        Change { name, old, new, .. }: &Change<NameRecords>,
    ) -> Result<(), Error> {
        for (zone, old) in old.misplaced.iter().filter(|_| new.misplaced.is_empty()) {
            let Some((verb, new)) = self.release(name, old) else { continue };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dns::providers::registry::RecordData;

    #[test]
    fn a_name_is_listed_only_if_its_present_zone_was_transferred() {
        let [parent, child, name] = ["test", "child.test", "web.child.test"].map(|name| Name::parse(name).unwrap());
        let in_zone = |zone: &Name| {
            let mut records = NameRecords::default();
            records.add(&name, Type::Txt, 1, RecordData::txt(zone));
            (zone.clone(), Found::from([(name.clone(), records)]))
        };
        let listed = |transfers| merge(transfers, |_| Some(child.clone())).get(&name).map(NameRecords::describe);
        assert_eq!(listed(vec![in_zone(&parent)]), None);
        let both = [r#"web.child.test 1 TXT "child.test""#, r#"web.child.test 1 TXT "test" (in the zone test)"#];
        for order in [[&parent, &child], [&child, &parent]] {
            assert_eq!(listed(order.map(in_zone).into()).unwrap(), both);
        }
    }
}
