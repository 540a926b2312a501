//! The Node annotations in which flannel and the agent announce themselves.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

pub const PREFIX: &str = "flannel.alpha.coreos.com/";
pub const SUBNET_MANAGER: &str = "flannel.alpha.coreos.com/kube-subnet-manager";
pub const BACKEND_TYPE: &str = "flannel.alpha.coreos.com/backend-type";
pub const BACKEND_DATA: &str = "flannel.alpha.coreos.com/backend-data";
pub const BACKEND_V6_DATA: &str = "flannel.alpha.coreos.com/backend-v6-data";
pub const PUBLIC_IP: &str = "flannel.alpha.coreos.com/public-ip";
pub const PUBLIC_IPV6: &str = "flannel.alpha.coreos.com/public-ipv6";

pub type Mac = [u8; 6];

/// Whether the annotation makes a node announce an address other than its own, as behind NAT.
pub fn is_address_overwrite(key: &str) -> bool {
    key.strip_suffix("-overwrite").is_some_and(|overwritten| [PUBLIC_IP, PUBLIC_IPV6].contains(&overwritten))
}

/// The address of the pod bridge on the node that holds `subnet`.
pub fn gateway(subnet: IpNet) -> IpAddr {
    subnet.hosts().find(|host| *host != subnet.network()).unwrap_or(subnet.network())
}

/// The tunnel's MAC address in VXLAN backend data. `None` if the data is malformed, or the address is not unicast.
pub fn vtep_mac(data: &str) -> Option<Mac> {
    #[derive(Deserialize)]
    struct Data {
        #[serde(rename = "VtepMAC", alias = "vtepMAC", alias = "vtepmac")]
        mac: String,
    }
    let text = serde_json::from_str::<Data>(data).ok()?.mac;
    let octet = |digits: &str| {
        // `from_str_radix` alone would accept a sign.
        let is_hex = digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        if is_hex { u8::from_str_radix(digits, 16).ok() } else { None }
    };
    let mac: Mac = text.split([':', '-']).map(octet).collect::<Option<Vec<_>>>()?.try_into().ok()?;
    let is_multicast = mac[0] & 1 == 1;
    (!is_multicast && mac != [0; 6]).then_some(mac)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_is_read_in_either_case_with_or_without_a_vni() {
        for data in [r#"{"VNI":1,"VtepMAC":"02:aa:00:00:00:0f"}"#, r#"{ "VtepMAC": "02:AA:00:00:00:0F" }"#] {
            assert_eq!(vtep_mac(data), Some([2, 0xaa, 0, 0, 0, 15]));
        }
    }

    #[test]
    fn a_malformed_or_multicast_mac_is_refused() {
        for mac in ["", "02:aa", "00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff", "02:+a:00:00:00:01", "02:aa:0:0:0:1"] {
            assert_eq!(vtep_mac(&format!(r#"{{"VtepMAC":"{mac}"}}"#)), None, "{mac}");
        }
        assert_eq!(vtep_mac("null"), None);
    }
}
