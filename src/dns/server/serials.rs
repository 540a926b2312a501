//! The highest SOA serial that each zone is known to have had.
//!
//! A restore of etcd puts a lower serial into the status, and a secondary ignores a zone whose serial has decreased.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::dns::name::Name;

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
