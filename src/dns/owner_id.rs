//! Chooses the owner ID that marks a DnsProvider's records as this cluster's.

use super::records::ProviderError;
use crate::{
    api::reasons::dns::DnsReason,
    k8s::view,
    settings::{OWNER_ID_ANNOTATION, is_valid_owner_id},
};

/// An ID that the administrator configured always wins. The default ID differs in every cluster, so a DnsProvider
/// keeps the ID that its annotation or status records. That lets a restored cluster recognise its records.
pub fn in_use(
    configured: &str,
    is_default: bool,
    provider: Option<&view::DnsProvider>,
) -> Result<String, ProviderError> {
    let (Some(provider), true) = (provider, is_default) else { return Ok(configured.into()) };
    let annotated = provider.meta.annotations.get(OWNER_ID_ANNOTATION).map(|id| id.trim()).filter(|id| !id.is_empty());
    let id = annotated.or(provider.status.owner_id.as_deref()).unwrap_or(configured);
    if !is_valid_owner_id(id) {
        let rule = "at most 63 letters, digits, dots, dashes and underscores";
        return Err(ProviderError::new(
            DnsReason::Invalid,
            format!("The annotation {OWNER_ID_ANNOTATION} must be {rule}. Fix it."),
        ));
    }
    Ok(id.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::dns::testing::view;

    #[test]
    fn only_the_default_gives_way_to_the_annotation() {
        for (is_default, annotation, expected) in [
            (true, " east\n", Ok("east")),
            (false, "east", Ok("configured")),
            (true, "", Ok("configured")),
            (true, "a,provider=b", Err(DnsReason::Invalid)),
        ] {
            let provider = view(&json!({"metadata": {"annotations": {OWNER_ID_ANNOTATION: annotation}}}));
            let id = in_use("configured", is_default, Some(&provider));
            assert_eq!(id.as_deref().map_err(|error| error.reason), expected, "{annotation:?}");
        }
    }
}
