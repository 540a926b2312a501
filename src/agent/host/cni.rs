//! The CNI configuration, and the standard plugins that it calls.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use ipnet::IpNet;

use super::files;
use crate::{
    agent::{Paths, error::HostError},
    api::reasons::agent::AgentReason,
};

/// Container runtimes use the file whose name sorts first, and flannel's name starts with 10.
pub const CONFLIST: &str = "05-moorline.conflist";
/// The configuration does not call `loopback`, but containerd does.
pub const PLUGINS: [&str; 4] = ["bridge", "host-local", "portmap", "loopback"];

/// Adds the names of the plugins that it copies to `installed`.
pub fn ensure(paths: &Paths, subnets: &[IpNet], mtu: u32, installed: &mut Vec<String>) -> Result<usize, HostError> {
    let copied = copy_missing_plugins(paths, installed)?;
    Ok(copied + files::ensure(&paths.cni_conf_dir.join(CONFLIST), &conflist(subnets, mtu))?)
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
