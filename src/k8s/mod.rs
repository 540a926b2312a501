//! Reads from the API server: the client, the caches, and the trimmed forms in which objects are cached.

pub mod cache;
pub mod client;
pub mod cluster;
pub mod error;
pub mod key;
pub mod kind;
pub mod kubeconfig;
pub mod owner;
pub mod selector;
mod token_file;
pub mod view;
