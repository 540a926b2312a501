//! flannel's `subnet.env`, which its CNI plugin and other tools read.

use std::path::Path;

use super::atomic;
use crate::{
    agent::{
        fault::Fault,
        wanted::{Family, Local},
    },
    wellknown::flannel,
};

pub fn ensure(path: &Path, local: &Local, mtu: u32) -> Result<usize, Fault> {
    atomic::ensure(path, &text(local, mtu))
}

fn text(local: &Local, mtu: u32) -> String {
    let (ranges, mut text) = (local.known_pod_ranges(), String::new());
    for family in Family::BOTH {
        let Some(subnet) = family.among(&local.subnets).next() else { continue };
        let prefix = family.pick("FLANNEL", "FLANNEL_IPV6");
        let networks = family.among(&ranges).map(|range| range.to_string()).collect::<Vec<_>>().join(",");
        let gateway = flannel::gateway(subnet);
        text += &format!("{prefix}_NETWORK={networks}\n{prefix}_SUBNET={gateway}/{}\n", subnet.prefix_len());
    }
    text + &format!("FLANNEL_MTU={mtu}\nFLANNEL_IPMASQ={}\n", local.masquerade)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lists_every_pool_and_a_subnet_that_is_in_none() {
        let mut local = Local::sample();
        local.pod_ranges.push("10.80.0.0/16".parse().unwrap());
        let expected = "FLANNEL_NETWORK=10.80.0.0/16,10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n\
            FLANNEL_IPV6_NETWORK=fd00:244:0:1::/64\nFLANNEL_IPV6_SUBNET=fd00:244:0:1::1/64\n\
            FLANNEL_MTU=1430\nFLANNEL_IPMASQ=true\n";
        assert_eq!(text(&local, 1430), expected);
    }
}
