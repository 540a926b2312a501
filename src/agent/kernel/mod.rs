//! Reads and changes interfaces and routes over netlink.

pub mod entries;
pub mod events;
mod netlink;
pub mod survey;
pub mod tunnel;

use rtnetlink::packet_route::AddressFamily;
use rustix::thread::{CapabilitySet, capabilities};

pub use netlink::Netlink;

use super::{fault::Fault, wanted::Family};

pub fn check_privileges() -> Result<(), Fault> {
    if capabilities(None).is_ok_and(|held| !held.effective.contains(CapabilitySet::NET_ADMIN)) {
        let message = "the agent lacks the capability NET_ADMIN; run it as root, or add NET_ADMIN to its container";
        return Err(Fault::new("KernelError", message));
    }
    Ok(())
}

fn address_family(family: Family) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}
