//! The CNI list, and the standard plugins that it calls.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use ipnet::IpNet;

use super::atomic;
use crate::agent::{Paths, fault::Fault};

/// Runtimes use the first list by name, and flannel's starts with 10.
pub const LIST: &str = "05-moorline.conflist";
/// The list does not call `loopback`, but containerd does.
pub const PLUGINS: [&str; 4] = ["bridge", "host-local", "portmap", "loopback"];

/// The network's name is flannel's, since host-local files its address leases under it.
fn list(subnets: &[IpNet], mtu: u32) -> String {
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

pub fn ensure_list(paths: &Paths, subnets: &[IpNet], mtu: u32) -> Result<usize, Fault> {
    atomic::ensure(&paths.cni_conf_dir.join(LIST), &list(subnets, mtu))
}

fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0 && file.permissions().mode() & 0o111 != 0)
}

/// Copies only those that are missing, and adds their names to `installed`.
pub fn ensure_plugins(paths: &Paths, installed: &mut Vec<String>) -> Result<usize, Fault> {
    let mut copied = 0;
    for plugin in PLUGINS.into_iter().filter(|plugin| !is_program(&paths.cni_bin_dir.join(plugin))) {
        let mut source = match File::open(paths.cni_plugin_source.join(plugin)) {
            Ok(source) => source,
            Err(_) if plugin == "loopback" => continue,
            Err(error) => {
                let (bin, source) = (paths.cni_bin_dir.display(), paths.cni_plugin_source.display());
                let cause =
                    format!("the CNI plugin {plugin} is not in {bin}, and cannot be read in {source} ({error})");
                let cure = "install the standard CNI plugins, or name their folder with --cni-plugin-source";
                return Err(Fault::new("PluginMissing", format!("{cause}; {cure}")));
            }
        };
        atomic::replace(&paths.cni_bin_dir.join(plugin), 0o755, |file| io::copy(&mut source, file).map(drop))?;
        if !installed.iter().any(|known| known == plugin) {
            installed.push(plugin.into());
        }
        copied += 1;
    }
    Ok(copied)
}
