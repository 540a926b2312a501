//! What this node's flannel annotations should say.

use std::{collections::BTreeMap, net::IpAddr};

use crate::{
    agent::{
        keeper::Report,
        plan::peer::is_unicast,
        wanted::{End, Family, Macs, backend_name},
    },
    k8s::selector::Annotations,
    wellknown::{
        flannel,
        flannel::{BACKEND_DATA, BACKEND_TYPE, BACKEND_V6_DATA, PREFIX, PUBLIC_IP, PUBLIC_IPV6, SUBNET_MANAGER},
    },
};

/// `None` removes one.
pub type Changes = BTreeMap<&'static str, Option<String>>;

/// Those that the agent writes. The others are the user's.
pub const WRITTEN: [&str; 6] = [SUBNET_MANAGER, BACKEND_TYPE, BACKEND_DATA, BACKEND_V6_DATA, PUBLIC_IP, PUBLIC_IPV6];

fn address_key(family: Family) -> &'static str {
    family.pick(PUBLIC_IP, PUBLIC_IPV6)
}

fn data_key(family: Family) -> &'static str {
    family.pick(BACKEND_DATA, BACKEND_V6_DATA)
}

pub fn macs(present: &Annotations) -> Macs {
    let mac = |family| Some((family, flannel::vtep_mac(present.get(data_key(family))?)?));
    Family::BOTH.into_iter().filter_map(mac).collect()
}

/// The local addresses that the user has asked for with `node-public-ip` and `node-public-ipv6`.
pub fn chosen_addresses(present: &Annotations) -> impl Iterator<Item = IpAddr> {
    let keys = ["node-public-ip", "node-public-ipv6"].into_iter();
    keys.filter_map(|key| present.get(&format!("{PREFIX}{key}"))?.trim().parse().ok())
}

/// The machine's own addresses that an agent or flannel has announced.
pub fn announced_addresses(present: &Annotations) -> Vec<IpAddr> {
    let announced = |family| {
        let key = address_key(family);
        let is_overwritten = present.contains_key(&format!("{key}-overwrite"));
        if is_overwritten { None } else { present.get(key)?.trim().parse().ok() }
    };
    Family::BOTH.into_iter().filter_map(announced).collect()
}

/// The address that the user has asked to announce in place of the local one.
fn overwrite(present: &Annotations, family: Family) -> Option<IpAddr> {
    let key = format!("{}-overwrite", address_key(family));
    let text = present.get(&key).map(|text| text.trim()).filter(|text| !text.is_empty())?;
    let address = text.parse().ok().filter(|address| Family::of(*address) == family && is_unicast(*address));
    if address.is_none() {
        tracing::warn!("ignoring the annotation {key}: {text:?} is no node's {family} address; correct or remove it");
    }
    address
}

/// A restarting flannel finds its MAC only in exactly this form.
fn data(vni: u32, end: &End) -> String {
    end.mac.map_or("null".into(), |mac| {
        format!(r#"{{"VNI":{vni},"VtepMAC":"{}"}}"#, mac.map(|octet| format!("{octet:02x}")).join(":"))
    })
}

pub fn changes(present: &Annotations, report: &Report) -> Changes {
    if report.ends.is_empty() {
        return Changes::new();
    }
    let mut wanted = Changes::from([
        (SUBNET_MANAGER, Some("true".into())),
        (BACKEND_TYPE, Some(backend_name(report.backend).into())),
    ]);
    for family in Family::BOTH {
        let (address, data) = match report.ends.iter().find(|end| Family::of(end.subnet.addr()) == family) {
            Some(end) => (overwrite(present, family).or(end.address), Some(data(report.vni, end))),
            // Its uplink is away, and is likely to return as it was.
            None if family.among(&report.subnets).next().is_some() => continue,
            None => (None, None),
        };
        wanted.extend([(address_key(family), address.map(|address| address.to_string())), (data_key(family), data)]);
    }
    wanted.retain(|key, value| {
        let found = present.get(*key).map(String::as_str);
        let is_data = [BACKEND_DATA, BACKEND_V6_DATA].contains(key);
        found.map(|found| found.strip_prefix(' ').filter(|_| is_data).unwrap_or(found)) != value.as_deref()
    });

    // A dual-stack flannel heeds a change only if both families have one, so the other gains or loses a space.
    let has_changed = |family| wanted.contains_key(address_key(family)) || wanted.contains_key(data_key(family));
    let unchanged: Vec<_> = Family::BOTH.into_iter().filter(|family| !has_changed(*family)).collect();
    if let [family] = unchanged[..]
        && let Some(data) = present.get(data_key(family))
    {
        wanted.insert(data_key(family), Some(data.strip_prefix(' ').map_or_else(|| format!(" {data}"), String::from)));
    }
    wanted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Backend;

    fn report(families: usize) -> Report {
        let end = |subnet: &str, address: &str, last| End {
            subnet: subnet.parse().unwrap(),
            address: address.parse().ok(),
            mac: Some([2, 0xaa, 0, 0, 0, last]),
        };
        let ends = [end("10.244.1.0/24", "192.0.2.11", 4), end("fd00:1::/64", "2001:db8::11", 6)][..families].to_vec();
        let subnets = ends.iter().map(|end| end.subnet).collect();
        Report { subnets, backend: Backend::Vxlan, vni: 1, ends, ..Report::default() }
    }

    /// Returns the keys that changed, and checks that one patch is enough.
    fn settle(present: &mut Annotations, report: &Report) -> Vec<&'static str> {
        let patch = changes(present, report);
        present.retain(|key, _| !patch.contains_key(key.as_str()));
        present.extend(patch.iter().filter_map(|(key, value)| Some((key.to_string(), value.clone()?))));
        assert_eq!(changes(present, report), Changes::new());
        patch.into_keys().collect()
    }

    #[test]
    fn a_family_with_no_subnet_is_not_announced() {
        let mut present = Annotations::new();
        settle(&mut present, &report(2));
        settle(&mut present, &report(1));
        assert_eq!(present.keys().collect::<Vec<_>>(), [BACKEND_DATA, BACKEND_TYPE, SUBNET_MANAGER, PUBLIC_IP]);
        assert_eq!(present.get(BACKEND_DATA).unwrap().trim(), r#"{"VNI":1,"VtepMAC":"02:aa:00:00:00:04"}"#);
    }

    #[test]
    fn a_change_of_one_family_shows_in_both() {
        let mut present = Annotations::new();
        settle(&mut present, &report(2));
        for (overwrite, announced) in [(" 198.51.100.1\n", "198.51.100.1"), ("2001:db8::1", "192.0.2.11")] {
            present.insert(format!("{PUBLIC_IP}-overwrite"), overwrite.into());
            assert_eq!(settle(&mut present, &report(2)), [BACKEND_V6_DATA, PUBLIC_IP]);
            assert_eq!((present.get(PUBLIC_IP).unwrap().as_str(), macs(&present).len()), (announced, 2));
        }
    }
}
