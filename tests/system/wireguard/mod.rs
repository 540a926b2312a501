//! The backend `wireguard`, on the kernel's own NAT. How soon paths are found is tested on a simulated clock, beside
//! the engine's code.

mod flannel;
mod relay;
mod safety;
mod settings;
mod traversal;

use serde_json::{Value, json};
use support::{
    cluster::{API, items, text},
    programs, wait,
};

use crate::{
    lab::{Capture, Machine, Router},
    network::{
        agent::Agent,
        pod::Pod,
        site::{self, Site},
    },
};

const DEVICE: &str = "moorline.wg";

/// Runs a test in a cluster with this backend, and fails it if anything crossed the lab's bridge in clear.
#[track_caller]
fn run(test: impl FnOnce(&mut Site)) {
    site::run(&["--backend=wireguard"], |mut site| {
        if programs::needs(&["tcpdump"]) {
            let capture = Capture::start(site.cluster.plane.folder());
            test(&mut site);
            assert_eq!(capture.clear_text(), Vec::<String>::new());
        }
    });
}

/// A node with one pod.
struct Node {
    agent: Agent,
    pod: Pod,
}

impl Node {
    fn on(site: &Site, machine: Machine, subnets: &[String]) -> Self {
        let agent = Agent::start(&site.cluster, &site.register(machine, subnets), &[]);
        Self { pod: site.pod(&agent), agent }
    }

    fn public(site: &Site, name: &str, subnets: &[String]) -> Self {
        Self::on(site, site.lab.machine(name), subnets)
    }

    fn behind(site: &Site, router: &Router, name: &str, subnets: &[String]) -> Self {
        Self::on(site, router.host(name), subnets)
    }

    fn name(&self) -> &str {
        &self.agent.machine.name
    }

    #[track_caller]
    fn assert_talks_with(&self, other: &Self) {
        self.pod.assert_reaches(&other.pod);
        other.pod.assert_reaches(&self.pod);
    }

    /// Sends traffic until `moorline status` shows the path: `lan`, `direct`, or `relayed` and the relay's name.
    #[track_caller]
    fn wait_for_path(&self, site: &Site, other: &Self, expected: &str) {
        let path = || {
            (0..10).take_while(|_| self.pod.gets_through_to(&other.pod)).count();
            let report: Value = serde_json::from_str(&site.status(&[self.name(), "-o", "json"]).1).unwrap();
            let peer =
                items(&report["paths"]["peers"]).find(|peer| peer["name"] == other.name()).cloned().unwrap_or_default();
            match text(&peer["path"]) {
                "relayed" => format!("relayed {}", text(&peer["via"])),
                path => path.into(),
            }
        };
        wait::until_eq(&format!("the path from {} to {}", self.name(), other.name()), path, expected);
    }
}

fn set_hub_urls(site: &Site, urls: &[String]) {
    let patch = json!({"spec": {"edge": {"hubURLs": urls}}});
    wait::until_ok("the config", || site.cluster.request("PATCH", &format!("{API}/moorlineconfigs/default"), &patch));
}

fn use_hub(site: &Site) {
    set_hub_urls(site, &[site.operator.hub.to_string()]);
}

fn announced_key(site: &Site, node: &str) -> String {
    let data = site.annotation(node, "backend-data");
    text(&serde_json::from_str::<Value>(&data).unwrap_or_default()["PublicKey"]).into()
}
