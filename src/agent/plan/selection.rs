//! Finds the uplink of a node for which no single interface is named.
//!
//! A fallback is only for the first choice. After that the node leaves its uplink only for one that ranks higher,
//! so that pod traffic never moves to a public interface because a VPN is down.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{
    interfaces::could_be_uplink,
    uplink::{Link, Survey, Uplink},
};
use crate::{
    agent::{
        fault::Fault,
        wanted::{Family, Local},
    },
    settings::iface::IfacePattern,
    wellknown::agent_report::MAX_ADDRESSES,
};

/// The uplink that a family last used. It is part of the saved state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastUplink {
    /// Empty if the uplink is known only from the Node's annotations.
    pub name: String,
    /// The interface's addresses, the one in use first.
    pub addresses: Vec<IpAddr>,
}

impl LastUplink {
    pub fn of(survey: &Survey, local: &Local, uplink: &Uplink) -> Self {
        let on_link = survey.holder(uplink.address).into_iter().flat_map(|link| survey.addresses_of(link));
        let is_listed = |address: IpAddr| local.node_addresses.contains(&address);
        let stable = on_link.filter(|held| held.lasting || is_listed(held.net.addr()));
        let mut addresses: Vec<_> = stable.map(|held| held.net.addr()).chain([uplink.address]).collect();
        addresses.sort_by_key(|address| (*address != uplink.address, !is_listed(*address), *address));
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES);
        Self { name: uplink.name.clone(), addresses }
    }
}

/// Why an interface is chosen, the best first. Each number is a position in a list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// With `agent.ifaces`: the Node's annotation names an address of this family, or else of the other.
    Annotated {
        is_other_family: bool,
    },
    Listed(usize),
    /// A Node often lists one family only. The other is then likely to be on the same interface.
    NodeAddress {
        is_other_family: bool,
        position: usize,
    },
    DefaultRoute,
}

/// `None` if `agent.ifaces` rules the interface out.
fn rank(local: &Local, family: Family, name: &str, addresses: &[IpAddr]) -> Option<Rank> {
    let best_among = |wanted: &[IpAddr]| {
        let held = wanted.iter().enumerate().filter(|(_, address)| addresses.contains(address));
        held.map(|(position, address)| (Family::of(*address) != family, position)).min()
    };
    if local.ifaces.is_empty() {
        return Some(match best_among(&local.node_addresses) {
            Some((is_other_family, position)) => Rank::NodeAddress { is_other_family, position },
            None => Rank::DefaultRoute,
        });
    }
    match best_among(&local.annotated_addresses) {
        Some((is_other_family, _)) => Some(Rank::Annotated { is_other_family }),
        None => local.ifaces.iter().position(|pattern| pattern.matches(name, addresses)).map(Rank::Listed),
    }
}

struct Candidate<'a> {
    link: &'a Link,
    address: IpAddr,
    rank: Rank,
    is_last: bool,
}

/// The best first.
fn candidates<'a>(survey: &'a Survey, local: &Local, family: Family, last: Option<&LastUplink>) -> Vec<Candidate<'a>> {
    let default_link =
        survey.default_routes.iter().find(|(of, _)| *of == family).and_then(|(_, index)| survey.link(*index));
    let candidate = |holder: &'a Link| {
        let addresses: Vec<_> = survey.addresses_of(holder).map(|held| held.net.addr()).collect();
        let is_last = last.is_some_and(|last| {
            last.name == holder.name || last.addresses.first().is_some_and(|used| addresses.contains(used))
        });
        let rank = rank(local, family, &holder.name, &addresses)?;
        let mut preferred = local.node_addresses.clone();
        match rank {
            Rank::DefaultRoute if !is_last && default_link != Some(holder) => return None,
            Rank::Listed(_) if !could_be_uplink(holder) => return None,
            Rank::Listed(position) if let Some(IfacePattern::Range(range)) = local.ifaces.get(position) => {
                preferred.retain(|address| range.contains(address) || Family::of(range.addr()) != family);
                let lasting = survey.addresses_of(holder).filter(|held| held.lasting).map(|held| held.net.addr());
                preferred.extend(lasting.chain(addresses).filter(|address| range.contains(address)));
            }
            _ => {}
        }
        // A routed machine keeps its address on the loopback interface, which leads nowhere.
        let link = if holder.loopback { default_link? } else { holder };
        Some(Candidate { link, address: survey.address_on(holder, family, &preferred)?, rank, is_last })
    };
    let mut candidates: Vec<_> = survey.links.iter().filter_map(candidate).collect();
    candidates.sort_by_key(|each| (each.rank, !each.is_last, !local.node_addresses.contains(&each.address)));
    candidates
}

pub fn select<'a>(
    survey: &'a Survey,
    local: &Local,
    family: Family,
    last: Option<&LastUplink>,
) -> Result<(&'a Link, IpAddr), Fault> {
    let candidates = candidates(survey, local, family, last);
    let last = last.and_then(|last| Some((last, rank(local, family, &last.name, &last.addresses)?)));
    // A cloud provider may drop a VPN's address from the Node, which leaves the ExternalIP as the best one.
    let is_by_external_ip = |candidate: &Candidate| match candidate.rank {
        Rank::NodeAddress { position, .. } => {
            local.node_addresses.get(position).is_some_and(|address| local.external_addresses.contains(address))
        }
        _ => false,
    };
    let is_allowed = |candidate: &&Candidate| match last {
        Some((_, last_rank)) => candidate.is_last || (candidate.rank < last_rank && !is_by_external_ip(candidate)),
        None => true,
    };
    if let Some(chosen) = candidates.iter().find(is_allowed) {
        return Ok((chosen.link, chosen.address));
    }
    let message = if let Some((LastUplink { name, addresses }, _)) = last {
        let address = addresses.first().map(IpAddr::to_string).unwrap_or_default();
        let uplink =
            if name.is_empty() { format!("with the address {address}") } else { format!("{name} ({address})") };
        let key = family.pick("node-public-ip", "node-public-ipv6");
        format!(
            "the uplink {uplink} is gone or has no {family} address, and pod traffic waits for it; bring it back, or \
             put another interface's address in the Node's annotation flannel.alpha.coreos.com/{key}"
        )
    } else if local.ifaces.is_empty() {
        format!(
            "found no {family} address on the interface of the Node's address or of the default route; \
             give it one, or name another with --iface"
        )
    } else {
        let names = survey.names();
        format!(
            "no interface with an {family} address matches network.agent.ifaces; add one of this machine's ({names})"
        )
    };
    Err(Fault::new("NoUplink", message))
}

#[cfg(test)]
mod tests {
    use super::{super::uplink::choose, *};

    const PUBLIC: &str = "eth0 203.0.113.10/24";
    const BOTH: &str = "eth0 203.0.113.10/24; wg0 10.8.0.10/24";

    /// The Node's addresses are marked `@` if they are from its annotation, and `+` if they are external.
    fn local(addresses: &str, ifaces: &str) -> Local {
        let marked = |mark: &'static str| {
            let words = addresses.split_whitespace().filter(move |word| word.starts_with(mark));
            words.map(|word| word.trim_start_matches(['@', '+']).parse().unwrap()).collect()
        };
        Local {
            node_addresses: marked(""),
            annotated_addresses: marked("@"),
            external_addresses: marked("+"),
            ifaces: ifaces.split_whitespace().map(|entry| entry.parse().unwrap()).collect(),
            ..Local::sample()
        }
    }

    /// Goes through the states of a machine and its Node's addresses, and returns the last choice.
    fn after(ifaces: &str, states: &[(&str, &str)]) -> String {
        let (mut last, mut shown) = (None, String::new());
        for (machine, addresses) in states {
            let (survey, local) = (Survey::sample(machine), local(addresses, ifaces));
            match choose(&survey, &local, Family::V4, last.as_ref()) {
                Ok(uplink) => {
                    shown = format!("{} {}", uplink.name, uplink.address);
                    last = Some(LastUplink::of(&survey, &local, &uplink));
                }
                Err(fault) => shown = fault.reason.into(),
            }
        }
        shown
    }

    #[test]
    fn a_vpn_that_goes_away_is_waited_for() {
        for (ifaces, before, then) in [
            ("", "10.8.0.10", "10.8.0.10"),
            ("", "10.8.0.10 +203.0.113.10", "10.8.0.10 +203.0.113.10"),
            ("", "10.8.0.10 +203.0.113.10", "+203.0.113.10"),
            ("", "10.8.0.10 203.0.113.10", "10.8.0.10 203.0.113.10"),
            ("", "@10.8.0.10 203.0.113.10", "@10.8.0.10 203.0.113.10"),
            ("wg* eth0", "203.0.113.10", "203.0.113.10"),
            ("10.8.0.0/16 eth0", "203.0.113.10", "203.0.113.10"),
            ("eth0", "@10.8.0.10", "@10.8.0.10"),
        ] {
            for gone in [PUBLIC, "eth0 203.0.113.10/24; wg0"] {
                assert_eq!(after(ifaces, &[(BOTH, before), (gone, then)]), "NoUplink", "{ifaces} {before} {then}");
                assert_eq!(after(ifaces, &[(BOTH, before), (gone, then), (BOTH, before)]), "wg0 10.8.0.10");
            }
        }
    }

    #[test]
    fn a_node_whose_address_really_changes_recovers() {
        for (machine, addresses, expected) in [
            ("eth0 203.0.113.10/24; wg0 10.8.0.99/24", "10.8.0.10 +203.0.113.10", "wg0 10.8.0.99"),
            ("eth0 203.0.113.10/24; tun7 10.8.0.10/24", "10.8.0.10", "tun7 10.8.0.10"),
            ("eth0 203.0.113.10/24; eth1 192.168.0.5/24", "192.168.0.5", "eth1 192.168.0.5"),
            (PUBLIC, "203.0.113.10", "eth0 203.0.113.10"),
            (PUBLIC, "@203.0.113.10 10.8.0.10", "eth0 203.0.113.10"),
        ] {
            assert_eq!(after("", &[(BOTH, "10.8.0.10"), (machine, addresses)]), expected);
        }
    }

    #[test]
    fn a_fallback_is_left_when_the_better_interface_appears() {
        for ifaces in ["", "wg0 eth0"] {
            assert_eq!(after(ifaces, &[(PUBLIC, "10.8.0.10")]), "eth0 203.0.113.10");
            assert_eq!(after(ifaces, &[(PUBLIC, "10.8.0.10"), (BOTH, "10.8.0.10")]), "wg0 10.8.0.10");
        }
    }

    #[test]
    fn the_first_matching_entry_wins_unless_the_node_is_annotated() {
        let machine = "eth0 10.0.2.15/24; enp1 192.168.0.5/24 172.16.0.5/24; enp2 192.168.1.5/24; cni0 10.244.1.1/24";
        for (ifaces, addresses, expected) in [
            ("bond0 en* eth0", "10.0.2.15", "enp1 192.168.0.5"),
            ("en*", "192.168.1.5", "enp2 192.168.1.5"),
            ("172.16.0.0/12", "192.168.0.5", "enp1 172.16.0.5"),
            ("en*", "@10.0.2.15", "eth0 10.0.2.15"),
            ("10.244.0.0/16 bond0", "10.0.2.15", "NoUplink"),
        ] {
            assert_eq!(after(ifaces, &[(machine, addresses)]), expected, "{ifaces}");
        }
    }
}
