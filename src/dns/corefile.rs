//! Edits CoreDNS's configuration, the Corefile, for `moorline coredns`.

use std::fmt::Write;

use super::name::{self, Name};

const BEGIN: &str = "# Begin of the zones that `moorline coredns` manages.\n";
const END: &str = "# End of the zones that `moorline coredns` manages.\n";

/// The Corefile without the section that [`section`] has made.
pub fn without_section(corefile: &str) -> String {
    let Some((before, rest)) = corefile.split_once(BEGIN.trim_end()) else { return corefile.into() };
    match rest.split_once(END.trim_end()) {
        Some((_, after)) => format!("{before}{}", after.strip_prefix('\n').unwrap_or(after)),
        None => corefile.into(),
    }
}

/// One server block for each zone. The cache is short, so that a changed address soon reaches the pods.
pub fn section(zones: &[Name], port: &str, servers: &[String]) -> String {
    let mut text = String::from(BEGIN);
    for zone in zones {
        let _ = writeln!(text, "{zone}:{port} {{\n    errors\n    cache 5\n    forward . {}\n}}", servers.join(" "));
    }
    text + END
}

/// The zone and the port of each server block.
fn server_blocks(corefile: &str) -> Vec<(String, &str)> {
    let (mut blocks, mut depth) = (Vec::new(), 0);
    for word in corefile.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace()) {
        match word {
            "{" => depth += 1,
            "}" => depth -= 1,
            key if depth == 0 => {
                let key = key.trim_start_matches("dns://").trim_end_matches(',');
                let (zone, port) = key.split_once(':').unwrap_or((key, "53"));
                blocks.push((name::normalized(zone).unwrap_or_default(), port));
            }
            _ => {}
        }
    }
    blocks
}

pub fn zones(corefile: &str) -> impl Iterator<Item = Name> {
    server_blocks(corefile).into_iter().filter_map(|(zone, _)| Name::parse(&zone).ok())
}

/// CoreDNS refuses to start if a zone has two blocks.
pub fn has_zone(corefile: &str, zone: &Name) -> bool {
    zones(corefile).any(|other| other == *zone)
}

/// The port on which CoreDNS answers for the root zone, and so for the pods.
pub fn port(corefile: &str) -> &str {
    server_blocks(corefile).into_iter().find(|(zone, _)| zone.is_empty()).map_or("53", |(_, port)| port)
}

/// k3s and AKS overwrite the Corefile, and import further server blocks from another ConfigMap.
pub fn imports_custom_servers(corefile: &str) -> bool {
    corefile.contains("custom/*.server")
}

pub fn reloads(corefile: &str) -> bool {
    corefile.lines().any(|line| line.split_whitespace().next() == Some("reload"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const COREFILE: &str = ".:5353 {\n    forward corp.test 192.0.2.1\n}\n# old.test:53 {\nLab.test., b.test {\n}\n";

    #[test]
    fn the_section_can_be_taken_out_again() {
        let section = section(&[Name::parse("a.test").unwrap()], port(COREFILE), &["10.96.0.9".into()]);
        assert!(section.contains("a.test:5353 {\n") && section.contains("forward . 10.96.0.9\n"), "{section}");
        assert_eq!(without_section(&format!("{COREFILE}{section}x\n")), format!("{COREFILE}x\n"));
    }

    #[test]
    fn only_the_key_of_a_server_block_counts_as_its_zone() {
        let has =
            ["lab.test", "b.test", "corp.test", "old.test"].map(|zone| has_zone(COREFILE, &Name::parse(zone).unwrap()));
        assert_eq!(has, [true, true, false, false]);
    }
}
