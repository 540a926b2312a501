//! The reasons of SubnetLeases and SubnetPools.

use strum::{EnumString, IntoStaticStr, VariantNames};

/// The reasons of a SubnetLease's conditions and Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumString, VariantNames)]
pub enum LeaseReason {
    // The condition `Ready`.
    /// The node holds its subnets, and no other node does.
    Held,
    /// The lease's spec cannot be read.
    Invalid,
    /// The lease has no Node: none has joined yet, or it was deleted.
    NodeMissing,
    /// The Node's podCIDRs differ from the subnets that the lease pins.
    PinMismatch,
    /// The Node has no address to which peers could send pod traffic.
    NoAddress,
    /// No usable SubnetPool selects the Node.
    NoPool,
    /// Every pool that selects the Node is full.
    PoolExhausted,
    /// Another node has precedence for the subnet, the tunnel's MAC address or the WireGuard key.
    Conflict,
    /// The subnet lies where pods cannot be, or the Node's address lies in another node's subnet.
    OutOfRange,
    /// The API server did not accept a claim or the Node's podCIDRs.
    WriteFailed,

    // The condition `Announced`. The last two are also reasons of `Connected`.
    /// The Node's annotations say how to reach its pods.
    Announced,
    /// Neither an agent nor flannel has annotated the Node.
    NoAgent,
    /// One of those annotations is missing or malformed.
    BadAnnouncement,

    // The condition `Expired`.
    /// No agent has ever renewed the node's claim.
    NeverRenewed,
    /// The agent has renewed its claim within `leaseDuration`.
    Renewed,
    /// The agent has stopped renewing its claim.
    NotRenewed,
    /// The Event that is recorded when the condition turns true.
    Expired,

    // The condition `Connected`, when it is true.
    /// The agent runs, reports no fault and reaches its peers.
    Connected,
    /// The node reports nothing itself, but its peers reach it.
    ReachedByPeers,

    // `Connected`, when it is unknown.
    /// The node has just joined, or its agent has not finished its first probes.
    Starting,
    /// The operator waits for a heartbeat from the agent.
    AwaitingAgent,
    /// The node reports nothing itself, and no peer probes it.
    NotProbed,
    /// Every peer that the agent probes has a problem of its own.
    PeersDown,
    /// The agent cannot send probes.
    ProbeError,

    // `Connected`, when it is false.
    /// The Node is not Ready, or its agent has stopped.
    AgentDown,
    /// Another node announces the same address.
    SharedAddress,
    /// An agent makes no route between this node and a peer.
    PeersSkipped,
    /// Probes between this node and a peer get no answer.
    PeersUnreachable,
    /// The lease is not `Ready`, so no peer routes to the node.
    LeaseNotReady,

    // `Connected`, when it is false because the agent reports a fault of this name.
    /// The agent has no subnet to set up.
    NoSubnet,
    /// The agent finds no network interface over which to reach its peers.
    NoUplink,
    /// That interface's MTU leaves too little room for pod traffic.
    MtuTooSmall,
    /// The kernel refused a device, an address or a route.
    KernelError,
    /// The agent cannot install its firewall rules.
    RulesError,
    /// The agent cannot set a sysctl.
    SysctlError,
    /// The agent cannot write one of its files.
    FileError,
    /// A CNI plugin is not installed on the node.
    PluginMissing,
    /// The agent reports a fault that this release does not know.
    AgentFault,
}

/// The reasons of a SubnetPool's conditions and Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumString, VariantNames)]
pub enum PoolReason {
    /// The pool has a free subnet in each of its address families.
    Available,
    /// An address family has no free subnet.
    Exhausted,
    /// Some nodes that the pool selects got their subnets from another allocator.
    ForeignAllocator,
    /// No node that the pool selects got its subnets from another allocator.
    SoleAllocator,
    /// The pool's spec cannot be used.
    Invalid,
    /// The pool overlaps an older pool.
    Overlap,
    /// The pool is being deleted, and nodes still have subnets in it.
    InUse,
    /// `spec.disabled` is set.
    Disabled,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_reasons_keep_their_released_text() {
        let released = "Held Invalid NodeMissing PinMismatch NoAddress NoPool PoolExhausted Conflict OutOfRange \
                        WriteFailed Announced NoAgent BadAnnouncement NeverRenewed Renewed NotRenewed Expired \
                        Connected ReachedByPeers Starting AwaitingAgent NotProbed PeersDown ProbeError AgentDown \
                        SharedAddress PeersSkipped PeersUnreachable LeaseNotReady NoSubnet NoUplink MtuTooSmall \
                        KernelError RulesError SysctlError FileError PluginMissing AgentFault";
        assert_eq!(LeaseReason::VARIANTS.join(" "), released);
    }

    #[test]
    fn pool_reasons_keep_their_released_text() {
        let released = "Available Exhausted ForeignAllocator SoleAllocator Invalid Overlap InUse Disabled";
        assert_eq!(PoolReason::VARIANTS.join(" "), released);
    }
}
