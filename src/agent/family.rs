//! IPv4 or IPv6.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum Family {
    #[serde(rename = "ipv4")]
    #[strum(to_string = "IPv4")]
    V4,
    #[serde(rename = "ipv6")]
    #[strum(to_string = "IPv6")]
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// The ranges that belong to this family.
    pub fn among(self, ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
        ranges.iter().copied().filter(move |range| Self::of(range.addr()) == self)
    }
}
