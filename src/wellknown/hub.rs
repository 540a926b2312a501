//! What the hub, the nodes and the manifests must agree on.

pub const PORT: u16 = 10443;
/// The ConfigMap with the hub's CA certificate and addresses. Nodes may read it.
pub const TRUST_CONFIG_MAP: &str = "moorline-hub";
/// The Secret with the hub's CA certificate and private key.
pub const CA_SECRET: &str = "moorline-hub-ca";
