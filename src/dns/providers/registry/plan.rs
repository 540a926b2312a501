//! Plans what a name should hold, given who owns what there.

use super::{
    MARKER_TTL, NameRecords, RecordData, RecordSet, Registry,
    conflict::{self, conflict},
    external_dns,
    marker::{self, Marker},
};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::{self, Name},
        providers::{DesiredRecords, Planned, Verb, held_by},
        records::{ProviderError, Type},
    },
};

/// The desired record sets of a name. A provider may fit them to what it can store before they are planned.
pub struct Wanted<'a> {
    pub desired: &'a DesiredRecords,
    pub sets: Vec<RecordSet>,
    /// The provider answers with the addresses of a CNAME's target, so other records may stand beside the CNAME.
    pub flattens_cname: bool,
}

impl<'a> Wanted<'a> {
    pub fn new(name: &Name, desired: &'a DesiredRecords) -> Self {
        let sets = desired.records.sets().map(|(type_, values)| {
            let data = values.iter().cloned().map(RecordData::Value).collect();
            RecordSet { name: name.to_string(), type_, ttl: desired.records.ttl, proxied: false, data }
        });
        Self { desired, sets: sets.collect(), flattens_cname: false }
    }

    pub fn has(&self, type_: Type) -> bool {
        self.sets.iter().any(|set| set.type_ == type_)
    }

    pub fn has_whole_sets(&self) -> bool {
        self.sets.iter().any(|set| set.type_.is_whole_set())
    }

    pub fn is_shared(&self) -> bool {
        self.desired.records.options.shared_across_clusters
    }

    /// Whether publishing these sets takes over an earlier owner's set of this type.
    pub fn replaces(&self, type_: Type) -> bool {
        if type_.is_whole_set() { self.has_whole_sets() } else { self.has(type_) }
    }
}

/// The markers at a name.
#[derive(Default)]
struct Owners {
    /// Ours, and those that we take over.
    taken: Vec<Marker>,
    /// Those of the other clusters that share the name.
    peers: Vec<Marker>,
    /// What stays of the markers that we take over, because we do not replace those types.
    remainders: Vec<Marker>,
}

impl Owners {
    /// Returns the records without the taken markers, and without the values that only those list.
    fn without_taken(&self, name: &Name, held: &NameRecords) -> NameRecords {
        let mut rest = held.clone();
        let owns = |markers: &[Marker], type_, data: &RecordData| markers.iter().any(|marker| marker.owns(type_, data));
        let stays = |type_, data: &RecordData| owns(&self.peers, type_, data) || owns(&self.remainders, type_, data);
        rest.remove(name, |type_, data| owns(&self.taken, type_, data) && !stays(type_, data));
        rest.sets.shrink_to_fit();
        self.remove_taken_markers(name, &mut rest);
        rest
    }

    fn remove_taken_markers(&self, name: &Name, records: &mut NameRecords) {
        for place in marker::places(name) {
            records.remove(&place, |_, data| {
                let marker = data.txt_content().and_then(|text| Marker::parse(&text));
                marker.is_some_and(|marker| self.taken.iter().any(|taken| taken.has_same_writer(&marker)))
            });
        }
    }
}

/// The part of an earlier owner's marker that covers the records which `wanted` does not replace, if there are any.
fn remainder(marker: &Marker, name: &Name, held: &NameRecords, wanted: &Wanted) -> Option<Marker> {
    let mut rest = marker.clone();
    rest.types.retain(|type_| !wanted.replaces(*type_));
    let values = values_of(held.at(name).filter(|set| !wanted.replaces(set.type_)));
    rest.values = values.filter(|digest| marker.values.contains(digest)).collect();
    (!rest.types.is_empty() || !rest.values.is_empty()).then_some(rest)
}

/// The digests of all values in the sets.
fn values_of<'a>(sets: impl Iterator<Item = &'a RecordSet>) -> impl Iterator<Item = String> {
    let values = sets.flat_map(|set| set.data.iter().filter_map(|data| data.meaning(set.type_)));
    values.map(|value| marker::value_digest(&value))
}

/// Adds the markers at `place`, with the TTL that the set there had.
fn add_markers<'a>(
    markers: impl IntoIterator<Item = &'a Marker>,
    place: &str,
    held: &NameRecords,
    new: &mut NameRecords,
) {
    let ttl = held.set(place, Type::Txt).map_or(MARKER_TTL, |set| set.ttl);
    for text in markers.into_iter().flat_map(Marker::texts) {
        new.add(place, Type::Txt, ttl, RecordData::txt(&text));
    }
}

impl Registry {
    /// See [`crate::dns::providers::Provider::plan`].
    pub fn plan(&self, name: &Name, held: &NameRecords, wanted: Option<Wanted>) -> Planned<NameRecords> {
        let Some(wanted) = wanted else { return Ok(self.release(name, held)) };
        if let Some(error) = &held.hidden {
            return Err(ProviderError::clone(error));
        }
        let place = if wanted.has(Type::Ns) { marker::delegation_place(name) } else { marker::place(name) };
        if place.len() > name::MAX_BYTES {
            let room = name::MAX_BYTES + name.len() - place.len();
            let message = format!("The name leaves no room for its marker. Shorten it to {room} bytes.");
            return Err(ProviderError::new(DnsReason::InvalidName, message));
        }
        let owners = match self.owners(name, held, &wanted) {
            Ok(owners) => owners,
            Err(error) => return self.withdraw_unwanted(name, held, &wanted).map(Some).ok_or(error),
        };
        let mut new = owners.without_taken(name, held);
        let adopts = self.adopt_from_external_dns(name, &wanted, &mut new)?;
        let own = owners.taken.iter().find(|marker| marker.has_same_writer(&self.own));
        let has_whole_sets = |marker: &Marker| {
            let mut sets = held.at(name).filter(|set| set.type_.is_whole_set());
            !marker.types.is_empty() || sets.any(|set| set.data.iter().any(|data| marker.owns(set.type_, data)))
        };
        conflict::check(name, &new, &wanted, own.into_iter().chain(&owners.peers).any(has_whole_sets))?;

        let marker = self.add_sets(&wanted, &owners.peers, &mut new);
        add_markers(owners.remainders.iter().chain([&marker]), &place, held, &mut new);
        let is_adopted = |taken: &Marker| Some(taken) != own && !owners.remainders.contains(taken);
        let verb = match own {
            _ if adopts || owners.taken.iter().any(is_adopted) => Verb::Adopt,
            Some(_) => Verb::Change,
            None => Verb::Create,
        };
        Ok((!new.has_same_sets(held)).then_some((verb, new)))
    }

    /// Sorts the name's markers. Fails if one belongs to an owner with whom the name can be neither shared nor taken.
    fn owners(&self, name: &Name, held: &NameRecords, wanted: &Wanted) -> Result<Owners, ProviderError> {
        let unreadable = |place| conflict(format!("{place} holds a marker that this release cannot read. Remove it."));
        let mut owners = Owners::default();
        for marker in held.markers(name).map_err(unreadable)? {
            if marker.owner == self.own.owner {
                // If another DnsProvider of this cluster wrote the name, it is free unless a binding uses it there.
                let mut others = wanted.desired.other_providers.iter();
                if let Some(other) = others.find(|other| Marker::new("", other).provider == marker.provider) {
                    return Err(held_by(other));
                }
                owners.taken.push(marker);
            } else if self.share_with.contains(&marker.owner) {
                self.check_peer(&marker, wanted)?;
                owners.peers.push(marker);
            } else if wanted.is_shared() && !self.may_adopt(&marker.owner) {
                let owner = &marker.owner;
                let remedy = "To share the name, add that ID to the DnsProvider's shareWith.";
                return Err(conflict(format!("The name belongs to Moorline with the owner ID {owner:?}. {remedy}")));
            } else {
                self.check_adoptable("Moorline", &marker.owner)?;
                owners.taken.push(marker);
            }
        }
        let earlier = owners.taken.iter().filter(|marker| !marker.has_same_writer(&self.own));
        owners.remainders = earlier.filter_map(|marker| remainder(marker, name, held, wanted)).collect();
        Ok(owners)
    }

    /// For a name that was shared and no longer may be. We add nothing to it, but a failed node's address must not stay.
    /// The other values do, because the clusters whose consent is missing may be gone.
    fn withdraw_unwanted(&self, name: &Name, held: &NameRecords, wanted: &Wanted) -> Option<(Verb, NameRecords)> {
        let mut owners = self.own_and_others(name, held)?;
        let own = owners.taken.first().filter(|own| own.shared_with.is_some())?;
        let values = values_of(wanted.sets.iter()).filter(|digest| own.values.contains(digest)).collect();
        owners.remainders = vec![Marker { values, ..own.clone() }];
        if owners.remainders == owners.taken {
            return None;
        }
        let mut new = owners.without_taken(name, held);
        add_markers(&owners.remainders, &marker::place(name), held, &mut new);
        Some((Verb::Withdraw, new))
    }

    /// Takes only our own marker.
    fn own_and_others(&self, name: &Name, held: &NameRecords) -> Option<Owners> {
        let (taken, peers) = held.markers(name).ok()?.into_iter().partition(|marker| marker.has_same_writer(&self.own));
        Some(Owners { taken, peers, remainders: Vec::new() })
    }

    /// Sharing needs the consent of both bindings and of both providers.
    fn check_peer(&self, peer: &Marker, wanted: &Wanted) -> Result<(), ProviderError> {
        let remedy = match &peer.shared_with {
            _ if !wanted.is_shared() => "set sharedAcrossClusters in this binding".into(),
            None => "set sharedAcrossClusters in that cluster's binding too".into(),
            Some(owners) if !owners.contains(&marker::digest(&self.own.owner)) => {
                format!("add {:?} to shareWith in that cluster's DnsProvider", self.own.owner)
            }
            Some(_) => return Ok(()),
        };
        let owner = &peer.owner;
        Err(conflict(format!("The cluster with the owner ID {owner:?} has this name. To share it, {remedy}.")))
    }

    fn check_adoptable(&self, tool: &str, owner: &str) -> Result<(), ProviderError> {
        if self.may_adopt(owner) {
            return Ok(());
        }
        Err(conflict(format!(
            "The name belongs to {tool} with the owner ID {owner:?}. To take it over, add that ID to adopt.owners."
        )))
    }

    /// Removes external-dns's sets that the wanted sets replace, and their markers. Returns whether there were any.
    fn adopt_from_external_dns(
        &self,
        name: &Name,
        wanted: &Wanted,
        new: &mut NameRecords,
    ) -> Result<bool, ProviderError> {
        let replaced = new.at(name).filter(|set| wanted.replaces(set.type_));
        let marked: Vec<_> =
            replaced.map(|set| (set.type_, external_dns::markers_of(&self.adoption, set, new))).collect();
        let mut adopts = false;
        for (type_, markers) in marked {
            for (place, marker, owner) in markers {
                self.check_adoptable("external-dns", &owner)?;
                new.remove(&place, |_, data| *data == marker);
                new.remove(name, |other, data| other == type_ && external_dns::owner_of(data).is_none());
                adopts = true;
            }
        }
        Ok(adopts)
    }

    /// Adds the wanted sets to `new`, and returns the marker that covers them.
    fn add_sets(&self, wanted: &Wanted, peers: &[Marker], new: &mut NameRecords) -> Marker {
        let mut marker = self.own.clone();
        if wanted.is_shared() {
            marker.shared_with = Some(self.share_with.iter().map(|owner| marker::digest(owner)).collect());
        }
        for set in &wanted.sets {
            if set.type_.is_whole_set() && !wanted.is_shared() {
                marker.types.push(set.type_);
                new.sets.push(set.clone());
                continue;
            }
            let others = new.set(&set.name, set.type_).into_iter().flat_map(|others| &others.data);
            let others: Vec<_> = others.filter_map(|data| data.meaning(set.type_)).collect();
            for value in set.data.iter().filter_map(|data| data.meaning(set.type_)) {
                let is_there = others.contains(&value);
                // A value that a stranger had first stays theirs, so that it outlives the binding.
                if !is_there || peers.iter().any(|peer| peer.owns_value(&value)) {
                    marker.values.insert(marker::value_digest(&value));
                }
                // A set that has others' values keeps its TTL, or two writers would take turns changing it.
                if !is_there {
                    new.add(&set.name, set.type_, set.ttl, RecordData::Value(value));
                }
            }
        }
        marker
    }

    /// Gives up a name. `None` if we have nothing there.
    fn release(&self, name: &Name, held: &NameRecords) -> Option<(Verb, NameRecords)> {
        let owners = self.own_and_others(name, held)?;
        let own = owners.taken.first()?;
        match &self.hand_back_to {
            // external-dns owns whole sets, and would take the other clusters' addresses with them.
            Some(owner) if owners.peers.iter().all(|peer| peer.shared_with.is_none()) => {
                let mut new = held.clone();
                owners.remove_taken_markers(name, &mut new);
                for set in held.at(name).filter(|set| set.data.iter().all(|data| own.owns(set.type_, data))) {
                    self.mark_for_external_dns(set, owner, &mut new);
                }
                Some((Verb::HandBack, new))
            }
            _ => Some((Verb::Delete, owners.without_taken(name, held))),
        }
    }

    fn mark_for_external_dns(&self, set: &RecordSet, owner: &str, new: &mut NameRecords) {
        let mut places = external_dns::places_of(&self.adoption, set);
        // With no prefix, today's marker for the apex would be outside the zone, so the older format is used there.
        places.retain(|place| self.can_store(place) && (*place != set.name || set.type_ != Type::Cname));
        let Some(place) = places.first() else { return };
        new.remove(place, |_, data| external_dns::owner_of(data).is_some());
        new.add(place, Type::Txt, MARKER_TTL, external_dns::marker_for(owner));
    }
}
