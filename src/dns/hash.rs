//! The hash that stored names and IDs are derived from.

/// FNV-1a, followed by a mixing step that spreads similar inputs apart.
///
/// The result must be the same in every release and on every replica, because the choice of capped addresses, the
/// zone digests and the names of objects depend on it.
pub fn stable_hash(bytes: impl AsRef<[u8]>) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = bytes.as_ref().iter().fold(0xcbf2_9ce4_8422_2325, step);
    let hash = (hash ^ (hash >> 33)).wrapping_mul(0xff51_afd7_ed55_8ccd);
    hash ^ (hash >> 33)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_never_changes() {
        assert_eq!(stable_hash("web.example.com"), 0x4db9_e98a_204f_67f8);
    }
}
