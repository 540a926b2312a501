//! Lets pod traffic through iptables' FORWARD chain. No accept in another table overrides a policy of DROP there.

use std::{fs, path::PathBuf};

use ipnet::IpNet;

use super::program;
use crate::agent::{fault::Fault, wanted::Family};

const CHAIN: &str = "MOORLINE-FORWARD";
/// At the end, so that the rules of a NetworkPolicy engine come first.
const JUMP: &str = "FORWARD -j MOORLINE-FORWARD";
const WAIT: [&str; 2] = ["-w", "1"];

/// One family's filter table, in one of the kernel's two implementations.
struct Filter {
    program: PathBuf,
    restore: PathBuf,
}

/// Whichever of the two the machine's Docker or firewall uses, it is among these.
fn filters(family: Family) -> Vec<Filter> {
    let (stem, legacy_tables) =
        family.pick(("iptables", "/proc/net/ip_tables_names"), ("ip6tables", "/proc/net/ip6_tables_names"));
    let find = |variant: &str| {
        let (program, restore) = (format!("{stem}{variant}"), format!("{stem}{variant}-restore"));
        Some(Filter { program: program::find(&program)?, restore: program::find(&restore)? })
    };
    // Merely listing a legacy table would create it.
    let has_legacy = fs::read_to_string(legacy_tables).is_ok_and(|names| names.lines().any(|name| name == "filter"));
    find("-nft").or_else(|| find("")).into_iter().chain(has_legacy.then(|| find("-legacy")).flatten()).collect()
}

impl Filter {
    fn rules(&self, chain: &str) -> Result<Vec<String>, String> {
        let listing = program::run(&self.program, &[WAIT[0], WAIT[1], "-S", chain], "")?;
        Ok(listing.lines().filter_map(|line| line.strip_prefix("-A ")).map(String::from).collect())
    }

    fn jumps(&self) -> Result<usize, String> {
        Ok(self.rules("FORWARD")?.iter().filter(|rule| *rule == JUMP).count())
    }

    /// Empties or makes the chain, and then runs `commands`, all at once.
    fn commit(&self, commands: &str) -> Result<(), String> {
        let script = format!("*filter\n:{CHAIN} - [0:0]\n{commands}COMMIT\n");
        program::run(&self.restore, &[WAIT[0], WAIT[1], "--noflush"], &script).map(drop)
    }

    fn ensure(&self, rules: &[String]) -> Result<usize, String> {
        let has_jump = self.jumps()? > 0;
        if has_jump && self.rules(CHAIN)? == rules {
            return Ok(0);
        }
        let rules = rules.iter().map(String::as_str).chain((!has_jump).then_some(JUMP));
        self.commit(&rules.map(|rule| format!("-A {rule}\n")).collect::<String>()).map(|()| 1)
    }

    fn remove(&self) -> Result<(), String> {
        if self.rules(CHAIN).is_err() {
            return self.jumps().map(drop);
        }
        self.commit(&format!("{}-X {CHAIN}\n", format!("-D {JUMP}\n").repeat(self.jumps()?)))
    }

    fn fault(&self, cause: &str) -> Fault {
        let program = self.program.display();
        let cure = "if the FORWARD policy is DROP, accept the pod ranges there by hand";
        Fault::new("RulesError", format!("{program} cannot change the chain {CHAIN} ({cause}); {cure}"))
    }
}

pub fn is_installed() -> bool {
    !filters(Family::V4).is_empty()
}

pub fn ensure(subnets: &[IpNet], pod_ranges: &[IpNet]) -> Result<usize, Fault> {
    let mut outcomes = Vec::new();
    for family in subnets.iter().map(|subnet| Family::of(subnet.addr())) {
        let accept = |range: IpNet| {
            // As iptables lists them, which leaves out a range that holds everything.
            ["-s", "-d"].map(|side| match range.prefix_len() {
                0 => format!("{CHAIN} -j ACCEPT"),
                _ => format!("{CHAIN} {side} {range} -j ACCEPT"),
            })
        };
        let rules: Vec<_> = family.among(pod_ranges).flat_map(accept).collect();
        outcomes.extend(filters(family).iter().map(|filter| filter.ensure(&rules).map_err(|why| filter.fault(&why))));
    }
    outcomes.into_iter().sum()
}

pub fn remove() -> Result<(), Fault> {
    let mut filters = Family::BOTH.into_iter().flat_map(filters);
    filters.try_for_each(|filter| filter.remove().map_err(|why| filter.fault(&why)))
}
