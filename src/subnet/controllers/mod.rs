pub mod subnet_lease;
pub mod subnet_pool;
