//! Reads and plans this node's flannel annotations, by which it announces how to reach its pods.

use std::net::IpAddr;

use crate::{
    agent::{
        controllers::channels::{Announced, HostStatus},
        desired::is_unicast,
        family::Family,
    },
    k8s::{patch::AnnotationChanges, selector::Annotations},
    wellknown::flannel::{
        self, BACKEND_DATA, BACKEND_TYPE, BACKEND_V6_DATA, PREFIX, PUBLIC_IP, PUBLIC_IPV6, SUBNET_MANAGER,
    },
};

/// The annotations that the agent writes. flannel's other annotations belong to the user.
pub const OWNED: [&str; 6] = [SUBNET_MANAGER, BACKEND_TYPE, BACKEND_DATA, BACKEND_V6_DATA, PUBLIC_IP, PUBLIC_IPV6];

fn address_key(family: Family) -> &'static str {
    family.pick(PUBLIC_IP, PUBLIC_IPV6)
}

fn overwrite_key(family: Family) -> String {
    format!("{}-overwrite", address_key(family))
}

fn data_key(family: Family) -> &'static str {
    family.pick(BACKEND_DATA, BACKEND_V6_DATA)
}

/// The local addresses that the user has asked for with `node-public-ip` and `node-public-ipv6`.
pub fn requested_addresses(observed: &Annotations) -> impl Iterator<Item = IpAddr> {
    let keys = ["node-public-ip", "node-public-ipv6"].into_iter();
    keys.filter_map(|key| observed.get(&format!("{PREFIX}{key}"))?.trim().parse().ok())
}

/// What an agent or flannel has announced for this node.
pub fn announced(observed: &Annotations) -> Announced {
    let mut announced = Announced::default();
    for family in Family::BOTH {
        if let Some(mac) = observed.get(data_key(family)).and_then(|data| flannel::vtep_mac(data)) {
            announced.macs.insert(family, mac);
        }
        // An overwritten address is not one of the machine's own.
        if !observed.contains_key(&overwrite_key(family))
            && let Some(address) = observed.get(address_key(family)).and_then(|text| text.trim().parse().ok())
        {
            announced.addresses.push(address);
        }
    }
    announced
}

/// The address that the user has asked to announce in place of the local one, as for a node behind NAT.
pub fn overwrite(observed: &Annotations, family: Family) -> Option<IpAddr> {
    let annotation = overwrite_key(family);
    let value = observed.get(&annotation).map(|value| value.trim()).filter(|value| !value.is_empty())?;
    let address = value.parse().ok().filter(|address| Family::of(*address) == family && is_unicast(*address));
    if address.is_none() {
        tracing::warn!(%annotation, value, "ignoring a value that is no node's {family} address; fix or remove it");
    }
    address
}

pub fn changes(observed: &Annotations, host: &HostStatus) -> AnnotationChanges {
    if host.endpoints.is_empty() {
        return AnnotationChanges::new();
    }
    let mut changes =
        AnnotationChanges::from([(SUBNET_MANAGER, Some("true".into())), (BACKEND_TYPE, Some(host.backend.into()))]);
    for family in Family::BOTH {
        let (address, data) = match host.endpoints.iter().find(|endpoint| endpoint.family == family) {
            Some(endpoint) => {
                let address = overwrite(observed, family).or(endpoint.address);
                (address.map(|address| address.to_string()), Some(endpoint.backend_data.clone()))
            }
            // The family's uplink is missing. It is likely to return unchanged, so its annotations stay.
            None if family.among(&host.subnets).next().is_some() => continue,
            None => (None, None),
        };
        changes.extend([(address_key(family), address), (data_key(family), data)]);
    }
    changes.retain(|key, desired| {
        let mut value = observed.get(*key).map(String::as_str);
        if [BACKEND_DATA, BACKEND_V6_DATA].contains(key) {
            value = value.map(|data| data.strip_prefix(' ').unwrap_or(data));
        }
        value != desired.as_deref()
    });
    touch_unchanged_family(observed, &mut changes);
    changes
}

/// A dual-stack flannel acts on a peer's change only if both families have changed. So when just one family changes,
/// the other's backend data gains or loses a leading space, which JSON ignores.
fn touch_unchanged_family(observed: &Annotations, changes: &mut AnnotationChanges) {
    let has_changed = |family| changes.contains_key(address_key(family)) || changes.contains_key(data_key(family));
    let unchanged = match Family::BOTH.map(has_changed) {
        [true, false] => Family::V6,
        [false, true] => Family::V4,
        _ => return,
    };
    if let Some(data) = observed.get(data_key(unchanged)) {
        let toggled = data.strip_prefix(' ').map_or_else(|| format!(" {data}"), String::from);
        changes.insert(data_key(unchanged), Some(toggled));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{controllers::channels::OwnEndpoint, desired::NodeConfig};

    fn host(families: usize) -> HostStatus {
        let endpoint = |family, address: &str, last_octet: u8| OwnEndpoint {
            family,
            address: address.parse().ok(),
            backend_data: format!(r#"{{"VNI":1,"VtepMAC":"02:aa:00:00:00:0{last_octet}"}}"#),
        };
        let endpoints = [endpoint(Family::V4, "192.0.2.11", 4), endpoint(Family::V6, "2001:db8::11", 6)];
        let subnets = NodeConfig::sample().subnets[..families].to_vec();
        HostStatus { subnets, backend: "vxlan", endpoints: endpoints[..families].to_vec(), ..HostStatus::default() }
    }

    /// Applies the changes, and checks that one patch is enough. Returns the keys that changed.
    fn apply(observed: &mut Annotations, host: &HostStatus) -> Vec<&'static str> {
        let patch = changes(observed, host);
        observed.retain(|key, _| !patch.contains_key(key.as_str()));
        observed.extend(patch.iter().filter_map(|(key, value)| Some((key.to_string(), value.clone()?))));
        assert_eq!(changes(observed, host), AnnotationChanges::new());
        patch.into_keys().collect()
    }

    #[test]
    fn a_family_with_no_subnet_is_not_announced() {
        let mut observed = Annotations::new();
        apply(&mut observed, &host(2));
        apply(&mut observed, &host(1));
        assert_eq!(observed.keys().collect::<Vec<_>>(), [BACKEND_DATA, BACKEND_TYPE, SUBNET_MANAGER, PUBLIC_IP]);
        assert_eq!(observed.get(BACKEND_DATA).unwrap().trim(), r#"{"VNI":1,"VtepMAC":"02:aa:00:00:00:04"}"#);
    }

    #[test]
    fn a_change_of_one_family_shows_in_both() {
        let mut observed = Annotations::new();
        apply(&mut observed, &host(2));
        for (overwrite, expected) in [(" 198.51.100.1\n", "198.51.100.1"), ("2001:db8::1", "192.0.2.11")] {
            observed.insert(format!("{PUBLIC_IP}-overwrite"), overwrite.into());
            assert_eq!(apply(&mut observed, &host(2)), [BACKEND_V6_DATA, PUBLIC_IP]);
            assert_eq!((observed.get(PUBLIC_IP).unwrap().as_str(), announced(&observed).macs.len()), (expected, 2));
        }
    }
}
