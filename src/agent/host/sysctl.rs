//! The kernel settings that forwarding needs. Only a wrong one is written, so a read-only /proc/sys may do.

use std::{fs, path::Path};

use crate::agent::{
    fault::Fault,
    wanted::{Family, Local},
};

/// `ipv6_exits` are the interfaces that may have their IPv6 routes from router advertisements.
pub fn ensure(folder: &Path, local: &Local, ipv6_exits: &[String]) -> Result<usize, Fault> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned();
    let write = |name: &str, value| {
        let path = folder.join(name);
        fs::write(&path, value).map_err(|error| {
            let cure = "set it on the machine, or name a writable mount of /proc/sys/net with --sysctl-dir";
            Fault::new("SysctlError", format!("cannot set {} to {value} ({error}); {cure}", path.display()))
        })
    };
    let mut changed = 0;
    for family in local.subnets.iter().map(|subnet| Family::of(subnet.addr())) {
        let forwarding = family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding");
        if read(forwarding) == "1" {
            continue;
        }
        // At 1, a machine that starts to forward drops the default route that its router advertised.
        for exit in ipv6_exits.iter().filter(|_| family == Family::V6) {
            let accept_ra = format!("ipv6/conf/{exit}/accept_ra");
            if read(&accept_ra) == "1" {
                write(&accept_ra, "2")?;
            }
        }
        write(forwarding, "1")?;
        changed += 1;
    }
    Ok(changed)
}
