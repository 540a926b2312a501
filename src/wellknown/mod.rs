//! Names and formats that several components must agree on. All of them are released, and must not change.

pub mod agent_report;
pub mod claim;
pub mod flannel;
pub mod hub;
pub mod path_report;
pub mod site;
pub mod wireguard;

/// The Service in front of the built-in DNS server.
pub const DNS_SERVICE: &str = "moorline-dns";

/// Where Kubernetes keeps the Leases that kubelets renew.
pub const NODE_LEASE_NAMESPACE: &str = "kube-node-lease";
