//! SubnetLease and SubnetPool.
