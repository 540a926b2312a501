//! Takes back what the agent added to the machine.

use super::{
    Paths,
    fault::Fault,
    host::{atomic, cni, iptables, nftables::Nftables},
    kernel::{self, Netlink, entries, survey, tunnel},
    plan::entry::Step,
    state::Store,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Everything,
    /// Leaves what flannel takes over in place, so that pods keep their connections.
    ForFlannel,
}

/// It can be run again after a failure. The pods' bridge and addresses are the CNI plugins', and stay.
pub fn clean_machine(paths: &Paths, extent: Extent) -> Result<(), Fault> {
    kernel::check_privileges()?;
    let store = Store::open(&paths.state_dir)?;
    atomic::remove(&paths.cni_conf_dir.join(cni::LIST))?;
    Nftables::find()?.remove()?;
    iptables::remove()?;

    let mut netlink = Netlink::open()?;
    for link in survey::take(&mut netlink)?.links.iter().filter(|link| tunnel::is_ours(link)) {
        match extent {
            Extent::Everything => tunnel::remove(&mut netlink, link)?,
            Extent::ForFlannel => tunnel::disown(&mut netlink, link)?,
        }
    }
    if extent == Extent::Everything {
        let routes = entries::read(&mut netlink, &[], |entry| entry.is_ours(&[]))?;
        entries::apply(&mut netlink, routes.into_iter().map(Step::Remove))?;
        atomic::remove(&paths.subnet_file)?;
        let installed = store.load().map(|(header, _)| header.installed_plugins).unwrap_or_default();
        for plugin in cni::PLUGINS.into_iter().filter(|plugin| installed.iter().any(|name| name == plugin)) {
            atomic::remove(&paths.cni_bin_dir.join(plugin))?;
        }
    }
    store.remove()
}
