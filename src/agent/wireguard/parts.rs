//! Splits a message that may be too large for its path, and puts it together again.
//!
//! IP fragmentation would not do: NAT routers and firewalls often drop fragments, or the ICMP messages that call for
//! them.

use std::collections::VecDeque;

use super::datagram::Part;
use crate::wellknown::wireguard::NodeId;

/// A message of this size is taken to fit every path. With all headers it needs an MTU of 972.
pub const SAFE_BYTES: usize = 900;
const MAX_INCOMPLETE: usize = 64;

pub fn split(message: &[u8], serial: u32) -> impl Iterator<Item = Part<'_>> {
    let count = message.len().div_ceil(SAFE_BYTES).max(1);
    // Parts of equal size fit the narrowest path.
    let pieces = message.chunks(message.len().div_ceil(count).max(1));
    pieces.zip(0..).map(move |(bytes, index)| Part { serial, index, count: count as u8, bytes })
}

struct Incomplete {
    from: NodeId,
    serial: u32,
    parts: Vec<Option<Box<[u8]>>>,
}

/// Parts are not authenticated, but a forged one only makes its message fail to decrypt.
#[derive(Default)]
pub struct Reassembly(VecDeque<Incomplete>);

impl Reassembly {
    /// Returns the message once its last part has come.
    pub fn add(&mut self, from: NodeId, part: Part) -> Option<Vec<u8>> {
        if part.bytes.len() > SAFE_BYTES {
            return None;
        }
        let position = self.0.iter().position(|message| (message.from, message.serial) == (from, part.serial));
        let position = position.unwrap_or_else(|| {
            self.0.truncate(MAX_INCOMPLETE - 1);
            self.0.push_front(Incomplete { from, serial: part.serial, parts: vec![None; part.count.into()] });
            0
        });
        let parts = &mut self.0.get_mut(position)?.parts;
        *parts.get_mut(usize::from(part.index))? = Some(part.bytes.into());
        if parts.contains(&None) {
            return None;
        }
        Some(self.0.remove(position)?.parts.into_iter().flatten().collect::<Vec<_>>().concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId([1; 12]);

    #[test]
    fn parts_come_together_in_any_order() {
        let (mut random, mut reassembly) = (fastrand::Rng::with_seed(5), Reassembly::default());
        for serial in 0..300 {
            let message: Vec<_> = (0..random.usize(SAFE_BYTES + 1..=9032)).map(|_| random.u8(..)).collect();
            let mut parts: Vec<_> = split(&message, serial).collect();
            random.shuffle(&mut parts);
            let last = parts.pop().unwrap();
            assert!(parts.into_iter().all(|part| reassembly.add(NODE, part).is_none()));
            assert_eq!(reassembly.add(NODE, last).as_ref(), Some(&message));
        }
    }

    #[test]
    fn lost_parts_take_bounded_memory() {
        let mut reassembly = Reassembly::default();
        for serial in 0..1000 {
            reassembly.add(NODE, Part { serial, index: 0, count: 2, bytes: b"x" });
        }
        assert_eq!(reassembly.0.len(), MAX_INCOMPLETE);
    }
}
