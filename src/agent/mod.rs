//! Turns SubnetLeases into routes, rules and CNI files on one node.
