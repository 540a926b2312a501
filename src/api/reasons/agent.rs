//! The reasons that the agent reports about its node.

/// Precedes the reason in the Node's `NetworkUnavailable` condition, to tell the agent's condition from another
/// network plugin's. The agent's report has no prefix.
pub const NODE_CONDITION_PREFIX: &str = "Moorline";

/// The reasons in the Node's `NetworkUnavailable` condition and in the agent's report.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr, strum::EnumString, strum::VariantNames,
)]
pub enum AgentReason {
    /// New pods get a working network.
    IsUp,
    /// The Node has no podCIDR.
    NoSubnet,
    /// The operator has not confirmed that the node's subnets are its own.
    LeaseNotReady,
    /// No usable interface leads to the other nodes.
    NoUplink,
    /// The uplink's MTU leaves too little room for pod traffic.
    MtuTooSmall,
    /// The kernel refused a device, an address or a route.
    KernelError,
    /// nft or iptables refused the rules.
    RulesError,
    /// Forwarding is off, and cannot be turned on.
    SysctlError,
    /// One of the agent's files cannot be written.
    FileError,
    /// A CNI plugin is not installed, and cannot be copied.
    PluginMissing,
    /// The agent cannot send probes.
    ProbeError,
}

#[cfg(test)]
mod tests {
    use strum::VariantNames;

    use super::*;

    #[test]
    fn agent_reasons_keep_their_released_text() {
        let released = "IsUp NoSubnet LeaseNotReady NoUplink MtuTooSmall KernelError RulesError SysctlError FileError \
                        PluginMissing ProbeError";
        assert_eq!(AgentReason::VARIANTS.join(" "), released);
        assert_eq!(NODE_CONDITION_PREFIX, "Moorline");
    }
}
