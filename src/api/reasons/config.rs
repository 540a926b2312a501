//! The reasons of a MoorlineConfig.

/// Why a MoorlineConfig's `Ready` condition has its status. Only `Applied` goes with `True`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString, strum::VariantNames)]
pub enum ConfigReason {
    /// Every setting is in effect, and every owned object is healthy.
    Applied,
    /// `moorline uninstall` has stopped the controllers.
    Uninstalled,
    /// A setting or a flag cannot be used.
    Invalid,
    /// A change that interrupts pod traffic is waiting for the annotation that allows it.
    DisruptionNotAllowed,
    /// A new value would cut off every node, so the previous value stays in effect.
    WouldCutNodes,
    /// A value cuts off every node, and the previous value is no better.
    CannotWork,
    /// A setting is valid but changes nothing.
    NoEffect,
    /// An owned object cannot be read or written.
    WriteFailed,
    /// Someone else's object has the name of an owned object.
    Conflict,
    /// An owned object is being deleted, and will be recreated.
    Replacing,
    /// A Service of type LoadBalancer has no address.
    NoLoadBalancer,
    /// The operator does not know which image the agents should run.
    NoAgentImage,
    /// An agent's container cannot start, or keeps crashing.
    AgentsFailing,
    /// The agents' DaemonSet is being rolled out.
    AgentsUpdating,
    /// Some agents are not ready.
    AgentsNotReady,
    /// The backend wireguard takes effect once every agent has announced that it can run it.
    WaitingForAgents,
}

#[cfg(test)]
mod tests {
    use strum::VariantNames;

    use super::*;

    #[test]
    fn the_released_texts_are_unchanged() {
        let released = [
            "Applied",
            "Uninstalled",
            "Invalid",
            "DisruptionNotAllowed",
            "WouldCutNodes",
            "CannotWork",
            "NoEffect",
            "WriteFailed",
            "Conflict",
            "Replacing",
            "NoLoadBalancer",
            "NoAgentImage",
            "AgentsFailing",
            "AgentsUpdating",
            "AgentsNotReady",
            "WaitingForAgents",
        ];
        assert_eq!(ConfigReason::VARIANTS, released);
    }
}
