//! Chooses SOA serials, and remembers the highest that each zone is known to have had.
//!
//! A restore of etcd puts a lower serial into the status, and a secondary ignores a zone whose serial has decreased.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{api::ZoneStatus, dns::name::Name};

#[derive(Default)]
pub struct Serials {
    highest: Mutex<HashMap<Name, u32>>,
    /// Notified when a highest serial changes, so that the leader can choose a higher one for the status.
    pub raised: Notify,
}

impl Serials {
    /// Records a serial, and returns the zone's highest so far.
    pub fn raise(&self, zone: &Name, serial: u32) -> u32 {
        let mut all = self.highest.lock();
        let highest = Self::later(all.get(zone).copied().unwrap_or(serial), serial);
        if all.insert(zone.clone(), highest) != Some(highest) {
            self.raised.notify_one();
        }
        highest
    }

    pub fn highest(&self, zone: &Name) -> Option<u32> {
        self.highest.lock().get(zone).copied()
    }

    /// The later of two serials, allowing for wraparound (RFC 1982).
    pub fn later(a: u32, b: u32) -> u32 {
        if b.wrapping_sub(a).cast_signed() > 0 { b } else { a }
    }
}

/// A serial changes only with the records, or to pass a higher serial that a restore of etcd has removed from the
/// status. It starts from the clock, so that it grows even if the provider is recreated.
pub fn next_serial(stored: Option<&ZoneStatus>, highest_seen: Option<u32>, digest: &str, now: Timestamp) -> u32 {
    let from_clock = now.as_second() as u32;
    let known = highest_seen.into_iter().chain(stored.map(|status| status.serial));
    let Some(highest) = known.reduce(Serials::later) else { return from_clock };
    if stored.is_some_and(|status| status.digest == digest && status.serial == highest) {
        return highest;
    }
    // Adding two leaves a number free for `Zone::transfer_serial`.
    Serials::later(highest.wrapping_add(2), from_clock)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_grows_only_when_it_must() {
        let stored = ZoneStatus { name: "test".into(), serial: 100, digest: "same".into() };
        for (stored, highest_seen, digest, second, expected) in [
            (None, None, "same", 50, 50),
            (Some(&stored), Some(100), "same", 500, 100),
            (Some(&stored), Some(100), "other", 50, 102),
            (Some(&stored), Some(100), "other", 500, 500),
            (Some(&stored), Some(200), "same", 50, 202),
        ] {
            let now = Timestamp::from_second(second).unwrap();
            assert_eq!(next_serial(stored, highest_seen, digest, now), expected, "{highest_seen:?} {digest} {second}");
        }
    }
}
