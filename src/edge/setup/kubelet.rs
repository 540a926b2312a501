//! Finds the running kubelet, and writes the drop-in that points it at the local API.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    STATE_DIR,
    systemd::{Flags, Unit, quoted},
};
use crate::{
    edge::{containerd, node::LOCAL_KUBECONFIG},
    util::error::Error,
};

/// The manual steps use this name too, so the commands take over a node that was set up by hand.
pub const DROP_IN: &str = "20-moorline-edge.conf";
/// kubeadm's unit takes the kubeconfig from this variable.
const KUBEADM_VARIABLE: &str = "KUBELET_KUBECONFIG_ARGS";

/// The part of a KubeletConfiguration that matters here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    #[serde(rename = "clusterDNS")]
    cluster_dns: Vec<String>,
    container_runtime_endpoint: Option<String>,
    pod_logs_dir: Option<String>,
    rotate_certificates: bool,
}

pub struct Kubelet {
    pub unit: Unit,
    pub flags: Flags,
    /// The words of kubeadm's variable, if the unit uses it.
    kubeadm_flags: Option<Flags>,
    config: Config,
}

fn nul_separated(process: u32, file: &str) -> Result<Vec<String>, Error> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}"))?;
    Ok(text.split_terminator('\0').map(String::from).collect())
}

fn is_kubelet(process: &Path) -> bool {
    fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim() == "kubelet")
}

/// The unit that a process named kubelet runs in.
fn unit_of_running_kubelet() -> Option<String> {
    let process = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find(|path| is_kubelet(path))?;
    let groups = fs::read_to_string(process.join("cgroup")).ok()?;
    groups.lines().filter_map(|line| line.rsplit('/').next()).find(|name| name.ends_with(".service")).map(String::from)
}

pub fn find_unit(given: Option<&str>) -> Result<Unit, Error> {
    let mut unit = Unit::show(given.unwrap_or("kubelet.service"))?;
    if let Some(other) = unit_of_running_kubelet().filter(|_| given.is_none() && unit.main_process().is_none()) {
        unit = Unit::show(&other)?;
    }
    if !unit.exists() {
        return Err(
            format!("there is no {}; join the node first, or name its unit with --kubelet-unit", unit.name).into()
        );
    }
    Ok(unit)
}

impl Kubelet {
    /// Reads the flags from the running process, since a unit may take them from any number of files.
    pub fn of(unit: Unit) -> Result<Self, Error> {
        let name = &unit.name;
        let process =
            unit.main_process().ok_or_else(|| format!("{name} is not running; see `systemctl status {name}`"))?;
        if !is_kubelet(Path::new(&format!("/proc/{process}"))) {
            return Err(format!(
                "the main process of {name} is no plain kubelet; follow the manual steps in the guide"
            )
            .into());
        }
        let flags = Flags(nul_separated(process, "cmdline")?);
        let uses_variable = unit.command_line().0.contains(&format!("${KUBEADM_VARIABLE}"));
        let kubeadm_flags = nul_separated(process, "environ")?.iter().filter(|_| uses_variable).find_map(|variable| {
            let value = variable.strip_prefix(KUBEADM_VARIABLE)?.strip_prefix('=')?;
            Some(Flags(value.split_whitespace().map(String::from).collect()))
        });
        let config = flags.last("config").and_then(|path| serde_yaml::from_slice(&fs::read(path).ok()?).ok());
        Ok(Self { unit, flags, kubeadm_flags, config: config.unwrap_or_default() })
    }

    pub fn kubeconfig(&self) -> Option<PathBuf> {
        self.flags.last("kubeconfig").map(PathBuf::from)
    }

    pub fn uses_local_api(&self) -> bool {
        self.kubeconfig().is_some_and(|path| path.starts_with(STATE_DIR))
    }

    pub fn has_local_credential(&self) -> bool {
        self.kubeconfig() == Some(Path::new(STATE_DIR).join(LOCAL_KUBECONFIG))
    }

    pub fn rotates_certificates(&self) -> bool {
        let mut values = self.flags.0.iter().filter_map(|word| word.strip_prefix("--rotate-certificates"));
        values.next_back().map_or(self.config.rotate_certificates, |value| value != "=false")
    }

    /// The DNS server that pods ask first.
    pub fn cluster_dns(&self) -> Option<String> {
        let flag = self.flags.all("cluster-dns").first().and_then(|list| list.split(',').next());
        flag.map(String::from).or_else(|| self.config.cluster_dns.first().cloned())
    }

    pub fn pod_logs_dir(&self) -> Option<&str> {
        self.config.pod_logs_dir.as_deref()
    }

    /// `None` if the runtime is not containerd.
    pub fn containerd_socket(&self) -> Option<PathBuf> {
        let endpoint =
            self.flags.last("container-runtime-endpoint").or(self.config.container_runtime_endpoint.as_deref());
        let socket = endpoint.filter(|endpoint| !endpoint.is_empty()).unwrap_or(containerd::DEFAULT_SOCKET);
        socket.contains("containerd").then(|| socket.trim_start_matches("unix://").into())
    }

    pub fn drop_in(&self, cluster_dns: Option<IpAddr>) -> String {
        let service = service_section(&self.flags, self.kubeadm_flags.as_ref(), cluster_dns);
        format!(
            "# Written by `moorline edge enable`, and removed by `moorline edge disable`.\n\
             [Unit]\nWants=moorline-edge.service\nAfter=moorline-edge.service\n\n[Service]\n{service}\n"
        )
    }
}

/// Changes only kubeadm's variable if that is enough, so that the rest of the command line still follows its files.
fn service_section(flags: &Flags, kubeadm_flags: Option<&Flags>, cluster_dns: Option<IpAddr>) -> String {
    let mut ours = vec![format!("--kubeconfig={STATE_DIR}/{LOCAL_KUBECONFIG}"), "--rotate-certificates=false".into()];
    let mut replaced = vec!["kubeconfig", "bootstrap-kubeconfig", "rotate-certificates"];
    if let Some(address) = cluster_dns {
        ours.push(format!("--cluster-dns={address}"));
        replaced.push("cluster-dns");
    }
    let count_replaced = |flags: &Flags| flags.0.len() - flags.without(&replaced).0.len();
    let with_ours = |flags: &Flags| Flags([flags.without(&replaced).0, ours.clone()].concat());
    match kubeadm_flags.filter(|in_variable| count_replaced(in_variable) == count_replaced(flags)) {
        Some(in_variable) => {
            format!("Environment={}", quoted(&format!("{KUBEADM_VARIABLE}={}", with_ours(in_variable).0.join(" "))))
        }
        None => format!(
            "# This replaces the whole command line. To change it, disable and enable the edge again.\n\
             ExecStart=\nExecStart={}",
            with_ours(flags).exec_start()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_replaced_only_if_kubeadms_variable_is_not_enough() {
        let flags = |line: &str| Flags(line.split(' ').map(String::from).collect());
        let ours =
            format!("--kubeconfig={STATE_DIR}/{LOCAL_KUBECONFIG} --rotate-certificates=false --cluster-dns=10.96.0.11");
        let variable = "--bootstrap-kubeconfig=/b --kubeconfig=/k";
        for (more, has_variable, expected) in [
            ("--v=2", true, format!("Environment=\"KUBELET_KUBECONFIG_ARGS={ours}\"")),
            ("--v=2", false, format!("ExecStart=kubelet --v=2 {ours}")),
            ("--cluster-dns 10.96.0.10", true, format!("ExecStart=kubelet {ours}")),
        ] {
            let (all, in_variable) =
                (flags(&format!("kubelet {variable} {more}")), has_variable.then(|| flags(variable)));
            let section = service_section(&all, in_variable.as_ref(), "10.96.0.11".parse().ok());
            assert_eq!(section.lines().last(), Some(&*expected));
        }
    }
}
