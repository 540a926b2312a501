//! The reasons of SubnetLeases and SubnetPools.
