//! Takes back what the agent added to the machine.

use ipnet::IpNet;

use super::{
    Paths,
    fault::Fault,
    host::{atomic, cni, iptables, nftables::Nftables},
    kernel::{self, Netlink, entries, survey, tunnel},
    plan::{
        entry::Step,
        interfaces::{self, POD_BRIDGE},
    },
    state::Store,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Everything,
    /// Leaves what flannel takes over in place, so that pods keep their connections.
    ForFlannel,
}

/// It can be run again after a failure. Running pods keep their bridge and its addresses.
pub fn clean_machine(paths: &Paths, extent: Extent) -> Result<(), Fault> {
    kernel::check_privileges()?;
    let store = Store::open(&paths.state_dir)?;
    atomic::remove(&paths.cni_conf_dir.join(cni::LIST))?;
    Nftables::find()?.remove()?;
    iptables::remove()?;

    let mut netlink = Netlink::open()?;
    let survey = survey::take(&mut netlink)?;
    for link in survey.links.iter().filter(|link| tunnel::is_ours(link)) {
        match extent {
            Extent::Everything => tunnel::remove(&mut netlink, link)?,
            Extent::ForFlannel => tunnel::disown(&mut netlink, link)?,
        }
    }
    let saved = store.load().map(|(header, _)| header).unwrap_or_default();
    let bridge = survey.link_named(POD_BRIDGE).map(|bridge| bridge.index);
    let has_pods = bridge.is_some() && survey.links.iter().any(|link| link.controller == bridge);
    if !has_pods {
        clean_bridge(&[])?;
    } else if let Some(local) = &saved.local {
        clean_bridge(&local.subnets)?;
    }
    if extent == Extent::Everything {
        let routes = entries::read(&mut netlink, &[], |entry| entry.is_ours(&[]))?;
        entries::apply(&mut netlink, routes.into_iter().map(Step::Remove))?;
        atomic::remove(&paths.subnet_file)?;
        let installed = saved.installed_plugins;
        for plugin in cni::PLUGINS.into_iter().filter(|plugin| installed.iter().any(|name| name == plugin)) {
            atomic::remove(&paths.cni_bin_dir.join(plugin))?;
        }
    }
    store.remove()
}

/// Removes the gateway addresses of all but `subnets` from the pods' bridge.
pub fn clean_bridge(subnets: &[IpNet]) -> Result<(), Fault> {
    let mut netlink = Netlink::open()?;
    let stale = interfaces::stale_gateways(&survey::take(&mut netlink)?, subnets);
    tunnel::remove_addresses(&mut netlink, &stale)
}
