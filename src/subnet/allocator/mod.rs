pub mod entry;
pub mod index;
pub mod peer_index;
pub mod plan;
pub mod pool;
pub mod ranges;
pub mod validator;
