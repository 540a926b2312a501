//! Selects the uplink when no single interface is named.
//!
//! Only the first selection may fall back to a lesser interface. After that, the node leaves its uplink only for one
//! that ranks higher, so that pod traffic never moves to a public interface because a VPN is down.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::interfaces::could_be_uplink;
use crate::{
    agent::{
        desired::NodeConfig,
        error::HostError,
        family::Family,
        netlink::snapshot::{Link, Snapshot},
    },
    api::reasons::agent::AgentReason,
    settings::iface::IfacePattern,
};

/// The uplink that a family used last. It is part of the saved state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastUplink {
    /// Empty if the uplink is known only from the Node's annotations.
    pub name: String,
    /// The interface's addresses, starting with the one in use.
    pub addresses: Vec<IpAddr>,
}

/// Why an interface qualifies. A lower rank is better.
///
/// A Node often lists addresses of one family only. The other family is then likely to be on the same interface, so an
/// address of the other family qualifies an interface too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// `agent.ifaces` is set, and the interface has an address from the Node's annotations.
    Annotated { is_other_family: bool },
    /// The interface matches the entry of `agent.ifaces` at this position.
    Listed(usize),
    /// The interface has the Node's address at this position.
    NodeAddress { is_other_family: bool, position: usize },
    /// Nothing speaks for the interface, unless it has the default route or is the last uplink.
    DefaultRoute,
}

struct Candidate<'a> {
    link: &'a Link,
    address: IpAddr,
    rank: Rank,
    is_last_uplink: bool,
}

pub fn select<'a>(
    snapshot: &'a Snapshot,
    config: &NodeConfig,
    family: Family,
    last: Option<&LastUplink>,
) -> Result<(&'a Link, IpAddr), HostError> {
    let mut candidates: Vec<_> =
        snapshot.links.iter().filter_map(|link| candidate(snapshot, config, family, last, link)).collect();
    candidates.sort_by_key(|each| (each.rank, !each.is_last_uplink, !config.node_addresses.contains(&each.address)));

    // The last uplink binds the node only while `agent.ifaces` does not rule it out.
    let last = last.and_then(|last| Some((last, rank(config, family, &last.name, &last.addresses)?)));
    if let Some((_, last_rank)) = last {
        // A cloud provider may drop a VPN's address from the Node, which leaves the ExternalIP with the best rank.
        candidates.retain(|each| each.is_last_uplink || (each.rank < last_rank && !is_external_ip(config, each.rank)));
    }
    match candidates.first() {
        Some(best) => Ok((best.link, best.address)),
        None => {
            let message = explain_no_uplink(snapshot, config, family, last.map(|(last, _)| last));
            Err(HostError::new(AgentReason::NoUplink, message))
        }
    }
}

fn candidate<'a>(
    snapshot: &'a Snapshot,
    config: &NodeConfig,
    family: Family,
    last: Option<&LastUplink>,
    link: &'a Link,
) -> Option<Candidate<'a>> {
    let default_link = || snapshot.link(snapshot.default_route_links(family).next()?);
    let addresses: Vec<_> = snapshot.ips_of(link.index).collect();
    let is_last_uplink = last.is_some_and(|last| {
        last.name == link.name || last.addresses.first().is_some_and(|used| addresses.contains(used))
    });
    let rank = rank(config, family, &link.name, &addresses)?;
    let mut preferred = config.node_addresses.clone();
    match rank {
        Rank::DefaultRoute if !is_last_uplink && snapshot.default_route_links(family).next() != Some(link.index) => {
            return None;
        }
        Rank::Listed(_) if !could_be_uplink(link) => return None,
        // A range in `agent.ifaces` chooses the address as well as the interface.
        Rank::Listed(position) if let Some(IfacePattern::Range(range)) = config.ifaces.get(position) => {
            preferred.retain(|address| range.contains(address) || Family::of(range.addr()) != family);
            let stable_first = snapshot.stable_ips_of(link.index).chain(addresses);
            preferred.extend(stable_first.filter(|address| range.contains(address)));
        }
        _ => {}
    }
    let address = address_on(snapshot, link, family, &preferred)?;
    // A machine in a routed fabric has its address on the loopback interface, but sends by its default route.
    let link = if link.loopback { default_link()? } else { link };
    Some(Candidate { link, address, rank, is_last_uplink })
}

/// `None` if `agent.ifaces` rules the interface out.
fn rank(config: &NodeConfig, family: Family, name: &str, addresses: &[IpAddr]) -> Option<Rank> {
    let best_match = |listed: &[IpAddr]| {
        let on_interface = listed.iter().enumerate().filter(|(_, address)| addresses.contains(address));
        on_interface.map(|(position, address)| (Family::of(*address) != family, position)).min()
    };
    if config.ifaces.is_empty() {
        return Some(match best_match(&config.node_addresses) {
            Some((is_other_family, position)) => Rank::NodeAddress { is_other_family, position },
            None => Rank::DefaultRoute,
        });
    }
    match best_match(&config.annotated_addresses) {
        Some((is_other_family, _)) => Some(Rank::Annotated { is_other_family }),
        None => config.ifaces.iter().position(|pattern| pattern.matches(name, addresses)).map(Rank::Listed),
    }
}

fn is_external_ip(config: &NodeConfig, rank: Rank) -> bool {
    let Rank::NodeAddress { position, .. } = rank else { return false };
    config.node_addresses.get(position).is_some_and(|address| config.external_addresses.contains(address))
}

/// The first of `preferred` that the interface has, or else its first stable address.
pub fn address_on(snapshot: &Snapshot, link: &Link, family: Family, preferred: &[IpAddr]) -> Option<IpAddr> {
    let preferred = preferred.iter().copied().filter(|address| snapshot.ips_of(link.index).any(|ip| ip == *address));
    preferred.chain(snapshot.stable_ips_of(link.index)).find(|address| Family::of(*address) == family)
}

/// Names some of the interfaces that have an address, for an error message.
pub fn interface_names(snapshot: &Snapshot) -> String {
    let names: Vec<_> = snapshot.links_with_an_address().take(10).map(|link| &*link.name).collect();
    if names.is_empty() { "none has an address".into() } else { names.join(", ") }
}

fn explain_no_uplink(snapshot: &Snapshot, config: &NodeConfig, family: Family, last: Option<&LastUplink>) -> String {
    if let Some(LastUplink { name, addresses }) = last {
        let address = addresses.first().map(IpAddr::to_string).unwrap_or_default();
        let uplink =
            if name.is_empty() { format!("with the address {address}") } else { format!("{name} ({address})") };
        let key = family.pick("node-public-ip", "node-public-ipv6");
        format!(
            "the uplink {uplink} is gone or has no {family} address, and pod traffic waits for it; bring it back, or \
             put another interface's address in the Node's annotation flannel.alpha.coreos.com/{key}"
        )
    } else if config.ifaces.is_empty() {
        format!(
            "found no {family} address on the interface of the Node's address or of the default route; \
             give it one, or name another with --iface"
        )
    } else {
        let names = interface_names(snapshot);
        format!(
            "no interface with an {family} address matches network.agent.ifaces; add one of this machine's ({names})"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::{super::choose, *};

    const PUBLIC: &str = "eth0 203.0.113.10/24";
    const BOTH: &str = "eth0 203.0.113.10/24; wg0 10.8.0.10/24";

    /// The Node's addresses are marked `@` if they are from its annotation, and `+` if they are external.
    fn config(addresses: &str, ifaces: &str) -> NodeConfig {
        let marked = |mark: &'static str| {
            let words = addresses.split_whitespace().filter(move |word| word.starts_with(mark));
            words.map(|word| word.trim_start_matches(['@', '+']).parse().unwrap()).collect()
        };
        NodeConfig {
            node_addresses: marked(""),
            annotated_addresses: marked("@"),
            external_addresses: marked("+"),
            ifaces: ifaces.split_whitespace().map(|entry| entry.parse().unwrap()).collect(),
            ..NodeConfig::sample()
        }
    }

    /// Goes through the states of a machine and its Node's addresses, and returns the last choice.
    fn after(ifaces: &str, states: &[(&str, &str)]) -> String {
        let (mut last, mut shown) = (None, String::new());
        for (machine, addresses) in states {
            let (snapshot, config) = (Snapshot::sample(machine), config(addresses, ifaces));
            match choose(&snapshot, &config, Family::V4, 0, last.as_ref()) {
                Ok(uplink) => {
                    shown = format!("{} {}", uplink.name, uplink.address);
                    last = Some(uplink.to_last(&snapshot, &config));
                }
                Err(error) => shown = error.reason.to_string(),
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
