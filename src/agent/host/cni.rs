//! The CNI configuration, and the standard plugins that it calls.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use ring::digest::{Context, SHA256};

use super::files;
use crate::{
    agent::{Paths, desired::NodeConfig, error::HostError, state::NodeState},
    api::reasons::agent::AgentReason,
    util::files::{folder_of, sync_folder},
};

/// Container runtimes use the file whose name sorts first, and flannel's name starts with 10.
pub const CONFLIST: &str = "05-moorline.conflist";
/// The configuration does not call `loopback`, but containerd does.
pub const PLUGINS: [&str; 4] = ["bridge", "host-local", "portmap", "loopback"];

/// Adds the names of the plugins that it copies to `installed`.
pub fn ensure(paths: &Paths, config: &NodeConfig, mtu: u32, installed: &mut Vec<String>) -> Result<usize, HostError> {
    let copied = copy_missing_plugins(paths, installed)?;
    let (path, text) = (paths.cni_conf_dir.join(CONFLIST), conflist(&config.subnets, mtu));
    if config.wireguard.is_some() {
        return Ok(copied + ensure_until_reboot(&path, &volatile_conflist(paths), &text)?);
    }
    if path.is_symlink() {
        files::remove(&volatile_conflist(paths))?;
    }
    Ok(copied + files::ensure(&path, &text)?)
}

/// Beside `subnet.env`, in a folder that a reboot empties.
pub fn volatile_conflist(paths: &Paths) -> PathBuf {
    let path = folder_of(&paths.subnet_file).join(CONFLIST);
    std::path::absolute(&path).unwrap_or(path)
}

/// After a reboot no rule keeps pod traffic from leaving in clear until the agent runs. So the configuration is a link
/// that then leads nowhere, and the container runtime starts no pod.
fn ensure_until_reboot(link: &Path, target: &Path, text: &str) -> Result<usize, HostError> {
    let written = files::ensure(target, text)?;
    if link == target || (written == 0 && fs::read_link(link).is_ok_and(|found| found == target)) {
        return Ok(written);
    }
    // The link is replaced even if it is right, since the runtime watches only its folder.
    let temporary = link.with_file_name(format!(".{CONFLIST}.tmp"));
    files::remove(&temporary)?;
    let linked = fs::create_dir_all(folder_of(link)).and_then(|()| symlink(target, &temporary));
    let linked = linked.and_then(|()| fs::rename(&temporary, link)).and_then(|()| sync_folder(folder_of(link)));
    linked.map(|()| 1).map_err(|error| HostError::unwritable(link, &error))
}

/// The network has flannel's name, because host-local stores its address allocations under that name. With another
/// name, a node that moves from flannel would hand out the addresses of running pods again.
fn conflist(subnets: &[IpNet], mtu: u32) -> String {
    let ranges: Vec<_> = subnets.iter().map(|subnet| format!(r#"[{{"subnet": "{subnet}"}}]"#)).collect();
    let ranges = ranges.join(", ");
    format!(
        r#"{{
  "name": "cbr0",
  "cniVersion": "0.3.1",
  "plugins": [
    {{
      "type": "bridge",
      "bridge": "cni0",
      "mtu": {mtu},
      "isDefaultGateway": true,
      "forceAddress": true,
      "hairpinMode": true,
      "ipMasq": false,
      "ipam": {{"type": "host-local", "ranges": [{ranges}]}}
    }},
    {{"type": "portmap", "capabilities": {{"portMappings": true}}}}
  ]
}}
"#
    )
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0 && file.permissions().mode() & 0o111 != 0)
}

/// Replaces the plugins that an earlier agent installed with this agent's. One that someone else has replaced since
/// becomes the host's, and is left alone. Release 0.1 saved no digests, so its plugins are always replaced.
pub fn upgrade_plugins(paths: &Paths, state: &mut NodeState) -> Result<(), HostError> {
    for plugin in PLUGINS {
        let path = paths.cni_bin_dir.join(plugin);
        if !state.installed_plugins.iter().any(|installed| installed == plugin) {
            continue;
        }
        let source = paths.cni_plugin_source.join(plugin);
        let (Ok(found), Ok(new)) = (digest_of(&path), digest_of(&source)) else { continue };
        if found != new && state.plugin_digests.remove(plugin).is_some_and(|saved| saved != found) {
            state.installed_plugins.retain(|installed| installed != plugin);
            continue;
        }
        if found != new {
            files::replace(&path, 0o755, |file| io::copy(&mut File::open(&source)?, file).map(drop))?;
            tracing::info!(plugin, "upgraded a CNI plugin");
        }
        state.plugin_digests.insert(plugin.into(), new);
    }
    Ok(())
}

/// Reads the file in pieces, because a plugin is large beside the rest of the agent's memory.
pub fn digest_of(path: &Path) -> io::Result<String> {
    let (mut file, mut piece, mut digest) = (File::open(path)?, [0; 16 << 10], Context::new(&SHA256));
    loop {
        match file.read(&mut piece)? {
            0 => return Ok(BASE64_STANDARD.encode(digest.finish())),
            length => digest.update(&piece[..length]),
        }
    }
}

fn copy_missing_plugins(paths: &Paths, installed: &mut Vec<String>) -> Result<usize, HostError> {
    let mut copied = 0;
    for plugin in PLUGINS.into_iter().filter(|plugin| !is_executable(&paths.cni_bin_dir.join(plugin))) {
        let mut source = match File::open(paths.cni_plugin_source.join(plugin)) {
            Ok(source) => source,
            Err(_) if plugin == "loopback" => continue,
            Err(error) => {
                let (bin, source) = (paths.cni_bin_dir.display(), paths.cni_plugin_source.display());
                let cause =
                    format!("the CNI plugin {plugin} is not in {bin}, and cannot be read in {source} ({error})");
                let remedy = "install the standard CNI plugins, or name their folder with --cni-plugin-source";
                return Err(HostError::new(AgentReason::PluginMissing, format!("{cause}; {remedy}")));
            }
        };
        files::replace(&paths.cni_bin_dir.join(plugin), 0o755, |file| io::copy(&mut source, file).map(drop))?;
        if !installed.iter().any(|known| known == plugin) {
            installed.push(plugin.into());
        }
        copied += 1;
    }
    Ok(copied)
}
