//! Reads and changes links, addresses, routes and neighbours over netlink.

pub mod entries;
pub mod entry;
pub mod events;
pub mod link;
pub mod snapshot;
mod socket;

use rtnetlink::packet_route::AddressFamily;
use rustix::thread::{CapabilitySet, capabilities};
pub use socket::Netlink;

use super::{error::HostError, family::Family};
use crate::api::reasons::agent::AgentReason;

pub fn check_privileges() -> Result<(), HostError> {
    if capabilities(None).is_ok_and(|sets| !sets.effective.contains(CapabilitySet::NET_ADMIN)) {
        let message = "the agent lacks the capability NET_ADMIN; run it as root, or add NET_ADMIN to its container";
        return Err(HostError::new(AgentReason::KernelError, message));
    }
    Ok(())
}

fn address_family(family: Family) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}
