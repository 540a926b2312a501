//! flannel's `subnet.env`, which its CNI plugin and other tools read.

use std::path::Path;

use super::files;
use crate::{
    agent::{desired::NodeConfig, error::HostError, family::Family},
    wellknown::flannel,
};

pub fn ensure(path: &Path, config: &NodeConfig, mtu: u32) -> Result<usize, HostError> {
    files::ensure(path, &text(config, mtu))
}

fn text(config: &NodeConfig, mtu: u32) -> String {
    let (ranges, mut text) = (config.known_pod_ranges(), String::new());
    for family in Family::BOTH {
        let Some(subnet) = family.among(&config.subnets).next() else { continue };
        let prefix = family.pick("FLANNEL", "FLANNEL_IPV6");
        let networks = family.among(&ranges).map(|range| range.to_string()).collect::<Vec<_>>().join(",");
        let gateway = flannel::gateway(subnet);
        text += &format!("{prefix}_NETWORK={networks}\n{prefix}_SUBNET={gateway}/{}\n", subnet.prefix_len());
    }
    text + &format!("FLANNEL_MTU={mtu}\nFLANNEL_IPMASQ={}\n", config.masquerade)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_the_pools_and_a_subnet_outside_them() {
        let mut config = NodeConfig::sample();
        config.pod_ranges.push("10.80.0.0/16".parse().unwrap());
        let expected = "FLANNEL_NETWORK=10.80.0.0/16,10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n\
            FLANNEL_IPV6_NETWORK=fd00:244:0:1::/64\nFLANNEL_IPV6_SUBNET=fd00:244:0:1::1/64\n\
            FLANNEL_MTU=1430\nFLANNEL_IPMASQ=true\n";
        assert_eq!(text(&config, 1430), expected);
    }
}
