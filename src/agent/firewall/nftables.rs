//! Loads a [`Ruleset`] into the kernel, and notices when another program changes the table.
//!
//! The `nftables` crate builds the transactions, but does not run them: its helper has no deadline. The table is read
//! back as text, because the crate's types leave out changes that matter, such as the table flag `dormant`.

use std::{net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use nftables::batch::Batch;

use super::{
    program,
    ruleset::{self, Ruleset, TABLE},
};
use crate::{agent::error::HostError, api::reasons::agent::AgentReason};

const MAX_LOAD_ATTEMPTS: usize = 4;

pub struct Nftables {
    nft: PathBuf,
    loaded: Option<Loaded>,
}

struct Loaded {
    ruleset: Ruleset,
    /// How this machine's version of nft lists the ruleset.
    listing: String,
}

impl Nftables {
    pub fn find() -> Result<Self, HostError> {
        let missing =
            || HostError::new(AgentReason::RulesError, "the program nft is not on PATH; install the package nftables");
        Ok(Self { nft: program::find("nft").ok_or_else(missing)?, loaded: None })
    }

    /// Returns 1 if the table had to be changed, and 0 otherwise.
    pub fn ensure(&mut self, desired: &Ruleset) -> Result<usize, HostError> {
        let listing = match self.loaded.take() {
            Some(loaded) if loaded.ruleset != *desired => self.update_sets(&loaded, desired),
            Some(loaded) if self.list().as_ref() == Some(&loaded.listing) => {
                self.loaded = Some(loaded);
                return Ok(0);
            }
            _ => None,
        };
        let listing = if listing.is_some() { listing } else { self.replace_table(desired)? };
        self.loaded = listing.map(|listing| Loaded { ruleset: desired.clone(), listing });
        Ok(1)
    }

    pub fn remove(&self) -> Result<(), HostError> {
        self.apply(ruleset::delete_table())
    }

    /// Returns the new listing, or `None` if the table must be replaced: its rules differ, or it was tampered with.
    fn update_sets(&self, loaded: &Loaded, desired: &Ruleset) -> Option<String> {
        self.apply(desired.update_sets(&loaded.ruleset)?).ok()?;
        let listing = self.list()?;
        let (before, after) = (Listing::parse(&loaded.listing)?, Listing::parse(&listing)?);
        let is_as_desired = after.other_lines == before.other_lines && after.has_elements_of(desired);
        is_as_desired.then_some(listing)
    }

    /// Another program may change the table between a load and its listing. So a listing is returned only once two
    /// loads in a row agree on it.
    fn replace_table(&self, desired: &Ruleset) -> Result<Option<String>, HostError> {
        let (mut previous, has_typeof) = (None, self.has_typeof());
        for _ in 0..MAX_LOAD_ATTEMPTS {
            self.apply_as(desired.replace_table(), if has_typeof { with_typeof } else { std::convert::identity })?;
            let listing = self.list();
            if listing.is_some() && listing == previous {
                return Ok(listing);
            }
            previous = listing;
        }
        Ok(None)
    }

    /// Every nft that [`with_typeof`] is needed for understands it, and the earlier ones refuse it.
    fn has_typeof(&self) -> bool {
        let set = r#"{"set":{"family":"inet","table":"probe","name":"probe","type":"ipv4_addr"}}"#;
        let json = format!(r#"{{"nftables":[{{"table":{{"family":"inet","name":"probe"}}}},{set}]}}"#);
        program::run(&self.nft, &["--check", "--json", "--file", "-"], &with_typeof(json)).is_ok()
    }

    fn apply(&self, batch: Batch) -> Result<(), HostError> {
        self.apply_as(batch, std::convert::identity)
    }

    fn apply_as(&self, batch: Batch, rewrite: fn(String) -> String) -> Result<(), HostError> {
        let json = serde_json::to_string(&batch.to_nftables()).map(rewrite).map_err(|error| error.to_string());
        json.and_then(|json| program::run(&self.nft, &["--json", "--file", "-"], &json)).map(drop).map_err(|cause| {
            let remedy = "the agent needs NET_ADMIN, an nft with JSON support, and Linux 5.2 or later with nftables \
                          and its NAT modules";
            HostError::new(AgentReason::RulesError, format!("nft refuses the table inet {TABLE} ({cause}); {remedy}"))
        })
    }

    fn list(&self) -> Option<String> {
        program::run(&self.nft, &["list", "table", "inet", TABLE], "").ok()
    }
}

/// Declares the sets with `typeof`, which the `nftables` crate cannot express. When nft 1.1.3 creates a set from a plain
/// `type`, every older nft on the machine crashes, and with it a kube-proxy in nftables mode.
fn with_typeof(json: String) -> String {
    [("ipv4_addr", "ip"), ("ipv6_addr", "ip6")].into_iter().fold(json, |json, (type_, protocol)| {
        let of_field = format!(r#""type":{{"typeof":{{"payload":{{"protocol":"{protocol}","field":"daddr"}}}}}}"#);
        json.replace(&format!(r#""type":"{type_}""#), &of_field)
    })
}

/// The output of `nft list table`, split into the elements of the named sets and everything else.
#[derive(Default)]
struct Listing<'a> {
    /// Each range with the name of its set.
    elements: Vec<(&'a str, IpNet)>,
    other_lines: Vec<&'a str>,
}

impl<'a> Listing<'a> {
    /// `None` if an element is neither a prefix nor an address.
    fn parse(text: &'a str) -> Option<Self> {
        let (mut listing, mut set, mut is_in_elements) = (Self::default(), "", false);
        for line in text.lines().map(str::trim) {
            is_in_elements |= line.starts_with("elements = {");
            if !is_in_elements {
                set = line.strip_prefix("set ").map_or(set, |rest| rest.trim_end_matches(" {"));
                listing.other_lines.push(line);
                continue;
            }
            for element in line.trim_start_matches("elements = {").trim_end_matches(['}', ',']).split(',') {
                let element = element.trim();
                let range = element.parse().or_else(|_| element.parse::<IpAddr>().map(IpNet::from)).ok()?;
                listing.elements.push((set, range));
            }
            is_in_elements = !line.ends_with('}');
        }
        listing.elements.sort_unstable();
        Some(listing)
    }

    fn has_elements_of(&self, ruleset: &Ruleset) -> bool {
        let mut desired = Vec::new();
        for set in &ruleset.sets {
            desired.extend(set.ranges.iter().map(|range| (set.name, *range)));
        }
        desired.sort_unstable();
        self.elements == desired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::desired::NodeConfig;

    const LISTING: &str = "table inet moorline {
        set pods4 {
            elements = { 10.1.0.0/24, 10.2.0.7,
                         10.244.0.0/16 }
        }
        set pods6 {
            elements = { fd00:244:0:1::/64 }
        }
    }";

    #[test]
    fn a_listing_matches_only_with_the_same_elements() {
        let direct = ["10.1.0.0/24", "10.2.0.7/32"].map(|subnet| subnet.parse().unwrap());
        let routing = ruleset::Routing { direct: &direct, ..Default::default() };
        let ruleset = Ruleset::new(&NodeConfig::sample(), routing);
        let matches = |text: &str| Listing::parse(text).is_some_and(|listing| listing.has_elements_of(&ruleset));
        assert!(matches(LISTING));
        for (old, new) in [(" 10.2.0.7,", ""), ("10.2.0.7", "10.2.0.7-10.2.0.9"), ("pods6", "exempt6")] {
            assert!(!matches(&LISTING.replace(old, new)), "{old} replaced by {new}");
        }
    }

    #[test]
    fn elements_are_kept_apart_from_the_other_lines() {
        let other_lines = Listing::parse(LISTING).unwrap().other_lines;
        assert_eq!(other_lines, ["table inet moorline {", "set pods4 {", "}", "set pods6 {", "}", "}"]);
    }
}
