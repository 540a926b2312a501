//! Enforces a DnsProvider's `namespaceSelector`, `allowedNames` and `allowedTypes`.

use super::{DEFAULT_PROVIDER, registry::marker::MARKER_LABEL};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::{self, Name},
        records::{ProviderError, Type},
    },
    k8s::selector::{Labels, Selector},
};

/// Bounds the list of patterns in a message, because every refused name gets a copy of the message.
const MAX_LISTED_PATTERN_BYTES: usize = 400;

#[derive(Debug)]
pub struct Policy {
    pub namespaces: Selector,
    /// `None` allows every name that does not start with `_`.
    pub patterns: Option<Vec<String>>,
    pub types: Vec<Type>,
}

impl Policy {
    pub fn check(&self, provider: &str, name: &Name, namespace: &str, labels: &Labels) -> Result<(), ProviderError> {
        let message = if !self.namespaces.matches(labels) {
            format!("DnsProvider {provider} does not serve the namespace {namespace}. Widen its namespaceSelector.")
        } else if name.split('.').any(|label| label.starts_with(MARKER_LABEL)) {
            format!("Labels that start with {MARKER_LABEL} are kept for markers. Choose another name.")
        } else if !self.allows(name, namespace) {
            let remedy = match self.patterns {
                _ if provider == DEFAULT_PROVIDER => "create a DnsProvider for the zone, with allowedNames",
                Some(_) => "have this one added to allowedNames",
                None => "have allowedNames set. That list replaces the default, so it must cover the other names too",
            };
            let allowed = self.describe_allowed(namespace);
            format!(
                "DnsProvider {provider} does not allow this name. It allows {allowed}. Choose such a name, or {remedy}."
            )
        } else {
            return Ok(());
        };
        Err(ProviderError::new(DnsReason::NotAllowed, message))
    }

    pub fn check_type(&self, provider: &str, type_: Type) -> Result<(), ProviderError> {
        if self.types.contains(&type_) {
            return Ok(());
        }
        let allowed = self.types.iter().map(|type_| type_.as_str()).collect::<Vec<_>>().join(", ");
        let remedy = if provider == DEFAULT_PROVIDER {
            "Create a DnsProvider for the zone, with the type in allowedTypes."
        } else {
            "Have the type added to allowedTypes."
        };
        let message =
            format!("DnsProvider {provider} does not allow {} records. It allows {allowed}. {remedy}", type_.as_str());
        Err(ProviderError::new(DnsReason::NotAllowed, message))
    }

    fn allows(&self, name: &Name, namespace: &str) -> bool {
        match &self.patterns {
            Some(patterns) => patterns.iter().any(|pattern| matches(&pattern.replace("{namespace}", namespace), name)),
            None => !name.starts_with('_'),
        }
    }

    /// A tenant cannot read the DnsProvider, so the message must say what is allowed.
    fn describe_allowed(&self, namespace: &str) -> String {
        let Some(patterns) = &self.patterns else { return "names that do not start with _".into() };
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for pattern in patterns {
            if bytes > MAX_LISTED_PATTERN_BYTES {
                return format!("{} and {} more patterns", listed.join(", "), patterns.len() - listed.len());
            }
            listed.push(pattern.replace("{namespace}", namespace));
            bytes += pattern.len() + namespace.len();
        }
        if listed.is_empty() { "no names".into() } else { listed.join(", ") }
    }
}

/// A first label of `*` matches one or more labels. Any other `*` matches part of one label.
fn matches(pattern: &str, name: &str) -> bool {
    // Names such as _acme-challenge prove control of a domain, so a pattern must ask for them explicitly.
    if name.starts_with('_') && !pattern.starts_with('_') {
        return false;
    }
    match pattern.strip_prefix("*.") {
        Some(rest) => name::ancestors(name).skip(1).any(|parent| matches_each_label(rest, parent)),
        None => pattern == "*" || matches_each_label(pattern, name),
    }
}

fn matches_each_label(pattern: &str, name: &str) -> bool {
    pattern.split('.').count() == name.split('.').count()
        && pattern.split('.').zip(name.split('.')).all(|(pattern, label)| matches_label(pattern, label))
}

fn matches_label(pattern: &str, label: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == label };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut unmatched) = label.strip_prefix(prefix).and_then(|label| label.strip_suffix(suffix)) else {
        return false;
    };
    for literal in middle.split('*') {
        let Some((_, after)) = unmatched.split_once(literal) else { return false };
        unmatched = after;
    }
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dns::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_star_takes_any_text_but_no_other_namespace(
            pattern in "[ab*]{1,6}",
            filling in "[ab]{1,3}",
            namespace in "[ab]{1,2}",
        ) {
            let name = format!("{}.{namespace}.test", pattern.replace('*', &filling));
            prop_assert_eq!(matches(&format!("{pattern}.a.test"), &name), namespace == "a");
        }
    }

    #[test]
    fn a_refusal_names_a_remedy_that_works_for_that_provider() {
        let name = Name::parse("_dmarc.example.com").unwrap();
        for (provider, patterns, remedy) in [
            ("corp", None, "replaces the default"),
            ("corp", Some(vec!["example.com".into()]), "added to allowedNames"),
            (DEFAULT_PROVIDER, None, "create a DnsProvider"),
        ] {
            let policy = Policy { namespaces: Selector::default(), patterns, types: Vec::new() };
            let message = policy.check(provider, &name, "shop", &Labels::default()).unwrap_err().message;
            assert!(message.contains(remedy), "{message}");
        }
    }

    #[test]
    fn patterns_match_whole_labels() {
        for (pattern, name, expected) in [
            ("*.shop.example.com", "a.shop.example.com", true),
            ("*.shop.example.com", "a.b.shop.example.com", true),
            ("*.shop.example.com", "*.shop.example.com", true),
            ("*.shop.example.com", "shop.example.com", false),
            ("*.shop.example.com", "a.workshop.example.com", false),
            ("*.shop.example.com", "_acme-challenge.shop.example.com", false),
            ("_*.example.com", "_x.example.com", true),
            ("web-*.example.com", "web-1.example.com", true),
            ("web-*.example.com", "web-1.other.example.com", false),
            ("a*b*a.example.com", "aba.example.com", true),
            ("ab*ba.example.com", "aba.example.com", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
