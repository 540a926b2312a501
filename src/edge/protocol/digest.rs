//! Summarises a set of objects in two kilobytes. Comparing two digests shows in which buckets the sets differ, so a
//! node that reconnects lists only those.

use crate::edge::object::Id;

pub const BUCKETS: usize = 256;

/// The top byte of the id's 32-bit FNV-1a hash.
pub fn bucket(id: &Id) -> u32 {
    id.as_str().bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)) >> 24
}

/// For each bucket, the sum of its objects' hashes.
pub fn of<'a>(objects: impl Iterator<Item = (&'a Id, u64)>) -> Vec<u64> {
    let mut sums = vec![0_u64; BUCKETS];
    for (id, hash) in objects {
        let sum = &mut sums[bucket(id) as usize];
        *sum = sum.wrapping_add(hash);
    }
    sums
}

/// The buckets whose sums differ, in ascending order.
pub fn differing(ours: &[u64], theirs: &[u64]) -> Vec<u32> {
    (0..).zip(ours).filter(|(index, sum)| theirs.get(*index as usize) != Some(sum)).map(|(index, _)| index).collect()
}
