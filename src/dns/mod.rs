//! Publishes DnsBindings.

use crate::runtime::{
    Operator,
    health::Gate,
    listen::{ListenAddress, ListenError},
};

pub struct Listeners;

impl Listeners {
    pub fn bind(_address: ListenAddress) -> Result<Self, ListenError> {
        Ok(Self)
    }
}

pub async fn run(_operator: Operator, ready: Gate, _listeners: Listeners) {
    ready.open();
    std::future::pending().await
}
