//! Turns IP forwarding on. Only a wrong value is written, so a read-only /proc/sys works if the values are right.

use std::{fs, path::Path};

use ipnet::IpNet;

use crate::{
    agent::{error::HostError, family::Family},
    api::reasons::agent::AgentReason,
};

/// `ipv6_interfaces` are the interfaces that may have their IPv6 routes from router advertisements.
pub fn ensure(folder: &Path, subnets: &[IpNet], ipv6_interfaces: &[String]) -> Result<usize, HostError> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned();
    let write = |name: &str, value| {
        let path = folder.join(name);
        fs::write(&path, value).map_err(|error| {
            let remedy = "set it on the machine, or name a writable mount of /proc/sys/net with --sysctl-dir";
            HostError::new(
                AgentReason::SysctlError,
                format!("cannot set {} to {value} ({error}); {remedy}", path.display()),
            )
        })
    };
    let mut changed = 0;
    for family in subnets.iter().map(|subnet| Family::of(subnet.addr())) {
        let forwarding = family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding");
        if read(forwarding) == "1" {
            continue;
        }
        if family == Family::V6 {
            // With `accept_ra` at 1, turning forwarding on drops the default route that a router advertised.
            for interface in ipv6_interfaces {
                let accept_ra = format!("ipv6/conf/{interface}/accept_ra");
                if read(&accept_ra) == "1" {
                    write(&accept_ra, "2")?;
                }
            }
        }
        write(forwarding, "1")?;
        changed += 1;
    }
    Ok(changed)
}
