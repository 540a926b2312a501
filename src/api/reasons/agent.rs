//! The reasons that the agent reports about its node.
