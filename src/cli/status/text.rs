//! Renders a report as text.

use std::fmt::Display;

use super::report::{Report, Row};
use crate::{
    api::PoolUsage,
    cli::console::{self, BOLD, GREEN, RED},
    wellknown::path_report::{PathReport, PeerPath},
};

/// The limit for each table. Rows that are not ready come first, so they are the last to be cut off.
const MAX_ROWS: usize = 20;
const BAR_WIDTH: u64 = 20;

struct Page {
    text: String,
    has_colour: bool,
}

impl Page {
    fn paint(&self, colour: Option<&str>, text: &str) -> String {
        console::paint(colour.filter(|_| self.has_colour), text)
    }

    fn line(&mut self, indent: usize, colour: Option<&str>, text: &str) {
        self.text += &format!("{:indent$}{}\n", "", self.paint(colour, text));
    }

    fn heading(&mut self, text: &str) {
        self.text.push('\n');
        self.line(0, Some(BOLD), text);
    }

    fn paths(&mut self, report: &PathReport) {
        self.heading("Paths to other nodes");
        self.line(2, None, &report.nat);
        if !report.relays.is_empty() {
            self.line(2, None, &format!("Other nodes can reach it through {}.", report.relays.join(" and ")));
        }
        if !report.hub.is_empty() {
            self.line(2, None, &report.hub);
        }
        let width = |cell: fn(&PeerPath) -> &str| report.peers.iter().map(|peer| cell(peer).len()).max().unwrap_or(0);
        let (name_width, via_width) = (width(|peer| &peer.name), width(|peer| &peer.via));
        for PeerPath { name, path, via, reason, message, round_trip_micros } in &report.peers {
            let time = round_trip_micros.map(|micros| format!("{:.1} ms", f64::from(micros) / 1000.0));
            let (time, label) = (time.unwrap_or_default(), if path == "lan" { "LAN" } else { path });
            let text = format!("{name:name_width$}  {label:7}  {via:via_width$}  {time:>8}  {reason}: {message}");
            self.line(2, (path == "none").then_some(RED), &text);
        }
        if report.unlisted > 0 {
            self.line(2, None, &format!("and {} more, on paths that are no worse", report.unlisted));
        }
        if report.idle > 0 {
            self.line(2, None, &format!("Peers that have had no recent traffic, and so need no path: {}", report.idle));
        }
    }

    fn table<Details, const N: usize>(
        &mut self,
        title: &str,
        rows: &[Row<Details>],
        cells: impl Fn(&Details) -> [String; N],
    ) {
        if rows.is_empty() {
            return;
        }
        self.heading(&format!("{title} ({} of {} ready)", rows.iter().filter(|row| row.ready).count(), rows.len()));
        let shown = &rows[..rows.len().min(MAX_ROWS)];
        let grid: Vec<Vec<_>> =
            shown.iter().map(|row| [row.name.clone()].into_iter().chain(cells(&row.details)).collect()).collect();
        let width = |column: usize| grid.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        for (row, cells) in shown.iter().zip(&grid) {
            let used_columns = cells.iter().enumerate().filter(|(column, _)| width(*column) > 0);
            let padded: String = used_columns.map(|(column, cell)| format!("{cell:0$}  ", width(column))).collect();
            let reason = self.paint(Some(if row.ready { GREEN } else { RED }), &row.reason);
            self.text += &format!("  {}{reason}\n", self.paint(None, &padded));
        }
        if rows.len() > MAX_ROWS {
            self.line(2, None, &format!("and {} more; -o json shows all", rows.len() - MAX_ROWS));
        }
    }
}

/// A comma-separated list of the first three items, with a count of the rest.
fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match &items[..] {
        [first, second, third, _, ..] => format!("{first}, {second}, {third} and {} more", items.len() - 3),
        few => few.join(", "),
    }
}

fn usage_bar(family: &str, usage: Option<PoolUsage>) -> String {
    let Some(PoolUsage { capacity, allocated }) = usage else { return String::new() };
    // Rounds down, but not to zero, so that only a full pool looks full and only an empty pool looks empty.
    let filled = match allocated.saturating_mul(BAR_WIDTH).checked_div(capacity) {
        Some(share) => share.clamp(allocated.min(1), BAR_WIDTH),
        None => BAR_WIDTH,
    };
    let cells: String = (0..BAR_WIDTH).map(|cell| if cell < filled { '#' } else { '.' }).collect();
    format!("{family} [{cells}] {allocated}/{capacity}")
}

pub fn render(report: &Report, has_colour: bool) -> String {
    let mut page = Page { text: String::new(), has_colour };
    match report.problems.len() {
        0 => page.line(0, Some(GREEN), "No problems."),
        count => page.line(0, Some(BOLD), &format!("Problems ({count})")),
    }
    for problem in &report.problems {
        let since = problem.since.map(|since| format!(", since {since}")).unwrap_or_default();
        page.line(2, Some(RED), &format!("{} {}: {}{since}", problem.kind, problem.name, problem.reason));
        page.line(4, None, &problem.message);
    }
    if report.node.is_none()
        && let Some(leader) = &report.leader
    {
        page.heading("Operator");
        page.line(2, None, &format!("led by {leader}"));
    }
    if let Some(agents) = report.agents {
        let counts = format!("{} of {} agents ready, {} up to date", agents.ready, agents.desired, agents.updated);
        page.line(2, None, &counts);
    }
    page.table("Subnet pools", &report.pools, |pool| [usage_bar("IPv4", pool.ipv4), usage_bar("IPv6", pool.ipv6)]);
    page.table("Subnet leases", &report.leases, |lease| {
        [
            joined(&lease.subnets),
            joined(lease.pool.iter().map(|pool| format!("from {pool}"))),
            joined(&lease.addresses),
            joined(&lease.backend),
            joined(&lease.connection),
        ]
    });
    if let Some(paths) = &report.paths {
        page.paths(paths);
    } else if let Some(cause) = &report.paths_unknown {
        page.heading("Paths to other nodes");
        page.line(2, None, &format!("Unknown. {cause}"));
    }
    page.table("DNS providers", &report.providers, |provider| [joined(&provider.r#type), joined(&provider.zones)]);
    page.table("DNS bindings", &report.bindings, |binding| match (&report.node, &binding.records[..]) {
        (None, _) => [joined(&binding.names)],
        (Some(_), []) => [format!("{} (not among the values in its status)", joined(&binding.names))],
        (Some(_), records) => [joined(records.iter().map(|record| format!("{} {}", record.name, record.type_)))],
    });
    page.table("Edge syncs", &report.edge_syncs, |sync| {
        let nodes = sync.nodes;
        let is_truncated = nodes.selected.saturating_sub(nodes.in_sync) as usize > crate::edge::MAX_LAGGING;
        [match (&report.node, sync.lagging.first()) {
            (None, _) => {
                format!("{} selected, {} connected, {} in sync", nodes.selected, nodes.connected, nodes.in_sync)
            }
            (Some(_), Some(lagging)) => format!("lagging: {}", lagging.reason),
            (Some(_), None) if let Some(reason) = &report.edge_copy => reason.clone(),
            (Some(_), None) if is_truncated => "unknown: more nodes lag than the status lists".into(),
            (Some(_), None) => "in sync".into(),
        }]
    });
    if report.node.is_some() {
        for (is_empty, sentence) in [
            (report.leases.is_empty(), "It has no SubnetLease."),
            (report.bindings.is_empty(), "No DnsBinding points at it."),
            (report.edge_syncs.is_empty(), "No EdgeSync selects it."),
        ] {
            if is_empty {
                page.text += &format!("\n{sentence}\n");
            }
        }
    }
    if report.bindings.is_empty()
        && let Some(tenant) = &report.tenant
    {
        page.text.push('\n');
        page.line(0, None, &format!("The namespace {tenant} has no DnsBinding."));
    }
    page.text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_never_rounds_to_full_or_empty() {
        let filled = |allocated, capacity| usage_bar("", Some(PoolUsage { capacity, allocated })).matches('#').count();
        assert_eq!(
            [filled(0, 252), filled(1, 252), filled(126, 252), filled(251, 252), filled(252, 252), filled(0, 0)],
            [0, 1, 10, 19, 20, 20]
        );
    }

    #[test]
    fn control_characters_are_replaced() {
        let page = Page { text: String::new(), has_colour: true };
        assert_eq!(page.paint(Some(RED), "a\x1b[2Jb"), "\x1b[31ma [2Jb\x1b[0m");
    }
}
