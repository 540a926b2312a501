//! The table `inet moorline`: masquerade and forwarding.

use std::path::PathBuf;

use ipnet::IpNet;

use super::program;
use crate::agent::{
    fault::Fault,
    wanted::{Family, Local},
};

/// Adding first lets the deletion succeed when there is no table. One script is one transaction.
const DELETE: &str = "add table inet moorline\ndelete table inet moorline\n";
const ATTEMPTS: usize = 4;

pub struct Nftables {
    nft: PathBuf,
    /// The last script, and how this version of nft lists its result.
    loaded: Option<(String, String)>,
}

impl Nftables {
    pub fn find() -> Result<Self, Fault> {
        let missing = || Fault::new("RulesError", "the program nft is not on PATH; install the package nftables");
        Ok(Self { nft: program::find("nft").ok_or_else(missing)?, loaded: None })
    }

    fn load(&self, script: &str) -> Result<(), Fault> {
        program::run(&self.nft, &["-f", "-"], script).map(drop).map_err(|cause| {
            let cure = "the agent needs NET_ADMIN, and Linux 5.2 or later with nftables and its NAT modules";
            Fault::new("RulesError", format!("nft refuses the table inet moorline ({cause}); {cure}"))
        })
    }

    fn list(&self) -> Option<String> {
        program::run(&self.nft, &["list", "table", "inet", "moorline"], "").ok()
    }

    pub fn ensure(&mut self, script: &str) -> Result<usize, Fault> {
        if self
            .loaded
            .as_ref()
            .is_some_and(|(loaded, listing)| loaded == script && self.list().as_ref() == Some(listing))
        {
            return Ok(0);
        }
        self.loaded = None;
        let mut last = None;
        // A listing is trusted once two loads agree on it, since damage may come between a load and its listing.
        for _ in 0..ATTEMPTS {
            self.load(script)?;
            match self.list() {
                Some(listing) if last.as_ref() == Some(&listing) => {
                    self.loaded = Some((script.into(), listing));
                    break;
                }
                listing => last = listing,
            }
        }
        Ok(1)
    }

    pub fn remove(&self) -> Result<(), Fault> {
        self.load(DELETE)
    }
}

/// Peers behind the tunnel are known by its name, so only the `direct` ones can change the script.
/// `stranded` are the peers' subnets whose routes have gone with the uplink.
pub fn script(local: &Local, direct: impl Iterator<Item = IpNet>, stranded: &[IpNet]) -> String {
    let pods = IpNet::aggregate(&direct.chain(local.known_pod_ranges()).collect());
    let exempt = IpNet::aggregate(&local.non_masquerade);
    let (mut sets, mut forward, mut postrouting) = (String::new(), String::new(), String::new());
    for own in &local.subnets {
        let family = Family::of(own.addr());
        let (ip, v, multicast) = family.pick(("ip", 4, "224.0.0.0/4"), ("ip6", 6, "ff00::/8"));
        for (name, ranges) in [("pods", &pods), ("exempt", &exempt)] {
            let ranges = family.among(ranges).map(|range| range.to_string()).collect::<Vec<_>>().join(", ");
            let elements = if ranges.is_empty() { ranges } else { format!("elements = {{ {ranges} }};") };
            sets += &format!("set {name}{v} {{ type ipv{v}_addr; flags interval; {elements} }}\n");
        }
        forward += &format!("{ip} saddr @pods{v} accept\n{ip} daddr @pods{v} accept\n");

        // A stranger's packet to another node's pod is masqueraded, so that the answer returns this way.
        let stranger = format!("{ip} saddr != @pods{v}");
        if let Some(tunnel) = local.tunnel_name(family) {
            postrouting += &format!("oifname \"{tunnel}\" {stranger} masquerade fully-random\n");
            postrouting += &format!("oifname \"{tunnel}\" return\n");
        }
        postrouting += &format!(
            "{ip} daddr {own} return
            {ip} daddr @pods{v} {stranger} masquerade fully-random
            {ip} daddr @pods{v} return
            {ip} daddr @exempt{v} return
            {ip} saddr {own} {ip} daddr != {multicast} masquerade fully-random\n"
        );
    }
    let forward = format!("chain forward {{\ntype filter hook forward priority 0; policy accept;\n{forward}}}\n");
    // It runs after kube-proxy's chain, and leaves alone what that has marked for itself.
    let postrouting = format!(
        "chain postrouting {{
        type nat hook postrouting priority 110; policy accept;
        meta mark & 0x4000 != 0 return
        {postrouting}}}\n"
    );
    let postrouting = if local.masquerade { &postrouting } else { "" };
    format!("{DELETE}table inet moorline {{\n{sets}{forward}{postrouting}{}}}\n", stranded_chain(stranded))
}

/// Without it, packets for these subnets would leave by the default route, in clear.
fn stranded_chain(subnets: &[IpNet]) -> String {
    let (subnets, mut rules) = (IpNet::aggregate(&subnets.to_vec()), String::new());
    for family in Family::BOTH {
        let ranges = family.among(&subnets).map(|range| range.to_string()).collect::<Vec<_>>().join(", ");
        if !ranges.is_empty() {
            rules += &format!("{} daddr {{ {ranges} }} drop\n", family.pick("ip", "ip6"));
        }
    }
    if rules.is_empty() {
        return rules;
    }
    format!("chain stranded {{\ntype filter hook postrouting priority 0; policy accept;\n{rules}}}\n")
}
