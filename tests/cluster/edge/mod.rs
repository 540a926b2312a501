//! EdgeSync, the hub and `moorline edge`.
