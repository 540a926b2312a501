//! Lets pod traffic through iptables' FORWARD chain. Docker sets that chain's policy to DROP, and an accept in the
//! agent's own nftables table cannot override it.

use std::{fs, path::PathBuf};

use ipnet::IpNet;

use super::program;
use crate::{
    agent::{error::HostError, family::Family},
    api::reasons::agent::AgentReason,
};

const CHAIN: &str = "MOORLINE-FORWARD";
/// Appended to FORWARD, so that the rules of a NetworkPolicy engine come first.
const JUMP: &str = "FORWARD -j MOORLINE-FORWARD";
/// Waits up to a second for the lock that iptables-legacy shares with other programs.
const WAIT: [&str; 2] = ["-w", "1"];

/// One family's filter table, in one of the kernel's two implementations.
struct FilterTable {
    program: PathBuf,
    restore: PathBuf,
}

/// The nft-based table, and the legacy one if it is in use. Docker or a firewall may have chosen either.
fn filter_tables(family: Family) -> Vec<FilterTable> {
    let (stem, legacy_tables) =
        family.pick(("iptables", "/proc/net/ip_tables_names"), ("ip6tables", "/proc/net/ip6_tables_names"));
    let find = |variant: &str| {
        let (program, restore) = (format!("{stem}{variant}"), format!("{stem}{variant}-restore"));
        Some(FilterTable { program: program::find(&program)?, restore: program::find(&restore)? })
    };
    // Merely listing a legacy table would create it.
    let has_legacy = fs::read_to_string(legacy_tables).is_ok_and(|names| names.lines().any(|name| name == "filter"));
    let legacy = if has_legacy { find("-legacy") } else { None };
    find("-nft").or_else(|| find("")).into_iter().chain(legacy).collect()
}

impl FilterTable {
    fn rules(&self, chain: &str) -> Result<Vec<String>, String> {
        let listing = program::run(&self.program, &[WAIT[0], WAIT[1], "-S", chain], "")?;
        Ok(listing.lines().filter_map(|line| line.strip_prefix("-A ")).map(String::from).collect())
    }

    fn count_jumps(&self) -> Result<usize, String> {
        Ok(self.rules("FORWARD")?.iter().filter(|rule| *rule == JUMP).count())
    }

    /// Creates or flushes the agent's chain and then runs `commands`, in one transaction.
    fn commit(&self, commands: &str) -> Result<(), String> {
        let script = format!("*filter\n:{CHAIN} - [0:0]\n{commands}COMMIT\n");
        program::run(&self.restore, &[WAIT[0], WAIT[1], "--noflush"], &script).map(drop)
    }

    fn ensure(&self, rules: &[String]) -> Result<usize, String> {
        let has_jump = self.count_jumps()? > 0;
        if has_jump && self.rules(CHAIN)? == rules {
            return Ok(0);
        }
        let mut commands: String = rules.iter().map(|rule| format!("-A {rule}\n")).collect();
        if !has_jump {
            commands += &format!("-A {JUMP}\n");
        }
        self.commit(&commands)?;
        Ok(1)
    }

    fn remove(&self) -> Result<(), String> {
        if self.rules(CHAIN).is_err() {
            // The chain does not exist, or iptables does not work at all. Listing FORWARD tells which.
            return self.count_jumps().map(drop);
        }
        self.commit(&format!("{}-X {CHAIN}\n", format!("-D {JUMP}\n").repeat(self.count_jumps()?)))
    }

    fn error(&self, cause: &str) -> HostError {
        let program = self.program.display();
        let remedy = "if the FORWARD policy is DROP, accept the pod ranges there by hand";
        HostError::new(
            AgentReason::RulesError,
            format!("{program} cannot change the chain {CHAIN} ({cause}); {remedy}"),
        )
    }
}

pub fn is_installed() -> bool {
    !filter_tables(Family::V4).is_empty()
}

/// Tries every table, and returns the first error.
pub fn ensure(subnets: &[IpNet], pod_ranges: &[IpNet]) -> Result<usize, HostError> {
    let mut results = Vec::new();
    for family in subnets.iter().map(|subnet| Family::of(subnet.addr())) {
        let accept = |range: IpNet| {
            // The rules must read as iptables lists them, and it omits a match on 0.0.0.0/0.
            ["-s", "-d"].map(|side| match range.prefix_len() {
                0 => format!("{CHAIN} -j ACCEPT"),
                _ => format!("{CHAIN} {side} {range} -j ACCEPT"),
            })
        };
        let rules: Vec<_> = family.among(pod_ranges).flat_map(accept).collect();
        results.extend(
            filter_tables(family).iter().map(|filter| filter.ensure(&rules).map_err(|cause| filter.error(&cause))),
        );
    }
    results.into_iter().sum()
}

pub fn remove() -> Result<(), HostError> {
    let mut filter_tables = Family::BOTH.into_iter().flat_map(filter_tables);
    filter_tables.try_for_each(|filter| filter.remove().map_err(|cause| filter.error(&cause)))
}
