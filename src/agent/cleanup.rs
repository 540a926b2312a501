//! `moorline agent --cleanup`: removes what the agent added to the machine.

use ipnet::IpNet;

use super::{
    Paths, backend,
    error::HostError,
    firewall::{iptables, nftables::Nftables},
    host::{cni, files},
    netlink::{self, Netlink, entries, entry::Step, link, snapshot::Snapshot},
    state::StateFile,
    uplink::interfaces::{self, POD_BRIDGE},
    wireguard,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Everything,
    /// Leaves in place what flannel can take over, so that pods keep their connections.
    ForFlannel,
}

/// Safe to run again after a failure. Running pods keep their bridge and its addresses.
pub fn clean_machine(paths: &Paths, extent: Extent) -> Result<(), HostError> {
    netlink::check_privileges()?;
    let state_file = StateFile::open(&paths.state_dir)?;
    files::remove(&paths.cni_conf_dir.join(cni::CONFLIST))?;
    files::remove(&cni::volatile_conflist(paths))?;
    wireguard::state_files(&paths.state_dir).iter().try_for_each(|path| files::remove(path))?;
    Nftables::find()?.remove()?;
    iptables::remove()?;

    let mut netlink = Netlink::open()?;
    let snapshot = Snapshot::read(&mut netlink)?;
    for tunnel in snapshot.links.iter().filter(|link| backend::is_own_tunnel(link)) {
        match extent {
            // flannel has no use for a TUN device, whose routes would hide its own.
            Extent::ForFlannel if !tunnel.is_tun => link::clear_alias(&mut netlink, tunnel)?,
            _ => link::remove(&mut netlink, tunnel)?,
        }
    }
    let saved = state_file.load().map(|(state, _)| state).unwrap_or_default();
    let bridge = snapshot.link_named(POD_BRIDGE).map(|bridge| bridge.index);
    let has_pods = bridge.is_some() && snapshot.links.iter().any(|link| link.controller == bridge);
    if !has_pods {
        clean_bridge(&[])?;
    } else if let Some(config) = &saved.config {
        clean_bridge(&config.subnets)?;
    }
    if extent == Extent::Everything {
        let routes = entries::read_own_routes(&mut netlink)?;
        entries::apply(&mut netlink, routes.into_iter().map(Step::Remove))?;
        files::remove(&paths.subnet_file)?;
        // Only known names are removed, whatever the state file says.
        for plugin in cni::PLUGINS {
            // Another pod network may have replaced the plugin since.
            let is_ours =
                |digest: &String| cni::digest_of(&paths.cni_bin_dir.join(plugin)).is_ok_and(|found| found == *digest);
            if saved.installed_plugins.iter().any(|installed| installed == plugin)
                && saved.plugin_digests.get(plugin).is_none_or(is_ours)
            {
                files::remove(&paths.cni_bin_dir.join(plugin))?;
            }
        }
    }
    state_file.remove()
}

/// Removes every gateway address from the pod bridge, except those of `subnets`.
pub fn clean_bridge(subnets: &[IpNet]) -> Result<(), HostError> {
    let mut netlink = Netlink::open()?;
    let stale = interfaces::stale_gateways(&Snapshot::read(&mut netlink)?, subnets);
    link::remove_stale_addresses(&mut netlink, &stale)
}
