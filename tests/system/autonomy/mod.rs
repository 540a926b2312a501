//! An edge node with its uplink down.
