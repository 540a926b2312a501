//! What the hub, the nodes and the manifests must agree on.

pub const PORT: u16 = 10443;
/// Has the hub's CA and addresses. Nodes may read it.
pub const TRUST_CONFIG_MAP: &str = "moorline-hub";
pub const CA_SECRET: &str = "moorline-hub-ca";
