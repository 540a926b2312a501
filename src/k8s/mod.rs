//! Talks to the API server: the client, its requests, the caches, and the trimmed forms in which objects are cached.

pub mod cache;
pub mod client;
pub mod cluster;
pub mod error;
pub mod key;
pub mod kind;
pub mod kubeconfig;
pub mod owner;
pub mod patch;
pub mod request;
pub mod selector;
mod token_file;
pub mod view;
