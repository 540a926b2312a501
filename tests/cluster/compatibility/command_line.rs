//! The released commands and flags.

use support::{
    programs,
    recording::{
        compare::{self, Facts},
        files_below, outputs, releases,
    },
};

/// Released ways to write values, of which the help says nothing.
const COMMAND_LINES: &[&str] = &[
    "operator --backend=vxlan --vni=1 --port=1 --mtu=576 --lease-duration=1s",
    "operator --backend=host-gw --vni=16777215 --port=65535 --mtu=65535 --lease-duration=1h30m",
    "operator --controllers=DNS,edge --controllers=subnet --log-format=JSON",
    "operator --leader-elect --agent-enabled --direct-routing --masquerade=false",
    "operator --dns-annotations=kops,external-dns --dns-owner-id= --agent-iface=",
    "operator --dns-service-type=NodePort --hub-service-type=LoadBalancer",
    "operator --dns-service-type=LoadBalancer --hub-service-type=NodePort",
    "operator --cluster-cidrs=10.0.0.1/8,fd00::/48 --non-masquerade-cidrs=10.0.0.0/8,fd00::/48",
    "operator --agent-node-selector={\"site\":\"shop\"} --agent-image-pull-secrets=a,b",
    "operator --agent-node-selector={\"matchLabels\":{\"site\":\"shop\"}} --agent-iface=192.0.2.1",
    "operator --hub-urls=https://a.example.com,https://b.example.com:1",
    "operator --dns-listen=127.0.0.1:53 --hub-listen=[::1]:443 --metrics-listen=:80",
    "agent --cleanup --for-flannel --iface=eth0",
    "edge --hub=https://a.example.com,b.example.com:1 --hub=https://[::1] --listen=127.0.0.1:1 --listen=[::1]:1",
    "-n platform --kubeconfig=file status node/shop-1 -oJSON",
    "uninstall -y --timeout=0",
    "completions BASH",
];

/// What a page of short help promises.
pub fn facts(command: &str, page: &str) -> Facts {
    let mut facts = Facts::from([format!("{command} exists")]);
    let usage = page.lines().find(|line| line.starts_with("Usage: ")).unwrap();
    facts.insert(format!("{command} requires {} arguments", usage.matches('<').count()));

    // An entry's description may go on in the lines below it.
    let mut entries: Vec<String> = Vec::new();
    for line in page.lines() {
        if ["  -", "      --", "  [", "  <"].iter().any(|start| line.starts_with(start)) {
            entries.push(line.trim().into());
        } else if let Some(entry) = entries.last_mut().filter(|_| line.starts_with("        ")) {
            *entry = format!("{entry}  {}", line.trim());
        }
    }
    let mut position = 0;
    for entry in entries {
        let (head, description) = entry.split_once("  ").unwrap_or((&entry, ""));
        let name = match head.split(' ').find(|word| word.starts_with("--")) {
            Some(flag) => format!("{command} {flag}"),
            None => {
                position += 1;
                format!("{command} argument {position}")
            }
        };
        facts.extend(entry_facts(head, description).iter().map(|fact| format!("{name} {fact}")));
    }
    facts
}

fn entry_facts(head: &str, description: &str) -> Vec<String> {
    let mut facts = vec!["exists".to_owned()];
    if let Some((short, _)) = head.split_once(", ") {
        facts.push(format!("has the short form {short}"));
    }
    if head.starts_with('-') && head.contains('<') {
        facts.push("takes a value".into());
    }
    if !head.contains('<') || head.contains("[<") {
        facts.push("needs no value".into());
    }
    let note = |label: &str| {
        let (_, rest) = description.split_once(&format!("[{label}: "))?;
        Some(rest.split_once("] [").map_or(rest.strip_suffix(']')?, |(note, _)| note))
    };
    // clap quotes a real default that has spaces. Any other is prose, which may be reworded.
    if let Some(default) = note("default").filter(|default| default.starts_with('"') || !default.contains(' ')) {
        facts.push(format!("defaults to {default}"));
    }
    facts.extend(note("env").map(|variable| format!("is read from {}", variable.trim_end_matches('='))));
    facts.extend(
        note("possible values").into_iter().flat_map(|all| all.split(", ")).map(|one| format!("accepts {one}")),
    );
    facts
}

#[test]
fn released_commands_and_flags_remain() {
    let present: Facts = outputs::help_pages().iter().flat_map(|(command, page)| facts(command, page)).collect();
    for release in releases() {
        let mut released = Facts::new();
        for file in files_below(&release.path("surface/help")) {
            let command = file.trim_end_matches(".txt").replace('_', " ");
            // Each release's default image is tagged with its own version.
            let image = |version: &str| format!("localhost/moorline:{version}");
            let page = release.text(&format!("surface/help/{file}"));
            let page = page.replace(&image(&release.version), &image(env!("CARGO_PKG_VERSION")));
            released.extend(facts(&command, &page));
        }
        assert!(released.contains("moorline operator --vni defaults to 1"), "the help was not understood");
        release.assert_unbroken(&compare::missing(&released, &present));
    }
}

#[test]
fn released_flag_values_are_accepted() {
    // The values before `-h` are checked, and nothing is run.
    let run = |line: &str| programs::moorline().args(line.split(' ')).arg("-h").output().unwrap();
    assert!(!run("operator --backend=none").status.success());
    for line in COMMAND_LINES {
        let output = run(line);
        assert!(output.status.success(), "moorline {line}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
