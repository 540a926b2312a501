//! The link between the two edge daemons, which are one site.

use support::{operator::metric, programs, wait};

use super::stage::Stage;
use crate::lab::{IPV4, output_of};

pub const SITE_LABEL: &str = "node-restriction.kubernetes.io/site";
/// Where each daemon listens for the other.
pub const PORTS: [u16; 2] = [10_471, 10_472];

fn nft(commands: &str) {
    output_of(programs::command("nft").arg(commands)).unwrap();
}

/// The daemons dial their Nodes' addresses, but run beside the control plane, so those connections are redirected.
pub fn connect() {
    let [first, second] = PORTS;
    nft(&format!(
        "table ip site {{
            chain redirection {{ type nat hook output priority -100; tcp dport {{ {first}, {second} }} dnat to {IPV4}; }}
            chain split {{ type filter hook input priority filter; }}
        }}"
    ));
}

pub fn set_split(is_split: bool) {
    let [first, second] = PORTS;
    nft("flush chain ip site split");
    for side in ["sport", "dport"].into_iter().filter(|_| is_split) {
        nft(&format!("add rule ip site split tcp {side} {{ {first}, {second} }} drop"));
    }
}

pub fn assert_linked(stage: &Stage) {
    for site in &stage.edges {
        wait::until_eq(
            &format!("{}'s neighbours", site.node),
            || metric(site.edge.metrics, "edge_site_neighbours"),
            1.0,
        );
    }
}
