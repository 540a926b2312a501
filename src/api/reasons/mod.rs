//! The reasons of conditions and Events, as one enum for each resource.
//!
//! A variant's name is the reason's text. That text is released and stored, so a test beside each enum pins it.

pub mod agent;
pub mod config;
pub mod dns;
pub mod edge;
pub mod subnet;

/// The reason of an Event about a child of any of Moorline's resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString, strum::VariantNames)]
pub enum OwnershipReason {
    Orphaned,
}

#[cfg(test)]
mod tests {
    use strum::VariantNames;

    #[test]
    fn ownership_reasons_have_their_released_text() {
        assert_eq!(super::OwnershipReason::VARIANTS, ["Orphaned"]);
    }
}
